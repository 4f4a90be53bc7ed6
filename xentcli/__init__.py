"""Softmax, cross-entropy, KL and parameter updates over tensors larger than memory."""

from xentcli.api.members import merge, update
from xentcli.api.rows import compare, loss, softmax
from xentcli.api.run import run
from xentcli.errors import XentError

__all__ = ["XentError", "compare", "loss", "merge", "run", "softmax", "update"]
