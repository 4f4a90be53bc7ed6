"""Tensors that lie in a file as one segment of bytes, as in .npy, .npz and safetensors."""

import os
from collections.abc import Iterable
from itertools import product
from math import prod
from typing import Self

import numpy as np

from xentcli.device_array import packed_strides
from xentcli.dtypes import Array, DType, as_bytes
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, index, overlap, replaced
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.reading import LEAST_MAPPED, mapped, read_all
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR, write_segments
from xentcli.stores.protocol import Place, Sink, Source, TensorInfo

# Segments under SHORT_SEGMENT long, and within SHORT_STRIDE of each other, are read with their gaps.
SHORT_SEGMENT, SHORT_STRIDE = 4 << 10, 32 << 10
GATHER_BYTES = 256 << 10
# Fewer neighbouring segments than this are quicker to read one by one.
LEAST_GATHERED_SEGMENTS = 16


class _Flat(TensorInfo):
    flat = True

    def __init__(self, name: str, offset: int, shape: Shape, stored: DType, fortran: bool = False) -> None:
        self.name, self.offset, self.shape, self.stored = name, offset, shape, stored
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")
        self.fortran = fortran and sum(size > 1 for size in shape) > 1

    def reshaped(self, shape: Shape) -> Self:
        """Returns a tensor of another shape over the same bytes, which must be in C order."""
        # This is five times as fast as `copy`, which matters when a pattern has a file for each document.
        other = object.__new__(type(self))
        vars(other).update(vars(self), shape=shape)
        return other

    def _segments(self, box: Box) -> tuple[int, int, Iterable[int]]:
        """Splits a box into contiguous segments: returns their first axis, length in bytes, and offsets.

        The box is in the file's order of axes, which is reversed for Fortran order.
        """
        if not box:
            return 0, self.stored.itemsize, (self.offset,)
        shape, axis, stride = (
            self.shape[::-1] if self.fortran else self.shape,
            len(box) - 1,
            self.stored.itemsize,
        )
        while axis and box[axis] == (0, shape[axis]):
            axis, stride = axis - 1, stride * shape[axis]
        first, segment = self.offset + box[axis][0] * stride, (box[axis][1] - box[axis][0]) * stride
        if not axis:
            return 0, segment, (first,)
        outer = zip(box[:axis], packed_strides(shape, self.stored.itemsize), strict=False)
        return axis, segment, map(sum, product([first], *[range(a * n, b * n, n) for (a, b), n in outer]))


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
        axis, segment, offsets = self._segments(box)
        if segment < LEAST_MAPPED or prod(extent(box[:axis])) > 1:
            return None
        (offset,) = offsets
        with opened(self.paths[0]) as descriptor:
            if os.fstat(descriptor).st_size < offset + segment:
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

    def _gather(self, box: Box, out: Array, buffers: Buffers, slot: str) -> None:
        axis, segment, offsets = self._segments(box)
        if axis and segment < SHORT_SEGMENT:
            shape = self.shape[::-1] if self.fortran else self.shape
            wide, stride = replaced(box, axis, (0, shape[axis])), prod(shape[axis:]) * self.dtype.itemsize
            if stride <= SHORT_STRIDE and self._segments(wide)[1] >= LEAST_GATHERED_SEGMENTS * stride:
                step = grown((1,) * axis + shape[axis:], shape, GATHER_BYTES // self.dtype.itemsize)
                for cell in cells(wide, step):
                    part, wanted = overlap(cell, wide), overlap(cell, box)
                    self._gather(part, with_gaps := np.empty(extent(part), self.dtype), buffers, slot)
                    out[index(wanted, box)] = with_gaps[index(wanted, part)]
                return
        self._read_segments(zip(offsets, as_bytes(out).reshape(-1, segment), strict=True), buffers, slot)

    def _read_segments(self, segments: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        with named_failure(self.name), opened(self.paths[0]) as descriptor:
            for offset, out in segments:
                read_all(descriptor, out, offset, self.name)


class FlatSink(_Flat, Sink):
    def __init__(self, name: str, place: Place, file: str, offset: int, shape: Shape, stored: DType) -> None:
        """`file` is its path within `place`, if that is a folder."""
        super().__init__(name, offset, shape, stored)
        self.place, self.file = place, file

    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        offset = 0 if self.fortran else next(iter(self._segments(box)[2]), 0)
        return buffers.take(slot, extent(box), self.dtype, offset)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if self.fortran:
            box, data = box[::-1], data.T
        if self.fortran or not self.stored.isnative:
            stored = buffers.take(
                "transposed", data.shape, self.stored, next(iter(self._segments(box)[2]), 0)
            )
            stored[...] = data
            data = stored
        path = os.path.join(self.place.root, self.file) if self.file else self.place.root
        _, segment, offsets = self._segments(box)
        with named_failure(self.name), opened(path, os.O_WRONLY) as descriptor:
            segments = zip(offsets, as_bytes(data).reshape(-1, segment), strict=True)
            large = os.fstat(descriptor).st_size >= LEAST_DIRECT_TENSOR
            buffers.partial_pages += write_segments(path, descriptor, segments, large, buffers)
        buffers.dirty.add(path)
