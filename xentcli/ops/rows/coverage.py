"""`--missing skip`: the rows that have any stored chunk of logits, which are the only ones computed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import Array, narrow
from xentcli.stores.boxes import Box, Shape, extent, index, moved, overlap, relative, replaced, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Inventory, grid_span
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Sink, Source


class _StoredRows(NamedTuple):
    """One file of an input. Its rows are grouped in cells, each of which has one chunk for some classes."""

    # The file's rows within the piece, with (0, 1) on the class axis.
    box: Box
    # The cells that have any chunk, from the file's own corner.
    stored: Inventory
    # How many of its chunks are absent.
    absent: int

    def own(self, box: Box) -> Box | None:
        """Returns the part of `box` that this file holds, in the file's coordinates."""
        shared = overlap(box, self.box)
        return relative(shared, self.box) if all(a < b for a, b in shared) else None

    def blocks(self, step: Shape) -> Iterator[Array]:
        """The positions of the blocks that its stored cells touch."""
        corner, end = np.array(self.box).T
        for positions in self.stored.positions():
            starts = corner + positions * self.stored.step
            first, last = starts // step, (np.minimum(starts + self.stored.step, end) - 1) // step
            for offset in product(*map(range, (last - first).max(0) + 1)):
                touched = np.minimum(first + offset, last)
                yield touched[(touched >= 0).all(-1)]


def _part(source: Source, axis: int, start: int) -> _StoredRows:
    frame, chunks = replaced(source.shape, axis, 1), source.stored_chunks()
    if chunks is None:
        everything = tuple(max(1, size) for size in frame)
        one_cell = Inventory(frame, everything, [np.zeros((1, len(frame)), int)])
        return _StoredRows(moved(whole(frame), start), one_cell, 0)
    without_class = np.array(replaced((1,) * len(frame), axis, 0))
    cells = Inventory(frame, replaced(chunks.step, axis, 1), (p * without_class for p in chunks.positions()))
    return _StoredRows(moved(whole(frame), start), cells, prod(chunks.counts) - len(chunks.numbers))


def _parts(source: Source, axis: int, start: int, length: int) -> list[_StoredRows]:
    if not isinstance(source, Joined):
        return [_part(source, axis, -start)]
    files = zip(source.parts, source.starts, strict=False)
    if axis == 0:
        # Each file holds some classes of every row.
        return [_part(file, axis, 0) for file, _ in files]
    return [
        _part(file, axis, at - start) for file, at in files if start - file.shape[0] < at < start + length
    ]


class Coverage:
    """Which rows have stored logits. Boxes are in the piece's coordinates, with (0, 1) on the class axis."""

    def __init__(self, sources: dict[str, Source], frame: Shape, axis: int, start: int) -> None:
        """`sources` are the inputs of logits, keyed by role. A row must be covered in each of them."""
        self.frame, self.axis = frame, axis
        # Set if an output's unwritten rows would read as a wrong value, so skipped rows must be written.
        self.visits_all = False
        self.parts = {role: _parts(source, axis, start, frame[0]) for role, source in sources.items()}

    def covered(self, box: Box) -> Array:
        """Says of each row in the box whether it is covered, or gives one bool if all rows agree."""
        box = (*box[: self.axis], (0, 1), *box[self.axis + (len(box) == len(self.frame)) :])
        box = overlap(box, whole(self.frame))
        return reduce(np.logical_and, (_covered(parts, box) for parts in self.parts.values()))

    def occupies(self, box: Box) -> bool:
        return bool(self.covered(box).any())

    def skips(self, box: Box) -> bool:
        return not (self.visits_all or self.occupies(box))

    def blocks(self, step: Shape) -> Array:
        """The numbers, ascending, of the blocks of that shape that must be visited."""
        if self.visits_all:
            return np.arange(prod(extent(grid_span(whole(self.frame), step))))
        touched = (
            Inventory(self.frame, step, (some for part in parts for some in part.blocks(step))).numbers
            for parts in self.parts.values()
        )
        return reduce(np.intersect1d, touched)

    def rows_in(self, blocks: Array, step: Shape) -> int:
        """The rows in the blocks of that shape that have those numbers."""
        if not len(blocks):
            return 0
        counts = [-(-size // n) for size, n in zip(self.frame, step, strict=True)]
        along = zip(np.unravel_index(blocks, counts), self.frame, step, strict=True)
        return int(np.sum(prod(np.minimum(n, size - at * n) for at, size, n in along)))

    @property
    def absent(self) -> Counter[str]:
        """How many chunks each input lacks, by role."""
        return Counter({role: sum(part.absent for part in parts) for role, parts in self.parts.items()})

    def blanking(self, sink: Sink, value: float) -> Sink:
        return _Blanking(sink, self, value)


class _Blanking(Sink):
    """A sink whose skipped rows get a value of their own, whatever is written to them."""

    def __init__(self, sink: Sink, coverage: Coverage, value: float) -> None:
        self.name, self.shape, self.dtype = sink.name, sink.shape, sink.dtype
        for name in ("chunks", "fortran", "flat", "remote", "on_device", "overhead"):
            setattr(self, name, getattr(sink, name))
        self.sink, self.coverage, self.value = sink, coverage, narrow(np.array([value]), sink.dtype)

    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        return self.sink.buffer(box, buffers, slot)

    def clear(self) -> None:
        self.sink.clear()

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if not (covered := self.coverage.covered(box)).all():
            if covered.ndim > data.ndim:
                covered = covered.squeeze(self.coverage.axis)
            data[...] = np.where(covered, to_host(data), self.value[0])
        self.sink.write(box, data, buffers)


def _covered(parts: Sequence[_StoredRows], box: Box) -> Array:
    found = [(part, own, part.stored.holes(own)) for part in parts if (own := part.own(box))]
    if all(holes.absent.all() for _, _, holes in found):
        return np.False_
    if not any(holes.absent.any() for _, _, holes in found):
        return np.True_
    covered = np.zeros(extent(box), bool)
    for part, own, holes in found:
        stored = ~holes.absent
        for axis, ((start, stop), origin, n) in enumerate(zip(own, holes.corner, holes.step, strict=True)):
            stored = stored.take((np.arange(start, stop) - origin) // n, axis)
        covered[index(overlap(part.box, box), box)] |= stored
    return covered
