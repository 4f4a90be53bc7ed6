"""Tensors that lie in a file as one run of bytes, as in .npy, .npz and safetensors."""

import os
from collections.abc import Iterable
from copy import copy
from itertools import product
from math import prod
from typing import Self

import numpy as np

from xentcli.device_array import packed_strides
from xentcli.dtypes import Array, DType
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, index, overlap, replaced
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.reading import LEAST_MAPPED, as_bytes, mapped, read_all
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR, write_runs
from xentcli.stores.protocol import Place, Sink, Source, TensorInfo

# Runs shorter than the first, and closer than the second, are read together with their gaps.
SHORT_RUN, SHORT_STRIDE = 4 << 10, 32 << 10
GATHER_BYTES = 256 << 10
# Fewer neighbouring runs than this are quicker to read one by one.
LEAST_GATHERED_RUNS = 16


class _Flat(TensorInfo):
    flat = True

    def __init__(self, name: str, offset: int, shape: Shape, stored: DType, fortran: bool = False) -> None:
        self.name, self.offset, self.shape, self.stored = name, offset, shape, stored
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")
        self.fortran = fortran and sum(size > 1 for size in shape) > 1

    def reshaped(self, shape: Shape) -> Self:
        """The same bytes, which are in C order."""
        other = copy(self)
        other.shape = shape
        return other

    # From here on, boxes and shapes are in the file's order of axes.

    @property
    def _shape(self) -> Shape:
        return self.shape[::-1] if self.fortran else self.shape

    @property
    def _strides(self) -> Shape:
        return packed_strides(self._shape, self.stored.itemsize)

    def _run(self, box: Box) -> tuple[int, int]:
        """The first axis of the box's contiguous runs, and their length in bytes."""
        for axis in reversed(range(len(box))):
            start, stop = box[axis]
            if stop - start != self._shape[axis] or axis == 0:
                return axis, (stop - start) * self._strides[axis]
        return 0, self.stored.itemsize

    def _offsets(self, box: Box, axis: int) -> Iterable[int]:
        spans = [
            range(a * stride, b * stride, stride) for (a, b), stride in zip(box, self._strides, strict=True)
        ]
        first = self.offset + sum(span.start for span in spans[axis:])
        return (first + sum(steps) for steps in product(*spans[:axis]))


class FlatSource(_Flat, Source):
    overhead = GATHER_BYTES

    def __init__(
        self, name: str, path: str, offset: int, shape: Shape, stored: DType, fortran: bool = False
    ) -> None:
        super().__init__(name, offset, shape, stored, fortran)
        self.paths = (path,)

    def view(self, box: Box) -> Array | None:
        if self.fortran or not self.stored.isnative or self.offset % self.stored.itemsize:
            return None
        axis, run = self._run(box)
        if run < LEAST_MAPPED or prod(extent(box[:axis])) > 1:
            return None
        (offset,) = self._offsets(box, axis)
        with opened(self.paths[0]) as descriptor:
            if os.fstat(descriptor).st_size < offset + run:
                return None
            return mapped(descriptor, offset, extent(box), self.dtype, self.name)

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        if self.fortran:
            stored = buffers.take("transposed", out.shape[::-1], self.dtype)
            self._gather(box[::-1], stored, buffers, slot)
            out[...] = stored.T
        else:
            self._gather(box, out, buffers, slot)
        if not self.stored.isnative:
            out.byteswap(inplace=True)
        return []

    def _is_read_with_gaps(self, box: Box, axis: int, run: int) -> bool:
        if not axis or run >= SHORT_RUN or (stride := self._strides[axis - 1]) > SHORT_STRIDE:
            return False
        _, with_gaps = self._run(replaced(box, axis, (0, self._shape[axis])))
        return with_gaps >= LEAST_GATHERED_RUNS * stride

    def _gather(self, box: Box, out: Array, buffers: Buffers, slot: str) -> None:
        axis, run = self._run(box)
        if self._is_read_with_gaps(box, axis, run):
            wide = replaced(box, axis, (0, self._shape[axis]))
            step = grown((1,) * axis + extent(wide[axis:]), self._shape, GATHER_BYTES // self.dtype.itemsize)
            for cell in cells(wide, step):
                piece, wanted = overlap(cell, wide), overlap(cell, box)
                with_gaps = np.empty(extent(piece), self.dtype)
                self._gather(piece, with_gaps, buffers, slot)
                out[index(wanted, box)] = with_gaps[index(wanted, piece)]
        else:
            runs = zip(self._offsets(box, axis), as_bytes(out).reshape(-1, run), strict=True)
            self._read_runs(runs, buffers, slot)

    def _read_runs(self, runs: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        with named_failure(self.name), opened(self.paths[0]) as descriptor:
            for offset, out in runs:
                read_all(descriptor, out, offset, self.name)


class FlatSink(_Flat, Sink):
    def __init__(
        self,
        name: str,
        place: Place,
        file: str,
        offset: int,
        shape: Shape,
        stored: DType,
        fortran: bool = False,
    ) -> None:
        super().__init__(name, offset, shape, stored, fortran)
        self.place, self.file = place, file

    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        offset = 0 if self.fortran else next(iter(self._offsets(box, 0)))
        return buffers.take(slot, extent(box), self.dtype, offset)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if self.fortran:
            box, data = box[::-1], data.T
        if self.fortran or not self.stored.isnative:
            stored = buffers.take("transposed", data.shape, self.stored, next(iter(self._offsets(box, 0))))
            stored[...] = data
            data = stored
        path = os.path.join(self.place.root, self.file) if self.file else self.place.root
        axis, run = self._run(box)
        with named_failure(self.name), opened(path, os.O_WRONLY) as descriptor:
            runs = zip(self._offsets(box, axis), as_bytes(data).reshape(-1, run), strict=True)
            large = os.fstat(descriptor).st_size >= LEAST_DIRECT_TENSOR
            buffers.partial_pages += write_runs(path, descriptor, runs, large, buffers)
        buffers.dirty.add(path)
