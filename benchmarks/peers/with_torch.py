"""PyTorch's eager kernels, writing to reused buffers."""

import warnings

import numpy as np
import torch
from torch.nn.functional import nll_loss

from peers.streaming import scratch

BLOCK_VALUES = 1 << 18

# Blocks are already spread over the cores, and are only read.
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def log_softmax(logits: np.ndarray) -> torch.Tensor:
    values, buffer = torch.from_numpy(logits), torch.from_numpy(scratch(logits.shape))
    # In float16 PyTorch would round the losses to float16, and the sum of exponentials can overflow.
    return torch.log_softmax(values if logits.dtype == np.float32 else buffer.copy_(values), 1, out=buffer)


def summed(log_probabilities: torch.Tensor, labels: np.ndarray) -> float:
    return nll_loss(log_probabilities, torch.from_numpy(labels), reduction="sum").item()


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return summed(log_softmax(logits), labels)


def loss_backprop(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    log_probabilities = log_softmax(logits)
    total = summed(log_probabilities, labels)
    gradient = log_probabilities.exp_().numpy()
    gradient[np.arange(len(labels)), labels] -= 1
    return total, gradient


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    result = scratch(logits.shape, logits.dtype)
    torch.softmax(torch.from_numpy(logits), axis, out=torch.from_numpy(result))
    return result
