"""PyTorch's eager kernels, writing to reused buffers."""

import warnings

import numpy as np
import torch

from peers.streaming import SHORT_ROW, scratch

BLOCK_VALUES = 1 << 19

# Blocks are already spread over the cores, and are only read.
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def log_softmax(logits: np.ndarray, axis: int) -> torch.Tensor:
    values, buffer = torch.from_numpy(logits), torch.from_numpy(scratch(logits.shape))
    # In float16 PyTorch would round the losses to float16, and the sum of exponentials can overflow.
    if logits.dtype != np.float32 or not logits.flags.c_contiguous:
        values = buffer.copy_(values)
    return torch.log_softmax(values, axis, out=buffer)


def row_log_softmax(logits: np.ndarray) -> torch.Tensor:
    return log_softmax(logits.T, 0).T if logits.shape[1] < SHORT_ROW else log_softmax(logits, 1)


def summed(log_probabilities: torch.Tensor, labels: np.ndarray) -> float:
    return -log_probabilities.gather(1, torch.from_numpy(labels)[:, None]).sum().item()


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return summed(row_log_softmax(logits), labels)


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    log_probabilities = row_log_softmax(logits)
    total = summed(log_probabilities, labels)
    gradient = log_probabilities.exp_().numpy()
    gradient[np.arange(len(labels)), labels] -= 1
    return total, gradient


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    result = scratch(logits.shape, logits.dtype)
    torch.softmax(torch.from_numpy(logits), axis, out=torch.from_numpy(result))
    return result


def softmax_bytes(logits: np.ndarray, axis: int) -> np.ndarray:
    values, result = torch.from_numpy(scratch(logits.shape)), scratch(logits.shape, np.uint8)
    torch.softmax(values.copy_(torch.from_numpy(logits)), axis, out=values)
    torch.from_numpy(result).copy_(values.mul_(255).round_())
    return result
