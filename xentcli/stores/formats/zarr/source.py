"""Reading Zarr arrays and groups."""

import os
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, cells, extent, index, overlap, relative
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.attributes import packing_cautions
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.formats.zarr.codecs import Chain
from xentcli.stores.formats.zarr.groups import below, is_consolidated, walk
from xentcli.stores.formats.zarr.metadata import INDEX_DTYPE, ArrayMetadata, Node, parse_array, read_node
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import Folder, Request, open_folder
from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Container, Source

ABSENT = 2**64 - 1
LARGE_CHUNK_BYTES = 8 << 20


def _damaged(name: str, cause: object) -> BadInputError:
    return BadInputError(f"{name} is damaged ({cause}); copy or save it again")


class ZarrSource(Source):
    zarr: ArrayMetadata

    def __init__(self, name: str, folder: Folder, metadata: ArrayMetadata) -> None:
        self.name, self.folder, self.zarr, self.paths = name, folder, metadata, (folder.root,)
        self.shape, self.dtype, self.chunks = metadata.shape, metadata.dtype, metadata.chunks
        self.opaque, self.remote = metadata.opaque, is_url(folder.root)
        self.dimension_names = metadata.dimension_names
        # The stored bytes and the decoded ones.
        copies = 0 if self.opaque else 1 if metadata.chain.plain else 2
        self.overhead = copies * prod(metadata.chunks) * self.dtype.itemsize
        self.overhead += 2 * metadata.index_bytes if metadata.shards else 0
        if copies == 1 and not (self.remote or metadata.shards) and self.overhead > LARGE_CHUNK_BYTES:
            # Such a chunk can be read in part, like a .npy file.
            self.chunks, self.overhead, self.flat = None, FlatSource.overhead, True

    @property
    def cautions(self) -> tuple[str, ...]:
        return packing_cautions(self.name, self.zarr.attributes)

    def _large_chunk(self, cell: Box) -> FlatSource | None:
        key = self.zarr.key(cell)
        chunk = FlatSource(f"{self.name}/{key}", self.folder.path(key), 0, extent(cell), self.dtype)
        if not os.path.exists(chunk.paths[0]):
            self.folder.confirm_absent(key)
            return None
        if (found := os.path.getsize(chunk.paths[0])) != chunk.nbytes:
            raise _damaged(chunk.name, f"{chunk.nbytes} bytes expected, {found} found")
        return chunk

    def _read_large(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Box]:
        absent = []
        for cell in cells(box, self.zarr.chunks):
            shared = overlap(cell, box)
            part = out[index(shared, box)]
            if (chunk := self._large_chunk(cell)) is None:
                part[...] = self.zarr.fill
                absent.append(cell)
                continue
            values = part if part.flags.c_contiguous else np.empty(part.shape, part.dtype)
            chunk.read(relative(shared, cell), values, buffers, slot)
            part[...] = values
        return absent

    def _decode(self, chain: Chain, request: Request, data: Any, spare: Array) -> Array:
        try:
            if request.size is not None and len(data) != request.size:
                raise ValueError("it is cut short")
            return chain.decode(data, spare)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            raise _damaged(f"{self.name}/{request.key}", error) from None

    def _shard_indexes(self, shards: list[Box], memo: dict[str, Any]) -> dict[str, Array | None]:
        metadata, chain = self.zarr, self.zarr.index_chain
        keys = [metadata.key(shard) for shard in shards]
        indexes = {key: memo["indexes"][key] for key in keys if key in memo["indexes"]}
        start = -metadata.index_bytes if metadata.index_at_end else 0
        requests = [Request(key, start, metadata.index_bytes) for key in keys if key not in indexes]
        for request, data in zip(requests, self.folder.fetch_chunks(requests), strict=True):
            spare = np.empty(chain.shape, INDEX_DTYPE)
            indexes[request.key] = None if data is None else self._decode(chain, request, data, spare)
        memo["indexes"] = indexes
        return indexes

    def _locate(self, box: Box, memo: dict[str, Any]) -> Iterator[tuple[Box, Request | None]]:
        """Each chunk that the box touches, and where its bytes are."""
        metadata = self.zarr
        if metadata.shards is None:
            yield from ((cell, Request(metadata.key(cell))) for cell in cells(box, metadata.chunks))
            return
        shards = list(cells(box, metadata.shards))
        indexes = self._shard_indexes(shards, memo)
        for shard in shards:
            key = metadata.key(shard)
            for cell in cells(overlap(box, shard), metadata.chunks):
                position = tuple(
                    (a - origin) // (b - a) for (a, b), (origin, _) in zip(cell, shard, strict=True)
                )
                start, size = (
                    (ABSENT, ABSENT) if (table := indexes[key]) is None else table[position].tolist()
                )
                yield cell, None if start == size == ABSENT else Request(key, start, size)

    def view(self, box: Box) -> Array | None:
        metadata = self.zarr
        if self.remote or metadata.shards or not metadata.chain.plain:
            return None
        cell = next(cells(box, metadata.chunks))
        if self.flat:
            chunk = self._large_chunk(cell) if overlap(cell, box) == box else None
            return chunk and chunk.view(relative(box, cell))
        if overlap(cell, box) != box or cell[1:] != box[1:]:
            return None
        with named_failure(self.name):
            (data,) = self.folder.fetch_chunks([request := Request(metadata.key(cell))])
        return None if data is None else self._decode(metadata.chain, request, data, None)[index(box, cell)]

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Box]:
        if self.flat:
            return self._read_large(box, out, buffers, slot)
        memo = buffers.memo.get(slot)
        if not isinstance(memo, dict) or memo["root"] != self.folder.root:
            memo = buffers.memo[slot] = {"root": self.folder.root, "indexes": {}, "cell": None}
        absent, stored = [], []
        with named_failure(self.name):
            for cell, request in self._locate(box, memo):
                if cell == memo["cell"]:
                    _copy_overlap(memo["values"], cell, out, box)
                elif request is None:
                    absent.append(cell)
                else:
                    stored.append((cell, request))
            replies = self.folder.fetch_chunks([request for _, request in stored])
            if self.remote:
                with buffers.waiting():
                    replies = iter(list(replies))
            for (cell, request), data in zip(stored, replies, strict=True):
                if data is None:
                    absent.append(cell)
                    continue
                part = out[index(overlap(cell, box), box)]
                if part.shape == extent(cell) and part.flags.c_contiguous:
                    values = self._decode(self.zarr.chain, request, data, part)
                    # Most often it was decoded right where it is wanted.
                    if values.__array_interface__ != part.__array_interface__:
                        part[...] = values
                else:
                    # The next box often needs the rest of this chunk.
                    spare = buffers.take(f"{slot} chunk", extent(cell), self.dtype)
                    memo.update(cell=None, values=None)
                    memo.update(values=self._decode(self.zarr.chain, request, data, spare), cell=cell)
                    _copy_overlap(memo["values"], cell, out, box)
        for cell in absent:
            out[index(overlap(cell, box), box)] = self.zarr.fill
        return absent


def _copy_overlap(chunk: Array, cell: Box, out: Array, box: Box) -> None:
    shared = overlap(cell, box)
    out[index(shared, box)] = chunk[index(shared, cell)]


class ZarrTree(Container):
    """An array, or a group with all the arrays below it."""

    def __init__(self, name: str, folder: Folder, root: Node) -> None:
        super().__init__(name, {}, folder.root)
        self.folder = folder
        self.groups: dict[str, Node] = {}
        for key, node in walk(name, folder, root):
            if node.is_array:
                label = below(name, key)
                self.members[key] = ZarrSource(label, open_folder(folder.path(key)), parse_array(label, node))
            else:
                self.groups[key] = node

    def is_consolidated(self, key: str) -> bool:
        return is_consolidated(open_folder(self.folder.path(key)), self.groups[key])


def open_zarr(name: str, path: str) -> Container:
    folder = open_folder(path)
    if (root := read_node(name, folder)) is None:
        raise BadInputError(f"{name} holds no Zarr array or group; check the bucket and the path")
    return ZarrTree(name, folder, root)
