"""Inputs whose chunks lie across those of a job's other tensors, as columns lie across rows.

No block of bounded size holds whole chunks of both, so each chunk would be decoded again for every
block that touches it, and the time would grow with the square of the size. Such an input is decoded
once into a temporary file instead. It is written in *sheets* of its own chunks, and read in *windows*
that suit the other tensors; each part that a sheet and a window share is contiguous in that file.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from math import prod

import numpy as np

from xentcli.dtypes import Array, as_bytes
from xentcli.engine.plan import Budget, adjacent_box
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, index, overlap, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes
from xentcli.stores.io.reading import read_all
from xentcli.stores.io.writing import write_all
from xentcli.stores.protocol import Sink, Source, TensorInfo

# Two layouts cross if a box that spans a chunk of each is this large, and this many times the larger chunk.
# Neither this nor the window depends on the budget, since the width of a tile follows from them.
CROSSING_BYTES, CROSSING_RATIO = 16 << 20, 8
WINDOW_BYTES = 4 << 20
# This many adjacent bytes of a flat file count as one chunk.
ADJACENT_BYTES = 1 << 10
MOST_SHEET_BYTES, SHEETS_IN_BUDGET = 64 << 20, 8
# How many temporary files a process keeps, and how many inputs of one block may be rechunked.
KEPT_FILES, MOST_RECHUNKED = 16, 8


def _offset(part: Box, within: Box) -> int:
    """Counts the elements before `part`, where `within` is stored part after part, in C order."""
    inner, outer = extent(part), extent(within)
    starts = enumerate(zip(part, within, strict=True))
    return sum(
        (a - origin) * prod(inner[:axis] + outer[axis + 1 :]) for axis, ((a, _), (origin, _)) in starts
    )


class _Copy:
    """The temporary file, which has no name and so outlasts no process."""

    def __init__(self) -> None:
        # One sheet is decoded at a time, which bounds the memory.
        self.lock = threading.Lock()
        # The sheets that it holds, each with its absent chunks.
        self.sheets: dict[Box, list[Holes]] = {}
        self.descriptor: int | None = None
        self.failed = False

    def add(self, sheet: Box, holes: list[Holes], data: Array, offset: int) -> None:
        import tempfile

        try:
            if self.descriptor is None:
                with tempfile.TemporaryFile(prefix="xent-") as file:
                    self.descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self.descriptor)
            write_all(self.descriptor, as_bytes(data), offset)
            self.sheets[sheet] = holes
        except OSError:
            # Without room for it the job is slow, but still right.
            self.failed = True
            if self.descriptor is not None and not self.sheets:
                os.ftruncate(self.descriptor, 0)


# Ordered by last use. The sources cannot hold these, since each Dask task unpickles its own sources.
_copies: dict[bytes, _Copy] = {}
_copies_lock = threading.Lock()


def _copy_for(token: bytes) -> _Copy:
    with _copies_lock:
        copy = _copies[token] = _copies.pop(token, _Copy())
        for old in list(_copies)[:-KEPT_FILES]:
            _copies.pop(old, None)
    return copy


class Rechunked(Source):
    chunks: Shape

    def __init__(self, source: Source, window: Shape, budget: Budget) -> None:
        self.source, self.name, self.paths = source, source.name, source.paths
        self.shape, self.dtype, self.chunks = source.shape, source.dtype, window
        elements = min(MOST_SHEET_BYTES, budget.memory // SHEETS_IN_BUDGET) // source.dtype.itemsize
        self.sheet = grown(_layout(source) or window, source.shape, elements, source.fortran)
        # All threads together decode one sheet at a time: as read, perhaps transposed, and as stored.
        decoding = (2 + source.fortran) * prod(self.sheet) * source.dtype.itemsize + source.overhead
        self.overhead = decoding // min(2, budget.threads)
        self._token = os.urandom(16)
        weakref.finalize(self, _copies.pop, self._token, None)

    def _store(self, copy: _Copy, sheet: Box) -> None:
        values, stored = np.empty(extent(sheet), self.dtype), np.empty(prod(extent(sheet)), self.dtype)
        holes, start = self.source.read(sheet, values, Buffers(), "sheet"), 0
        for window in cells(sheet, self.chunks):
            part = values[index(overlap(window, sheet), sheet)]
            stored[start : start + part.size].reshape(part.shape)[...] = part
            start += part.size
        copy.add(sheet, holes, stored, _offset(sheet, whole(self.shape)) * self.dtype.itemsize)

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        copy, everything, holes = _copy_for(self._token), whole(self.shape), []
        for cell in cells(box, self.sheet):
            if (sheet := overlap(cell, everything)) not in copy.sheets:
                with copy.lock:
                    if sheet not in copy.sheets and not copy.failed:
                        self._store(copy, sheet)
                if sheet not in copy.sheets:
                    return self.source.read(box, out, Buffers(), slot)
            assert copy.descriptor is not None
            holes += copy.sheets[sheet]
            first = _offset(sheet, everything)
            for window in cells(wanted := overlap(sheet, box), self.chunks):
                part, shared = overlap(window, sheet), overlap(window, wanted)
                values = np.empty(extent(part), self.dtype)
                offset = (first + _offset(part, sheet)) * values.itemsize
                read_all(copy.descriptor, as_bytes(values), offset, self.name)
                out[index(shared, box)] = values if shared == part else values[index(shared, part)]
        return holes


def _layout(tensor: TensorInfo) -> Shape | None:
    """The smallest box that is cheap to reach; None if any is."""
    step = tensor.chunks or (adjacent_box(tensor, ADJACENT_BYTES) if tensor.flat else None)
    return step and tuple(map(min, step, tensor.shape))


def _reach(tensor: TensorInfo) -> float:
    """How many elements of one of its chunks are consecutive in the tensor's C order."""
    if tensor.flat and not tensor.fortran:
        return float("inf")
    length = 1
    for size, step in zip(tensor.shape[::-1], (_layout(tensor) or tensor.shape)[::-1], strict=True):
        length *= step
        if step < size:
            break
    return length


def uncrossed(sources: Sequence[Source], sink: Sink | None, budget: Budget) -> list[Source]:
    """Rechunks each source whose chunks cross those of the sink, or of a more row-wise source."""
    shape = sources[0].shape
    if max(source.nbytes for source in sources) < CROSSING_BYTES:
        return list(sources)
    unit, crossing = None if sink is None else _layout(sink), []
    for source in sorted(sources, key=_reach, reverse=True):
        # A broadcast source has other coordinates than the rest, so it is left alone.
        if (own := _layout(source)) is None or source.shape != shape:
            continue
        both = tuple(map(max, own, unit or own))
        larger = max(prod(own), prod(unit or own))
        if prod(both) >= max(CROSSING_BYTES // source.dtype.itemsize, CROSSING_RATIO * larger):
            crossing.append(source)
        else:
            unit = both
    if unit is None or not crossing:
        return list(sources)
    window = grown(unit, shape, WINDOW_BYTES // sources[0].dtype.itemsize, sink is not None and sink.fortran)
    return [
        Rechunked(source, window, budget) if source in crossing[:MOST_RECHUNKED] else source
        for source in sources
    ]
