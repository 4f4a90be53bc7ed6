"""NumPy in float32, in place in one buffer."""

import numpy as np

from peers.streaming import scratch

BLOCK_VALUES = 1 << 18
SHORT_ROW = 64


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


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    # NumPy reduces along a short last axis slowly, so such rows become columns.
    _, *statistics = exponentials(logits.T, 0) if logits.shape[1] < SHORT_ROW else exponentials(logits, 1)
    return summed(logits, labels, *statistics)


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    gradient, total, highest = exponentials(logits, 1)
    gradient *= 1 / total
    gradient[np.arange(len(labels)), labels] -= 1
    return summed(logits, labels, total, highest), gradient


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    result, total, _ = exponentials(logits, axis)
    result *= 1 / total
    return result.astype(logits.dtype, copy=False)
