"""NumPy in float32, in place in one buffer."""

import numpy as np

from peers.streaming import SHORT_ROW, scratch

BLOCK_VALUES = 1 << 19


def exponentials(logits: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """exp(logits - highest), its sum, and the highest."""
    buffer = scratch(logits.shape)
    if logits.dtype != np.float32 or not logits.flags.c_contiguous:
        np.copyto(buffer, logits)
        logits = buffer
    highest = logits.max(axis, keepdims=True)
    np.exp(np.subtract(logits, highest, out=buffer), out=buffer)
    return buffer, buffer.sum(axis, keepdims=True), highest


def summed(logits: np.ndarray, labels: np.ndarray, total: np.ndarray, highest: np.ndarray) -> float:
    picked = logits.take(np.arange(0, logits.size, logits.shape[1]) + labels)
    return float(((highest.ravel() - picked) + np.log(total.ravel())).sum())


def row_exponentials(logits: np.ndarray) -> tuple[np.ndarray, ...]:
    if logits.shape[1] < SHORT_ROW:
        return tuple(array.T for array in exponentials(logits.T, 0))
    return exponentials(logits, 1)


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return summed(logits, labels, *row_exponentials(logits)[1:])


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    gradient, total, highest = row_exponentials(logits)
    gradient *= 1 / total
    gradient[np.arange(len(labels)), labels] -= 1
    return summed(logits, labels, total, highest), gradient


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    result, total, _ = exponentials(logits, axis)
    result *= 1 / total
    return result.astype(logits.dtype, copy=False)


def softmax_bytes(logits: np.ndarray, axis: int) -> np.ndarray:
    result, total, _ = exponentials(logits, axis)
    result *= 255 / total
    return np.rint(result, out=scratch(logits.shape, np.uint8), casting="unsafe")
