"""Arrays in memory, on the host or a device, as sources and sinks."""

import numpy as np

from xentcli.device_array import on_device
from xentcli.dtypes import BFLOAT16, Array, is_bfloat16
from xentcli.stores.boxes import Box, boxes_of, extent, index
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes
from xentcli.stores.protocol import Sink, Source, TensorInfo

CLEARED_AT_ONCE = 1 << 20


class _InMemory(TensorInfo):
    def __init__(self, name: str, array: Array) -> None:
        self.array = array.view(BFLOAT16) if is_bfloat16(array.dtype) else array
        self.name, self.shape, self.on_device = name, array.shape, on_device(array)
        self.dtype = self.array.dtype if self.array.dtype.isnative else self.array.dtype.newbyteorder("=")

    def view(self, box: Box) -> Array | None:
        part = self.array if extent(box) == self.shape else self.array[index(box)]
        usable = part.flags.c_contiguous and (on_device(part) or (part.dtype.isnative and part.flags.aligned))
        return part if usable else None


class ArraySource(_InMemory, Source):
    def view(self, box: Box) -> Array | None:
        """On a device this copies if it must, since `read` would fetch the box to the host."""
        part = super().view(box)
        return self.array[index(box)].copy() if part is None and on_device(self.array) else part

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        out[...] = self.array[index(box)]
        return []


class ArraySink(_InMemory, Sink):
    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        if self.on_device:
            return self.array.memory.empty(extent(box), self.dtype)
        return super().buffer(box, buffers, slot)

    def clear(self) -> None:
        if not self.on_device:
            self.array[...] = np.zeros((), self.dtype)
            return
        for box in boxes_of(self.shape, CLEARED_AT_ONCE):
            self.array[index(box)] = np.zeros(extent(box), self.dtype)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        self.array[index(box)] = data
