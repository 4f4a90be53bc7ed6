"""NumPy and CuPy arrays, as the Python calls take and return them."""

import sys
from typing import Any

import numpy as np

from xentcli.dtypes import BFLOAT16, Array, DType, array_module, is_bfloat16, on_device
from xentcli.stores.boxes import Box, Shape, extent, index
from xentcli.stores.buffers import Buffers
from xentcli.stores.protocol import Sink, Source, Tensor


def new_array(shape: Shape, dtype: DType, module: Any) -> Array:
    """bfloat16 comes as ml_dtypes' type for callers who have imported that, else as void."""
    if is_bfloat16(dtype) and "ml_dtypes" in sys.modules:
        dtype = np.dtype(sys.modules["ml_dtypes"].bfloat16)
    return module.empty(shape, dtype)


class _InMemory(Tensor):
    def __init__(self, name: str, array: Array) -> None:
        self.name, self.shape, self.on_device = name, array.shape, on_device(array)
        self.dtype = BFLOAT16 if is_bfloat16(array.dtype) else array.dtype.newbyteorder("=")
        self.array = array.view(BFLOAT16) if is_bfloat16(array.dtype) and not on_device(array) else array

    def view(self, box: Box) -> Array | None:
        part = self.array[index(box)]
        usable = part.flags.c_contiguous and (on_device(part) or (part.dtype.isnative and part.flags.aligned))
        return part if usable else None


class ArraySource(_InMemory, Source):
    def view(self, box: Box) -> Array | None:
        part = super().view(box)
        return self.array[index(box)].copy() if part is None and on_device(self.array) else part

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Box]:
        out[...] = self.array[index(box)]
        return []


class ArraySink(_InMemory, Sink):
    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        if self.on_device:
            return array_module(self.array).empty(extent(box), self.array.dtype)
        return super().buffer(box, buffers, slot)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if on_device(self.array):
            data = array_module(self.array).asarray(data.view(self.array.dtype))
        self.array[index(box)] = data
