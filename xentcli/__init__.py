"""Softmax, cross-entropy, KL and parameter updates over tensors larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from xentcli.errors import XentError

__all__ = ["XentError", "compare", "loss", "merge", "run", "softmax", "update"]

if TYPE_CHECKING:
    from xentcli.api.members import merge, update
    from xentcli.api.rows import compare, loss, softmax
    from xentcli.api.run import run
else:
    # The command needs none of these, so each is imported when it is first used.
    _MODULES = {"softmax": "rows", "loss": "rows", "compare": "rows", "update": "members", "merge": "members"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'xentcli' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"xentcli.api.{_MODULES.get(name, name)}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
