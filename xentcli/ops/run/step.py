"""One step of a run, and the paths that it reads and writes."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from xentcli.options.common import Options
from xentcli.stores.formats.model_folder.files import is_model_folder
from xentcli.stores.paths import absolute, ancestors, contains, suffix


class Step(NamedTuple):
    # "step 2", with its name if it has one.
    label: str
    name: str | None
    options: Options
    # About how its options came together. The job adds its own.
    warnings: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        return [absolute(path) for path in self.options.input_tensors().values()]

    @property
    def in_place(self) -> bool:
        return self.options.rewritten is not None

    @property
    def writes(self) -> list[str]:
        if not self.in_place:
            return [absolute(path) for path in self.options.outputs().values()]
        params = absolute(self.options.rewritten)
        # A model folder is replaced whole, also for the sake of one member.
        is_member = suffix(params) not in (".npy", ".safetensors", ".zarr") and not os.path.lexists(params)
        return [folder if is_member and is_model_folder(folder := os.path.dirname(params)) else params]


def touches(path: str, others: Iterable[str]) -> bool:
    """Whether a write to one could change the other. Either may be a pattern, or lie inside the other."""
    return any(_covers(path, other) or _covers(other, path) for other in others)


def _covers(outer: str, inner: str) -> bool:
    return contains(outer, inner) or any(fnmatchcase(path, outer) for path in (inner, *ancestors(inner)))
