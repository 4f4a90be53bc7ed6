"""The xent that is timed: this environment's, or the one installed in another."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.processes import output_of

# An editable install keeps the compiled core apart from the sources, so both are asked for.
WHERE_IS_XENT = """
import json, sys, xentcli
xentcli.loss([[0.0]], [0], backend="cpu")
files = {name: module.__file__ for name, module in sys.modules.items() if name.startswith("xentcli.")}
print(json.dumps([xentcli.__file__, {name: file for name, file in files.items() if file.endswith(".so")}]))
"""


class Build:
    def __init__(self, python: str | Path) -> None:
        self.python = python

    def call(self, command: str, *inputs: object, **options: object) -> Any:
        """The public Python call."""
        return getattr(import_module("xentcli"), command)(*inputs, **options)


class ForeignBuild(Build):
    """Its calls run in this process too, so that both builds are timed on the very same arrays.

    Both packages are called xentcli, so a call must be made within `in_place_of_ours`.
    """

    def __init__(self, environment: Path) -> None:
        super().__init__(environment.absolute() / "bin" / "python")
        package, self._compiled = json.loads(output_of(self.python, "-c", WHERE_IS_XENT))
        self._root = str(Path(package).parents[1])
        self._modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """The hook of `sys.meta_path`."""
        if name in self._compiled:
            return spec_from_file_location(name, self._compiled[name])
        return PathFinder.find_spec(name, path or [self._root]) if name.startswith("xentcli") else None

    @contextmanager
    def in_place_of_ours(self) -> Iterator[None]:
        ours = _exchange_modules(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._modules = _exchange_modules(ours)


def _exchange_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    removed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("xentcli")}
    sys.modules.update(modules)
    return removed


THIS_BUILD = Build(sys.executable)
