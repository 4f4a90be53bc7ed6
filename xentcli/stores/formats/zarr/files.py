"""Finding an array's chunks among its files, and fetching their bytes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any, TypeVar

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError, XentError
from xentcli.stores.boxes import Box, cells, extent, overlap, relative, whole
from xentcli.stores.chunks import Holes, Inventory, cell_at, grid_span, positions_in
from xentcli.stores.formats.table import refuse_pointer
from xentcli.stores.formats.zarr.chains import Chain, ShardChain, stored_entries
from xentcli.stores.formats.zarr.codecs import MissingCodecError
from xentcli.stores.formats.zarr.metadata import ArrayMetadata
from xentcli.stores.formats.zarr.nodes import CHUNK_KEY
from xentcli.stores.io.folders import Folder, Request

# Chunks are looked for this many at a time, since a box of tiny ones may hold millions.
BATCH = 1024
T = TypeVar("T")


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def damaged(name: str, cause: object) -> BadInputError:
    return BadInputError(f"{name} is damaged ({cause}); copy or save it again")


class ChunkFiles:
    def __init__(self, name: str, folder: Folder, metadata: ArrayMetadata) -> None:
        self.name, self.folder, self.metadata = name, folder, metadata
        # Once one file was absent, a listing is quicker than asking for each of many.
        self._met_absent = False
        self._keys_checked = False

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        for data in self.folder.fetch_chunks(requests):
            if data is None:
                self._met_absent = True
                self.check_keys()
            yield data

    def decode(self, chain: Chain, request: Request, data: Any, spare: Array, holes: list[Holes]) -> Array:
        try:
            if request.size is not None and len(data) != request.size:
                raise ValueError("it is cut short")
            return chain.decode(data, spare, holes)
        except MemoryError:
            raise
        except MissingCodecError as error:
            raise error.refusal(self.name) from None
        except Exception as error:  # Each codec has exceptions of its own.
            refuse_pointer(f"{self.name}/{request.key}", bytes(data[:64]))
            raise damaged(f"{self.name}/{request.key}", error) from None

    @cached_property
    def listed(self) -> Inventory | None:
        """The files of chunks, or of shards, that exist; None if the store gives no listing."""
        metadata, complete = self.metadata, False

        def positions() -> Iterator[tuple[int, ...]]:
            nonlocal complete
            for key in self.folder.keys():  # noqa: SIM118
                complete |= key == metadata.marker
                if (position := metadata.position(key)) is not None:
                    yield position

        try:
            rows = (np.array(batch, np.int64) for batch in batches(positions()))
            found = Inventory(metadata.shape, metadata.file_shape, rows)
        except (XentError, OSError):
            return None
        # A listing without the metadata that was just read proves nothing about the chunks.
        return found if complete else None

    def check_keys(self) -> None:
        """Raises if the array has chunks, but all under keys of another form than its metadata gives."""
        if not self._keys_checked and (stray := self._stray_chunk()):
            first = self.metadata.key(((0, 1),) * len(self.metadata.shape))
            raise BadInputError(
                f"{self.name} has chunks such as {stray}, but its metadata calls the first {first}, so none "
                "would be read; correct the separator or the key encoding there"
            )
        self._keys_checked = True

    def _stray_chunk(self) -> str | None:
        stray = None
        # What stands in the way of the chunks themselves is reported when they are read.
        with suppress(XentError, OSError):
            for key in self.folder.keys():  # noqa: SIM118
                if self.metadata.position(key) is not None:
                    return None
                stray = stray or (key if CHUNK_KEY.fullmatch(key) else None)
            return stray
        return None

    def _files(self, box: Box) -> Iterator[Box]:
        """The cells of the grid of files that the box touches, less some that are known to be absent."""
        step = self.metadata.file_shape
        if prod(extent(span := grid_span(box, step))) <= BATCH // 16:
            yield from cells(box, step)
            return
        for positions in positions_in(span, BATCH):
            if self._met_absent and self.listed is not None:
                positions = positions[self.listed.holds(positions)]
            yield from (cell_at(position, step) for position in positions.tolist())

    def _indexes(
        self, sharding: ShardChain, shards: Iterable[Box], known: dict[str, Array | None]
    ) -> Iterator[tuple[Box, str, Array]]:
        """Each shard that exists, with its key and its index. `known` keeps the latest indexes."""
        for batch in batches(shards, 32):
            keys = [self.metadata.key(shard) for shard in batch]
            for key in known.keys() - keys:
                del known[key]
            requests = [
                Request(key, sharding.index_start, sharding.index_bytes) for key in keys if key not in known
            ]
            for request, data in zip(requests, self.fetch(requests), strict=True):
                table = None if data is None else self.decode(sharding.index_chain, request, data, None, [])
                known[request.key] = table
            for shard, key in zip(batch, keys, strict=True):
                if (table := known[key]) is not None:
                    yield shard, key, table

    def locate(self, box: Box, indexes: dict[str, Array | None]) -> Iterator[tuple[Box, Request]]:
        """Each chunk that the box touches and that may be stored, and where its bytes would be."""
        metadata, most = self.metadata, self.metadata.chain.steps.most_bytes
        if (sharding := metadata.sharding) is None:
            yield from ((cell, Request(metadata.key(cell), most=most)) for cell in self._files(box))
            return
        for shard, key, table in self._indexes(sharding, self._files(box), indexes):
            for inner, start, size in sharding.locate(table, relative(overlap(box, shard), shard)):
                cell = [(a + origin, b + origin) for (a, b), (origin, _) in zip(inner, shard, strict=True)]
                yield tuple(cell), Request(key, start, size, most)

    def stored_chunks(self) -> Inventory:
        metadata = self.metadata
        if self.listed is None:
            files = self._files(whole(metadata.shape))
        else:
            listed = (position for some in self.listed.positions() for position in some.tolist())
            files = (cell_at(position, metadata.file_shape) for position in listed)
        if metadata.sharding is None:
            return self.listed or Inventory(metadata.shape, metadata.chunks, self._probed(files))
        positions = (
            np.argwhere(stored_entries(table)) + self._position(shard)
            for shard, _, table in self._indexes(metadata.sharding, files, {})
        )
        return Inventory(metadata.shape, metadata.chunks, positions)

    def _position(self, cell: Box) -> Array:
        return np.array([start for start, _ in grid_span(cell, self.metadata.chunks)], np.int64)

    def _probed(self, chunks: Iterable[Box]) -> Iterator[Array]:
        for batch in batches(chunks):
            replies = self.fetch([Request(self.metadata.key(cell), 0, 1) for cell in batch])
            yield from (
                self._position(c)[None] for c, data in zip(batch, replies, strict=True) if data is not None
            )
