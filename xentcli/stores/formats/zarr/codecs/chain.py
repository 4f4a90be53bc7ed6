"""A chain turns one chunk's stored bytes into its values, and back."""

from abc import ABC, abstractmethod
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from xentcli.dtypes import Array, DType, is_bfloat16
from xentcli.stores.boxes import Shape
from xentcli.stores.chunks import Holes
from xentcli.stores.formats.zarr.codecs.names import Codec
from xentcli.stores.formats.zarr.codecs.steps import Steps

Endian: TypeAlias = Literal["<", ">"]


def carrier(dtype: DType) -> DType:
    """A type of the same size that codecs know, and that has a byte order."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


class Chain(ABC):
    steps: Steps
    # The stored bytes are the values, in C order and native byte order.
    plain = False

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.nbytes = prod(shape) * dtype.itemsize

    @abstractmethod
    def decode(self, data: Any, spare: Array | None, holes: list[Holes]) -> Array:
        """The values, in any layout; they may lie in `data`, or in `spare`, which is one chunk.

        If the chunk is made of smaller ones, those that are absent are added to `holes`.
        """

    @abstractmethod
    def encode(self, chunk: Array) -> Any: ...


class DirectChain(Chain):
    """The values in some order of axes and of bytes, and then the steps."""

    def __init__(self, shape: Shape, dtype: DType, endian: Endian, order: Shape, steps: list[Codec]) -> None:
        super().__init__(shape, dtype)
        self.stored, self.order = carrier(dtype).newbyteorder(endian), order
        self.steps = Steps(steps, self.nbytes, exact=True)
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._inverse = tuple(order.index(axis) for axis in range(len(order)))
        self.plain = not steps and self.stored.isnative and order == tuple(sorted(order))

    def decode(self, data: Any, spare: Array | None, holes: list[Holes]) -> Array:
        data = self.steps.decode(data, spare)
        if len(data) != self.nbytes:
            raise ValueError(f"{self.nbytes} bytes expected, {len(data)} found")
        values = np.ndarray(self._stored_shape, self.stored, data).transpose(self._inverse)
        if is_bfloat16(self.dtype):
            return values.astype(np.uint16, copy=False).view(self.dtype)
        return values

    def encode(self, chunk: Array) -> Any:
        values = chunk.view(carrier(self.dtype)).transpose(self.order)
        return self.steps.encode(np.ascontiguousarray(values, self.stored).reshape(-1))
