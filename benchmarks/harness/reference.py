"""The mathematics in float64, for checking results. It shares no code with xent or the peers."""

from collections.abc import Callable

import numpy as np

BLOCK_VALUES = 1 << 18


def log_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    """The maximum stays out of the sum, or the loss of a confident row would be rounded away."""
    centred = logits.astype(np.float64)
    top = centred.argmax(axis, keepdims=True)
    centred -= np.take_along_axis(centred, top, axis)
    others = np.exp(centred)
    np.put_along_axis(others, top, 0, axis)
    return centred - np.log1p(others.sum(axis, keepdims=True))


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.exp(log_softmax(logits, axis))


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(logits)[np.arange(len(labels)), labels]


def gradient(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    log_p, labelled = log_softmax(logits), (np.arange(len(labels)), labels)
    result = np.exp(log_p)
    result[labelled] = np.expm1(log_p[labelled])
    return result


def divergences(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    log_p = log_softmax(reference)
    return (np.exp(log_p) * (log_p - log_softmax(candidate))).sum(axis=1)


def for_every_row(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """One value per row, a block at a time: whole, the float64 copies would take many gigabytes."""
    step = max(1, BLOCK_VALUES // arrays[0].shape[1])
    starts = range(0, len(arrays[0]), step)
    return np.concatenate([function(*(array[at : at + step] for array in arrays)) for at in starts])


def relative_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Differences under 1e-30 do not count, as in xent's accuracy bounds. NaN stays NaN."""
    if np.shape(actual) != np.shape(expected):
        raise ValueError(f"the shape is {np.shape(actual)} in place of {np.shape(expected)}")
    difference = np.abs(np.asarray(actual, np.float64) - expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference <= 1e-30, 0, difference / np.abs(expected))
