"""The NumPy kernels, with their output written past the page cache."""

from peers.with_numpy import BLOCK_VALUES, loss, loss_backprop, softmax

__all__ = ["BLOCK_VALUES", "DIRECT", "loss", "loss_backprop", "softmax"]

DIRECT = True
