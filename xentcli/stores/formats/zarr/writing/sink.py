"""Writing a Zarr array's chunks."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, cells, extent, index, overlap, relative
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr.metadata import ArrayMetadata
from xentcli.stores.formats.zarr.nodes import below
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import open_folder
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.protocol import Place, Sink, Wanted


class ZarrSink(Sink):
    chunks: Shape

    def __init__(
        self, name: str, place: Place, key: str, metadata: ArrayMetadata, remote: bool, wanted: Wanted
    ) -> None:
        self.name, self.place, self.key, self.metadata, self.remote = name, place, key, metadata, remote
        self.shape, self.dtype, self.chunks = metadata.shape, metadata.dtype, metadata.file_shape
        self.blank = wanted.blank if metadata.format == 3 else 0.0
        self.occupied = wanted.occupied if self.blank == wanted.blank else None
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

    def _cells(self, box: Box, step: Shape) -> Iterable[Box]:
        return cells(box, step) if self.occupied is None else filter(self.occupied, cells(box, step))

    def _file(self, cell: Box, box: Box, data: Array, buffers: Buffers) -> Any:
        if (sharding := self.metadata.sharding) is None:
            return self._chunk(cell, box, data, buffers)
        chunks = self._cells(overlap(cell, box), self.metadata.chunks)
        return sharding.pack((relative(each, cell), self._chunk(each, box, data, buffers)) for each in chunks)

    def _files(self, box: Box, data: Array, buffers: Buffers) -> Iterator[tuple[str, Any]]:
        for cell in self._cells(box, self.chunks):
            yield below(self.key, self.metadata.key(cell)), self._file(cell, box, data, buffers)

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if self.remote:
            from xentcli.stores.publish.remote import check_claim

            check_claim(self.place)
        with named_failure(self.name):
            open_folder(self.place.root).put(
                self._files(box, data, buffers), buffers, self.nbytes >= LEAST_DIRECT_TENSOR
            )
