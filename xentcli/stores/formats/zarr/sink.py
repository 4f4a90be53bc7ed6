"""Writing a Zarr array's chunks."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, cells, extent, index, overlap
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr.groups import below
from xentcli.stores.formats.zarr.metadata import INDEX_DTYPE, ArrayMetadata
from xentcli.stores.formats.zarr.source import ABSENT
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import open_folder
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.protocol import Place, Sink


class ZarrSink(Sink):
    chunks: Shape

    def __init__(self, name: str, place: Place, key: str, metadata: ArrayMetadata, remote: bool) -> None:
        self.name, self.place, self.key, self.metadata, self.remote = name, place, key, metadata, remote
        self.shape, self.dtype, self.chunks = (
            metadata.shape,
            metadata.dtype,
            metadata.shards or metadata.chunks,
        )
        self.overhead = (1 if metadata.chain.plain else 2) * metadata.chain.nbytes
        self.overhead += prod(metadata.shards) * self.dtype.itemsize if metadata.shards else 0

    def _chunk(self, cell: Box, box: Box, data: Array, buffers: Buffers) -> Any:
        shared = overlap(cell, box)
        values = data[index(shared, box)]
        if shared != cell or not values.flags.c_contiguous:
            padded = buffers.take("output chunk", extent(cell), self.dtype)
            if shared != cell:
                padded[...] = self.metadata.fill
            padded[index(shared, cell)] = values
            values = padded
        try:
            return self.metadata.chain.encode(values)
        except MemoryError:
            raise
        except Exception as error:  # Settings that an input's decoder ignores may be wrong.
            raise BadInputError(
                f"{self.name} cannot be encoded as its input is ({error}); use -o with --compression"
            ) from None

    def _shard(self, shard: Box, box: Box, data: Array, buffers: Buffers) -> bytearray:
        metadata = self.metadata
        table = np.full(metadata.index_chain.shape, ABSENT, INDEX_DTYPE)
        stored = bytearray(0 if metadata.index_at_end else metadata.index_bytes)
        for cell in cells(overlap(shard, box), metadata.chunks):
            chunk = memoryview(self._chunk(cell, box, data, buffers))
            position = tuple((a - origin) // (b - a) for (a, b), (origin, _) in zip(cell, shard, strict=True))
            table[position] = len(stored), len(chunk)
            stored += chunk
        start = len(stored) if metadata.index_at_end else 0
        stored[start : start + metadata.index_bytes] = memoryview(metadata.index_chain.encode(table))
        return stored

    def _files(self, box: Box, data: Array, buffers: Buffers) -> Iterator[tuple[str, Any]]:
        encode = self._shard if self.metadata.shards else self._chunk
        for cell in cells(box, self.chunks):
            yield below(self.key, self.metadata.key(cell)), encode(cell, box, data, buffers)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        with named_failure(self.name):
            open_folder(self.place.root).put(
                self._files(box, data, buffers), buffers, self.nbytes >= LEAST_DIRECT_TENSOR
            )
