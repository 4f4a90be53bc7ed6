"""Patterns of files, and their parts joined along axis 0."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Generic, TypeVar

from xentcli.dtypes import Array
from xentcli.stores.boxes import Box, Shape, moved
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes
from xentcli.stores.io.scratch import restore_members
from xentcli.stores.paths import natural_order
from xentcli.stores.protocol import Sink, Source, TensorInfo

T = TypeVar("T", bound=TensorInfo)
WILDCARD = re.compile(r"(\*|\?|\[[^\]/]+\])")


def matching(pattern: str, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Maps each matching name, in natural order, to the text that the pattern's stars matched."""
    rules = {"*": "([^/]*)", "?": "[^/]"}
    rule = "".join(
        rules.get(part, "[^/]") if odd % 2 else re.escape(part)
        for odd, part in enumerate(WILDCARD.split(pattern))
    )
    found = filter(None, map(re.compile(rule).fullmatch, sorted(names, key=natural_order)))
    return {match.string: match.groups() for match in found}


def expand(pattern: str) -> dict[str, tuple[str, ...]]:
    """Finds a pattern's paths, as `matching` gives them. What follows the last wildcard may be a member."""
    parts = pattern.split("/")
    # Folders that exist are taken as they are, even if they are called `[red]`.
    first = max(i for i in range(len(parts)) if i == 0 or os.path.isdir("/".join(parts[:i]) + "/"))
    last = max((i for i, part in enumerate(parts) if WILDCARD.search(part)), default=-1)
    if last < first:
        return {}
    root = "".join(part + "/" for part in parts[:first])
    middle = "/".join(part for part in parts[first : last + 1] if part)
    tail = "".join("/" + part for part in parts[last + 1 :])
    for folder in glob.glob(os.path.dirname(middle), root_dir=root or None) or ["."]:
        restore_members(root + folder)
    names = [name for name in glob.glob(middle, root_dir=root or None) if not name.endswith("zarr.json")]
    return {root + name + tail: stems for name, stems in matching(middle, names).items()}


def filled(pattern: str, stems: tuple[str, ...]) -> str:
    return "".join(text + stem for text, stem in zip(pattern.split("*"), (*stems, ""), strict=True))


class _EndToEnd(TensorInfo, Generic[T]):
    """Parts of one dtype that differ in their first axis alone."""

    def __init__(self, name: str, parts: list[T]) -> None:
        self.name, self.parts = name, parts
        self.starts = [0, *accumulate(part.shape[0] for part in parts)]
        self.shape, self.dtype = (self.starts[-1], *parts[0].shape[1:]), parts[0].dtype

    def locate(self, position: int) -> tuple[T, int]:
        # `hi` keeps a position at the very end within the last part, which may be empty.
        number = bisect_right(self.starts, position, hi=len(self.parts)) - 1
        return self.parts[number], self.starts[number]

    def _overlaps(self, box: Box) -> Iterator[tuple[T, int, Box, slice]]:
        """Yields each part that the box touches, its start, its share of the box, and that share's rows."""
        position = first = box[0][0]
        while position < box[0][1]:
            part, start = self.locate(position)
            end = min(box[0][1], start + part.shape[0])
            yield (
                part,
                start,
                ((position - start, end - start), *box[1:]),
                slice(position - first, end - first),
            )
            position = end


class Joined(_EndToEnd[Source], Source):
    def __init__(self, name: str, parts: list[Source], dropped: Shape = ()) -> None:
        """`dropped` has the leading axes of length 1 that the parts' files have, but the parts do not."""
        super().__init__(name, parts)
        self.dropped = dropped
        longest = max(parts, key=lambda part: part.shape[0])
        self.chunks, self.zarr, self.compressed = longest.chunks, longest.zarr, longest.compressed
        self.flat, self.fortran = longest.flat, longest.fortran
        self.overhead = max([part.overhead for part in parts])
        self.paths = tuple([path for part in parts for path in part.paths])
        self.dimension_names = longest.dimension_names

    @property
    def doubts(self) -> tuple[str, ...]:
        return tuple(doubt for part in self.parts for doubt in part.doubts)

    def coordinate(self, axis: int) -> Source | None:
        if (first := self.parts[0].coordinate(axis)) is None or axis:
            return first
        along = [each for part in self.parts if (each := part.coordinate(0))]
        # Times that are counted from different days cannot be joined as numbers.
        if len(along) < len(self.parts) or any(
            (each.dtype, each.epoch) != (first.dtype, first.epoch) for each in along
        ):
            return None
        joined = Joined(first.name, along)
        joined.epoch = first.epoch
        return joined

    def view(self, box: Box) -> Array | None:
        part, start, share, _ = next(self._overlaps(box))
        return part.view(share) if moved(share, start) == box else None

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        return [
            holes.moved((start, *[0] * len(box[1:])))
            for part, start, share, row_range in self._overlaps(box)
            for holes in part.read(share, out[row_range], buffers, slot)
        ]


class JoinedSink(_EndToEnd[Sink], Sink):
    """Joins small flat files, so that one band can write to many."""

    flat = True

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        for part, _, share, row_range in self._overlaps(box):
            part.write(share, data[row_range], buffers)
