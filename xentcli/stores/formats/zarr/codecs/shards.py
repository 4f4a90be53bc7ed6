"""Shards: many chunks in one run of bytes, with an index of where each lies."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import Array, DType
from xentcli.stores.boxes import Box, Shape, cells, index, whole
from xentcli.stores.chunks import Holes, cell_at, grid_span
from xentcli.stores.formats.zarr.codecs.chain import Chain
from xentcli.stores.formats.zarr.codecs.names import Codec
from xentcli.stores.formats.zarr.codecs.steps import Steps

INDEX_DTYPE: DType = np.dtype("uint64")
# As both the offset and the size of a chunk.
ABSENT = 2**64 - 1


def stored_entries(table: Array) -> Array:
    """A bool for each chunk of a decoded index."""
    return (table != ABSENT).any(-1)


class Sharding:
    """The boxes that its methods take and give are relative to the shard's corner."""

    def __init__(self, shape: Shape, chain: Chain, index_chain: Chain, index_at_end: bool) -> None:
        self.shape, self.chain, self.index_chain, self.index_at_end = shape, chain, index_chain, index_at_end
        if index_chain.steps.fixed_size is None:
            raise ValueError("a compressed shard index")
        self.index_bytes: int = index_chain.steps.fixed_size
        # Negative counts from the end.
        self.index_start = -self.index_bytes if index_at_end else 0

    def locate(self, table: Array, box: Box) -> Iterator[tuple[Box, int, int]]:
        """Each stored chunk that the box touches, with the offset and the size of its bytes."""
        span = grid_span(box, self.chain.shape)
        part, corner = table[index(span)], np.array([start for start, _ in span], np.int64)
        for position in np.argwhere(stored_entries(part)):
            start, size = part[tuple(position)].tolist()
            yield cell_at((position + corner).tolist(), self.chain.shape), start, size

    def pack(self, chunks: Iterable[tuple[Box, Any]]) -> bytearray:
        """A shard of these encoded chunks; any others are absent."""
        table = np.full(self.index_chain.shape, ABSENT, INDEX_DTYPE)
        stored = bytearray(0 if self.index_at_end else self.index_bytes)
        for cell, chunk in chunks:
            table[tuple(a // (b - a) for a, b in cell)] = len(stored), len(chunk)
            stored += memoryview(chunk)
        start = len(stored) if self.index_at_end else 0
        stored[start : start + self.index_bytes] = memoryview(self.index_chain.encode(table))
        return stored


class ShardChain(Chain):
    """A shard that cannot be read in part, because it lies in another or is compressed as a whole."""

    def __init__(self, sharding: Sharding, fill: Array, steps: list[Codec]) -> None:
        super().__init__(sharding.shape, fill.dtype)
        self.sharding, self.fill = sharding, fill
        chunks = prod(sharding.index_chain.shape[:-1])
        self.steps = Steps(
            steps, chunks * sharding.chain.steps.most_bytes + sharding.index_bytes, exact=False
        )

    def decode(self, data: Any, spare: Array | None, holes: list[Holes]) -> Array:
        sharding, stored = self.sharding, memoryview(self.steps.decode(data))
        if len(stored) < sharding.index_bytes:
            raise ValueError("it is cut short")
        table = sharding.index_chain.decode(stored[sharding.index_start :][: sharding.index_bytes], None, [])
        values = np.empty(self.shape, self.dtype) if spare is None else spare
        if (absent := ~stored_entries(table)).any():
            holes.append(Holes((0,) * len(self.shape), sharding.chain.shape, np.asarray(absent)))
            values[...] = self.fill
        for cell, start, size in sharding.locate(table, whole(self.shape)):
            if start + size > len(stored):
                raise ValueError("it is cut short")
            inner: list[Holes] = []
            values[index(cell)] = sharding.chain.decode(stored[start : start + size], None, inner)
            holes += [each.moved(corner for corner, _ in cell) for each in inner]
        return values

    def encode(self, chunk: Array) -> Any:
        chain = self.sharding.chain
        encoded = ((cell, chain.encode(chunk[index(cell)])) for cell in cells(whole(self.shape), chain.shape))
        return self.steps.encode(self.sharding.pack(encoded))
