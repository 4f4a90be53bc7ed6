"""Reading the values of a Zarr array."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod

import numpy as np

from xentcli.dtypes import Array, DType
from xentcli.errors import XentError
from xentcli.stores.boxes import Box, Shape, cells, extent, index, overlap, relative, whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes, Inventory, first_position, grid_span
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.formats.attributes import epoch, read_packing, unpacked
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.formats.zarr.codecs import MissingCodecError, Pipeline, from_v3, name_and_settings
from xentcli.stores.formats.zarr.files import BATCH, ChunkFiles, batches, damaged
from xentcli.stores.formats.zarr.metadata import V2_DIMENSIONS, ArrayMetadata, parse_array
from xentcli.stores.formats.zarr.nodes import Node, read_node
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import Folder, LocalFolder, Request
from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Source

LARGE_CHUNK_BYTES = 8 << 20
# A larger coordinate of strings or dates is not compared.
MOST_TEXTS, MOST_TEXT_CHUNK_BYTES = 1 << 18, 32 << 20


@dataclass
class _Memo:
    """What one read leaves for the next, which often needs the same shards and the rest of a chunk."""

    root: str
    indexes: dict[str, Array | None] = field(default_factory=dict)
    cell: Box | None = None
    values: Array = None
    holes: list[Holes] = field(default_factory=list)


class ZarrSource(Source):
    zarr: ArrayMetadata

    def __init__(self, name: str, folder: Folder, metadata: ArrayMetadata, parent: Folder | None) -> None:
        """`parent` is the folder above, if that may be a group."""
        self.name, self.folder, self.zarr, self.parent = name, folder, metadata, parent
        self.files = ChunkFiles(name, folder, metadata)
        self.paths, self.remote = (folder.holder,), is_url(folder.root)
        self.shape, self.dtype, self.chunks = metadata.shape, metadata.dtype, metadata.chunks
        self.opaque, self.refusal = metadata.opaque, metadata.refusal
        self.dimension_names = metadata.dimension_names or (metadata.level and metadata.level.names)
        self.epoch = epoch(metadata.attributes)
        if not self.opaque:
            # xarray marks its v2 arrays with this attribute, and stores _FillValue as their fill value.
            is_xarrays = metadata.format == 2 and V2_DIMENSIONS in metadata.attributes
            fill = metadata.fill if is_xarrays and metadata.document.get("fill_value") is not None else None
            self.packing = read_packing(metadata.attributes, self.dtype, fill)
        self.compressed = not (self.opaque or metadata.chain.plain)
        # A read holds a chunk's stored bytes and its decoded ones.
        copies = 0 if self.opaque else 1 + self.compressed
        self.overhead = copies * prod(metadata.chunks) * self.dtype.itemsize
        self.overhead += 2 * metadata.sharding.index_bytes if metadata.sharding else 0

    def coordinate(self, axis: int) -> Source | None:
        name = self.dimension_names and self.dimension_names[axis]
        array = open_in_group(self.parent, name) if self.parent and name else None
        if array is None or (array.dimension_names, array.shape) != ((name,), (self.shape[axis],)):
            return None
        return array.comparable()

    def comparable(self) -> Source | None:
        """Returns its values for comparing coordinates, even if they are strings or dates."""
        if not self.opaque:
            return unpacked(self)
        try:
            texts = _read_texts(self.folder, self.zarr)
        except (ValueError, TypeError, LookupError, RuntimeError, MissingCodecError):
            return None
        return None if texts is None else ArraySource(self.name, texts)

    def stored_chunks(self) -> Inventory:
        with named_failure(self.name):
            stored, step = self.files.stored_chunks(), self.zarr.chains[-1].shape
        if len(self.zarr.chains) == 1:
            return stored
        return Inventory(self.shape, step, (self._stored_within(shard, step) for shard in stored.cells()))

    def _stored_within(self, shard: Box, step: Shape) -> Array:
        """Decodes a nested shard whole, to find the positions of its stored chunks."""
        box = overlap(shard, whole(self.shape))
        stored = np.ones(extent(span := grid_span(shard, step)), bool)
        for holes in self.read(box, np.empty(extent(box), self.dtype), Buffers(), ""):
            for cell in holes.cells():
                stored[index(grid_span(cell, step), span)] = False
        return np.argwhere(stored) + first_position(shard, step)

    def view(self, box: Box) -> Array | None:
        metadata = self.zarr
        if self.remote or metadata.sharding or not metadata.chain.plain:
            return None
        cell = tuple([(a - a % n, a - a % n + n) for (a, _), n in zip(box, metadata.chunks, strict=True)])
        if overlap(cell, box) != box or cell[1:] != box[1:]:
            return None
        request = Request(metadata.key(cell), most=metadata.chain.pipeline.most_bytes)
        with named_failure(self.name):
            (data,) = self.files.fetch([request])
        if data is None:
            return None
        return self.files.decode(metadata.chain, request, data, None, [])[index(box, cell)]

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        memo = buffers.memo.get(slot)
        if not isinstance(memo, _Memo) or memo.root != self.folder.root:
            memo = buffers.memo[slot] = _Memo(self.folder.root)
        unread, nested = Holes.all_over(box, self.zarr.chunks), list[Holes]()
        if filled_first := unread.absent.size > BATCH:
            out[...] = self.zarr.fill
        if (remembered := memo.cell) and all(a < b for a, b in overlap(remembered, box)):
            _copy_overlap(memo.values, remembered, out, box)
            unread.mark_stored(remembered)
            nested += memo.holes
        with named_failure(self.name):
            wanted = (each for each in self.files.locate(box, memo.indexes) if each[0] != remembered)
            for batch in batches(wanted):
                replies = self.files.fetch([request for _, request in batch])
                if self.remote:
                    with buffers.waiting():
                        replies = iter(list(replies))
                for (cell, request), data in zip(batch, replies, strict=True):
                    if data is not None:
                        nested += self._place(cell, request, data, box, out, buffers, slot)
                        unread.mark_stored(cell)
        if not unread.absent.any():
            return nested
        for cell in () if filled_first else unread.cells():
            out[index(overlap(cell, box), box)] = self.zarr.fill
        return [unread, *nested]

    def _place(
        self, cell: Box, request: Request, data: Array, box: Box, out: Array, buffers: Buffers, slot: str
    ) -> list[Holes]:
        """Decode one chunk into its part of `out`. Returns the holes inside the chunk."""
        part, holes = out[index(overlap(cell, box), box)], list[Holes]()
        direct = part.shape == extent(cell) and part.flags.c_contiguous
        memo: _Memo = buffers.memo[slot]
        if not direct:
            memo.cell = memo.values = None
        target = part if direct else buffers.take(f"{slot} chunk", extent(cell), self.dtype)
        values = self.files.decode(self.zarr.chain, request, data, target, holes)
        holes = [each.moved(start for start, _ in cell) for each in holes]
        if not direct:
            memo.cell, memo.values, memo.holes = cell, values, holes
            _copy_overlap(values, cell, out, box)
        # Most often it was decoded right where it is wanted.
        elif values.__array_interface__ != part.__array_interface__:
            part[...] = values
        return holes


def _copy_overlap(chunk: Array, cell: Box, out: Array, box: Box) -> None:
    shared = overlap(cell, box)
    out[index(shared, box)] = chunk[index(shared, cell)]


class LargeChunkSource(ZarrSource):
    """Uncompressed local chunks, each of which is read in part like a .npy file."""

    flat = True

    def __init__(self, name: str, folder: Folder, metadata: ArrayMetadata, parent: Folder | None) -> None:
        super().__init__(name, folder, metadata, parent)
        self.chunks, self.overhead = None, FlatSource.overhead

    def _chunk(self, cell: Box) -> FlatSource | None:
        key = self.zarr.key(cell)
        chunk = FlatSource(f"{self.name}/{key}", self.folder.path(key), 0, extent(cell), self.dtype)
        with named_failure(chunk.name):
            try:
                found = os.path.getsize(chunk.paths[0])
            except (FileNotFoundError, NotADirectoryError):
                self.files.confirm_absent(key)
                return None
        if found != chunk.nbytes:
            raise damaged(chunk.name, f"{chunk.nbytes} bytes expected, {found} found")
        return chunk

    def view(self, box: Box) -> Array | None:
        cell = next(cells(box, self.zarr.chunks))
        chunk = self._chunk(cell) if overlap(cell, box) == box else None
        return chunk and chunk.view(relative(box, cell))

    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        unread = Holes.all_over(box, self.zarr.chunks)
        for cell in cells(box, self.zarr.chunks):
            shared = overlap(cell, box)
            part = out[index(shared, box)]
            if (chunk := self._chunk(cell)) is None:
                part[...] = self.zarr.fill
                continue
            values = part if part.flags.c_contiguous else np.empty(part.shape, part.dtype)
            chunk.read(relative(shared, cell), values, buffers, slot)
            part[...] = values
            unread.mark_stored(cell)
        return [unread] if unread.absent.any() else []


def open_array(name: str, folder: Folder, metadata: ArrayMetadata, parent: Folder | None) -> ZarrSource:
    raw = not (metadata.opaque or metadata.sharding) and metadata.chain.plain
    large = raw and isinstance(folder, LocalFolder) and metadata.chain.nbytes > LARGE_CHUNK_BYTES
    return (LargeChunkSource if large else ZarrSource)(name, folder, metadata, parent)


def open_in_group(group: Folder, key: str) -> ZarrSource | None:
    """Opens a sibling that an array's metadata names. Returns None if there is no valid such array."""
    if key.strip(".") and not {"/", "\0"} & set(key):
        with suppress(XentError, OSError):
            folder = group.below(key)
            if (node := read_node(folder.root, folder)) and node.is_array:
                return open_array(folder.root, folder, parse_array(folder.root, node), group)
    return None


def _read_texts(folder: Folder, node: Node) -> Array | None:
    """Reads a vector of strings or dates. If it is too long or stored oddly, returns None or raises."""
    from numcodecs import VLenUTF8

    document = node.document
    (length,) = document["shape"]
    dtype: DType
    if node.format == 2:
        (step,), dtype, prefix = document["chunks"], np.dtype(document["dtype"]), ""
        codecs = [document.get("compressor")]
    else:
        (step,) = document["chunk_grid"]["configuration"]["chunk_shape"]
        kind, settings = name_and_settings(document["data_type"])
        dtype = np.dtype(object if kind == "string" else f"<U{settings['length_bytes'] // 4}")
        prefix = "c" + name_and_settings(document["chunk_key_encoding"])[1].get("separator", "/")
        codecs = [from_v3(*name_and_settings(codec)) for codec in document["codecs"][1:]]
    if max(length, step) > MOST_TEXTS:
        return None
    pipeline, values = Pipeline(list(filter(None, codecs)), MOST_TEXT_CHUNK_BYTES, exact=False), []
    for number in range(-(-length // step)):
        if (stored := folder.get(f"{prefix}{number}")) is None:
            return None
        data = bytes(pipeline.decode(stored))
        if dtype.hasobject and int.from_bytes(data[:4], "little") != step:
            return None
        chunk = VLenUTF8().decode(data) if dtype.hasobject else np.frombuffer(data, dtype)
        values += chunk.astype(str).tolist() if dtype.kind in "SM" else chunk.tolist()
    return np.array(values[:length], object)
