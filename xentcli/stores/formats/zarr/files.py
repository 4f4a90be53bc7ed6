"""Finding an array's chunks among its files, and fetching their bytes."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Any, TypeVar

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError, XentError
from xentcli.stores.boxes import Box, cells, extent, overlap, relative, whole
from xentcli.stores.chunks import Holes, Inventory, cell_at, first_position, grid_span, positions_in
from xentcli.stores.formats.table import refuse_pointer
from xentcli.stores.formats.zarr.chains import Chain, ShardChain, stored_entries
from xentcli.stores.formats.zarr.codecs import MissingCodecError
from xentcli.stores.formats.zarr.metadata import ArrayMetadata
from xentcli.stores.formats.zarr.nodes import CHUNK_KEY
from xentcli.stores.io.folders import Folder, NoListingError, Request

# Chunks are looked for this many at a time, since a box of tiny ones may hold millions.
BATCH = 1024
T = TypeVar("T")
_listing_lock = threading.Lock()


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def damaged(name: str, cause: object) -> BadInputError:
    return BadInputError(f"{name} is damaged ({cause}); copy or save it again")


class ChunkFiles:
    def __init__(self, name: str, folder: Folder, metadata: ArrayMetadata) -> None:
        self.name, self.folder, self.metadata = name, folder, metadata
        self._listed: Inventory | None = None
        self._has_listed = False

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        """Yields a buffer for each request, or None for an absent file."""
        for request, data in zip(requests, self.folder.fetch_chunks(requests), strict=True):
            if data is None:
                self.confirm_absent(request.key)
            yield data

    def confirm_absent(self, key: str) -> None:
        """Raises if a file that was not found is in the listing, rather than read it as the fill value."""
        if (listed := self._listing()) and listed.holds(np.array(self.metadata.position(key), np.int64)):
            raise XentError(f"{self.folder.path(key)} is listed but cannot be found; check its storage")

    def decode(self, chain: Chain, request: Request, data: Any, out: Array, holes: list[Holes]) -> Array:
        try:
            if request.size is not None and len(data) != request.size:
                raise ValueError("it is cut short")
            return chain.decode(data, out, holes)
        except MemoryError:
            raise
        except MissingCodecError as error:
            raise error.refusal(self.name) from None
        except Exception as error:  # Each codec has exceptions of its own.
            refuse_pointer(f"{self.name}/{request.key}", bytes(data[:64]))
            raise damaged(f"{self.name}/{request.key}", error) from None

    def _listing(self) -> Inventory | None:
        """The files of chunks, or of shards, that exist; None if the store gives no listing."""
        with _listing_lock:
            if not self._has_listed:
                with suppress(NoListingError):
                    self._listed = Inventory(self.metadata.shape, self.metadata.file_shape, self._list())
                self._has_listed = True
        return self._listed

    def _list(self) -> Iterator[Array]:
        metadata, has_chunks = self.metadata, False
        stray, has_marker, is_empty = None, False, True
        for keys in batches(self.folder.file_keys()):
            has_marker, is_empty = has_marker or metadata.marker in keys, False
            if positions := [each for each in map(metadata.position, keys) if each is not None]:
                has_chunks = True
                yield np.array(positions, np.int64)
            elif not stray:
                stray = next(filter(CHUNK_KEY.fullmatch, keys), None)
        if is_empty:
            raise XentError(f"{self.folder.root} can no longer be found; check its storage")
        if stray and not has_chunks:
            first = metadata.key(((0, 1),) * len(metadata.shape))
            raise BadInputError(
                f"{self.name} has chunks such as {stray}, but its metadata calls the first {first}, so none "
                "would be read; correct the separator or the key encoding there"
            )
        # A listing without the metadata that was just read proves nothing about the chunks.
        if not has_marker:
            raise NoListingError.of(self.folder.root)

    def _files(self, box: Box) -> Iterator[Box]:
        """The cells of the grid of files that the box touches, less some that are known to be absent."""
        step = self.metadata.file_shape
        if prod(extent(span := grid_span(box, step))) <= BATCH // 16:
            yield from cells(box, step)
            return
        for positions in positions_in(span, BATCH):
            # The first absent file triggers a listing, which is quicker than asking for each of many files.
            if self._listed:
                positions = positions[self._listed.holds(positions)]
            yield from (cell_at(position, step) for position in positions.tolist())

    def _indexes(
        self, sharding: ShardChain, shards: Iterable[Box], known: dict[str, Array | None]
    ) -> Iterator[tuple[Box, str, Array]]:
        """Yields each existing shard with its key and index. `known` caches the latest indexes."""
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
        metadata, most = self.metadata, self.metadata.chain.pipeline.most_bytes
        if (sharding := metadata.sharding) is None:
            yield from ((cell, Request(metadata.key(cell), most=most)) for cell in self._files(box))
            return
        for shard, key, table in self._indexes(sharding, self._files(box), indexes):
            for inner, start, size in sharding.locate(table, relative(overlap(box, shard), shard)):
                cell = [(a + origin, b + origin) for (a, b), (origin, _) in zip(inner, shard, strict=True)]
                yield tuple(cell), Request(key, start, size, most)

    def stored_chunks(self) -> Inventory:
        metadata, listed = self.metadata, self._listing()
        files = listed.cells() if listed else cells(whole(metadata.shape), metadata.file_shape)
        if metadata.sharding is None:
            return listed or Inventory(metadata.shape, metadata.chunks, self._probed(files))
        positions = (
            np.argwhere(stored_entries(table)) + first_position(shard, metadata.chunks)
            for shard, _, table in self._indexes(metadata.sharding, files, {})
        )
        return Inventory(metadata.shape, metadata.chunks, positions)

    def _probed(self, chunks: Iterable[Box]) -> Iterator[Array]:
        """Finds the positions of the chunks that exist by requesting each one."""
        for batch in batches(chunks):
            replies = self.fetch([Request(self.metadata.key(cell), 0, 1) for cell in batch])
            for cell, data in zip(batch, replies, strict=True):
                if data is not None:
                    yield first_position(cell, self.metadata.chunks)[None]
