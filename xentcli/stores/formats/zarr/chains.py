"""A chain turns one chunk's stored bytes into its values, and back.

A shard is a chunk made of smaller chunks in one segment of bytes, with an index of where each lies.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from xentcli.dtypes import Array, DType, is_bfloat16
from xentcli.stores.boxes import Box, Shape, cells, index, whole
from xentcli.stores.chunks import Holes, cell_at, first_position, grid_span
from xentcli.stores.formats.zarr.codecs import Codec, Pipeline

Chain: TypeAlias = "DirectChain | FilterChain | ShardChain"
Endian: TypeAlias = Literal["<", ">"]
INDEX_DTYPE: DType = np.dtype("uint64")
# A shard's index has this as both the offset and the size of a chunk that is not stored.
ABSENT = 2**64 - 1


def carrier(dtype: DType) -> DType:
    """Gives uint16 for bfloat16, since codecs need a dtype that they know and that has a byte order."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


class DirectChain:
    """Lays out a chunk's values in a given order of axes and of bytes, then applies the codecs."""

    def __init__(self, shape: Shape, dtype: DType, endian: Endian, order: Shape, codecs: list[Codec]) -> None:
        self.shape, self.dtype, self.order = shape, dtype, order
        self.nbytes = prod(shape) * dtype.itemsize
        self._native = carrier(dtype)
        self.stored = self._native.newbyteorder(endian)
        self.codecs, self.pipeline = codecs, Pipeline(codecs, self.nbytes, exact=True)
        # The stored bytes are the values, in C order and native byte order.
        self.plain = not codecs and self.stored.isnative and order == tuple(sorted(order))
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._inverse = tuple(order.index(axis) for axis in range(len(order)))

    def decode(self, data: Any, out: Array | None, holes: list[Holes]) -> Array:
        """Returns the values in any layout. They may share memory with `data` or the chunk-sized `out`."""
        data = self.pipeline.decode(data, out)
        if len(data) != self.nbytes:
            raise ValueError(f"{self.nbytes} bytes expected, {len(data)} found")
        values = np.ndarray(self._stored_shape, self.stored, data).transpose(self._inverse)
        return values.astype(self._native, copy=False).view(self.dtype) if is_bfloat16(self.dtype) else values

    def encode(self, chunk: Array) -> Any:
        values = chunk.view(self._native).transpose(self.order)
        return self.pipeline.encode(np.ascontiguousarray(values, self.stored).reshape(-1))


class FilterChain:
    """A v3 filter, which turns a chunk into another array, followed by that array's own chain."""

    plain = False

    def __init__(self, filtering: DirectChain, dtype: DType, chain: Chain) -> None:
        """`filtering` ends in the filter, and `dtype` is that of its result."""
        self.filtering, self.filtered_dtype, self.chain = filtering, dtype, chain
        self.shape, self.nbytes = filtering.shape, filtering.nbytes
        self.codecs: list[Codec] = filtering.codecs + chain.codecs
        self.pipeline: Pipeline = chain.pipeline

    def decode(self, data: Any, out: Array | None, holes: list[Holes]) -> Array:
        # Absent chunks of a shard behind the filter are not holes, since the filter changes their fill value.
        filtered = np.ascontiguousarray(self.chain.decode(data, None, []), self.filtered_dtype)
        return self.filtering.decode(filtered.reshape(-1), None, [])

    def encode(self, chunk: Array) -> Any:
        return self.chain.encode(
            np.ndarray(self.chain.shape, self.filtered_dtype, self.filtering.encode(chunk))
        )


def stored_entries(table: Array) -> Array:
    """Tells from a shard's decoded index which of its chunks are stored."""
    return (table != ABSENT).any(-1)


class ShardChain:
    """A shard's chunks and index. All boxes are relative to the shard's corner.

    `decode` is for a shard that cannot be read in part, as it lies in another or is compressed as a whole.
    """

    plain = False

    def __init__(
        self,
        shape: Shape,
        chain: Chain,
        index_chain: Chain,
        index_at_end: bool,
        fill: Array,
        codecs: list[Codec],
    ) -> None:
        self.shape, self.nbytes, self.fill = shape, prod(shape) * fill.itemsize, fill
        self.chain, self.index_chain = chain, index_chain
        self.codecs: list[Codec] = chain.codecs + codecs
        if index_chain.pipeline.fixed_size is None:
            raise ValueError("a compressed shard index")
        self.index_bytes: int = index_chain.pipeline.fixed_size
        # A negative start counts from the end.
        self.index_start = -self.index_bytes if index_at_end else 0
        most = prod(index_chain.shape[:-1]) * chain.pipeline.most_bytes + self.index_bytes
        self.pipeline: Pipeline = Pipeline(codecs, most, exact=False)

    def locate(self, table: Array, box: Box) -> Iterator[tuple[Box, int, int]]:
        """Each stored chunk that the box touches, with the offset and the size of its bytes."""
        part, corner = table[index(grid_span(box, self.chain.shape))], first_position(box, self.chain.shape)
        for position in np.argwhere(stored_entries(part)):
            start, size = part[tuple(position)].tolist()
            yield cell_at((position + corner).tolist(), self.chain.shape), start, size

    def pack(self, chunks: Iterable[tuple[Box, Any]]) -> bytearray:
        """Builds a shard of these encoded chunks; any others are absent."""
        table = np.full(self.index_chain.shape, ABSENT, INDEX_DTYPE)
        stored = bytearray(0 if self.index_start else self.index_bytes)
        for cell, chunk in chunks:
            table[tuple(a // (b - a) for a, b in cell)] = len(stored), len(chunk)
            stored += memoryview(chunk)
        start = len(stored) if self.index_start else 0
        stored[start : start + self.index_bytes] = memoryview(self.index_chain.encode(table))
        return stored

    def decode(self, data: Any, out: Array | None, holes: list[Holes]) -> Array:
        """Adds the absent chunks to `holes`."""
        stored = memoryview(self.pipeline.decode(data))
        if len(stored) < self.index_bytes:
            raise ValueError("it is cut short")
        table = self.index_chain.decode(stored[self.index_start :][: self.index_bytes], None, [])
        values = np.empty(self.shape, self.fill.dtype) if out is None else out
        if (absent := ~stored_entries(table)).any():
            holes.append(Holes((0,) * len(self.shape), self.chain.shape, np.asarray(absent)))
            values[...] = self.fill
        for cell, start, size in self.locate(table, whole(self.shape)):
            if start + size > len(stored):
                raise ValueError("it is cut short")
            inner: list[Holes] = []
            values[index(cell)] = self.chain.decode(stored[start : start + size], None, inner)
            holes += [each.moved(corner for corner, _ in cell) for each in inner]
        return values

    def encode(self, chunk: Array) -> Any:
        inner = cells(whole(self.shape), self.chain.shape)
        return self.pipeline.encode(
            self.pack((cell, self.chain.encode(chunk[index(cell)])) for cell in inner)
        )
