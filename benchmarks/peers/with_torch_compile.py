"""torch.compile, with the gradient written out so that it fuses and fills a reused buffer.

Its kernels hold the GIL, so they get large blocks and spread over the cores themselves. They return
each row's loss, which compiles to faster code than the sum.
"""

import warnings

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from peers.streaming import scratch

BLOCK_VALUES = 1 << 22
COMPILES = True

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


@torch.compile(dynamic=False)
def compiled_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float(), labels, reduction="none")


@torch.compile(dynamic=False)
def compiled_backprop(logits: torch.Tensor, labels: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    one_hot = torch.arange(logits.shape[1], dtype=torch.int32) == labels.int()[:, None]
    lse = torch.logsumexp(logits, 1, keepdim=True)
    out.copy_((logits - lse).exp() - one_hot.float())
    return lse - logits.gather(1, labels[:, None])


@torch.compile(dynamic=False)
def compiled_softmax(logits: torch.Tensor, axis: int, out: torch.Tensor) -> None:
    out.copy_(torch.softmax(logits, axis))


def loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return compiled_loss(torch.from_numpy(logits), torch.from_numpy(labels)).sum().item()


def loss_backprop(
    logits: np.ndarray, labels: np.ndarray, out: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    gradient = scratch(logits.shape) if out is None else out
    return compiled_backprop(*map(torch.from_numpy, (logits, labels, gradient))).sum().item(), gradient


def loss_autograd(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The usual way to the gradient, which allocates it."""
    leaf = torch.from_numpy(logits).requires_grad_()
    total = compiled_loss(leaf, torch.from_numpy(labels)).sum()
    return total.item(), torch.autograd.grad(total, leaf)[0].numpy()


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    result = scratch(logits.shape, logits.dtype)
    compiled_softmax(torch.from_numpy(logits), axis, torch.from_numpy(result))
    return result


@torch.compile(dynamic=False)
def compiled_softmax_bytes(logits: torch.Tensor, axis: int, out: torch.Tensor) -> None:
    out.copy_((255 * torch.softmax(logits.float(), axis)).round())


def softmax_bytes(logits: np.ndarray, axis: int) -> np.ndarray:
    result = scratch(logits.shape, np.uint8)
    compiled_softmax_bytes(torch.from_numpy(logits), axis, torch.from_numpy(result))
    return result
