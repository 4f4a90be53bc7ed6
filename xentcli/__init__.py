"""Softmax, cross-entropy, KL and parameter updates over tensors larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from xentcli.errors import XentError

__all__ = ["XentError", "compare", "fit", "loss", "merge", "run", "softmax", "update"]

if TYPE_CHECKING:
    from xentcli.api.functions import compare, fit, loss, merge, run, softmax, update
else:
    # The command needs none of these, so they are imported when one is first used.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'xentcli' has no attribute {name!r}")
        globals()[name] = getattr(import_module("xentcli.api.functions"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
