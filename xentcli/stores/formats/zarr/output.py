"""Writing a Zarr array's chunks, and an array or a group as an output."""

import os
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

from xentcli.dtypes import Array, is_number
from xentcli.errors import BadInputError, UsageError
from xentcli.stores.boxes import Box, Shape, cells, extent, index, overlap, relative
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr import ome
from xentcli.stores.formats.zarr.codecs import is_exact
from xentcli.stores.formats.zarr.layout import image_level, new_metadata, retyped
from xentcli.stores.formats.zarr.metadata import ArrayMetadata
from xentcli.stores.formats.zarr.nodes import CHUNK_KEY, Node, below, consolidated, new_group, read_node, walk
from xentcli.stores.formats.zarr.parents import Parents
from xentcli.stores.formats.zarr.tree import ZarrTree
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import Folder, LocalFolder, open_folder
from xentcli.stores.io.permissions import copy_with_mode
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.paths import ZARR_DOCUMENTS, is_url, splits
from xentcli.stores.protocol import Output, OutputSpec, Place, Sink, Wanted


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
        except Exception as error:  # The input may have bad settings that only encoding uses.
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

    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        if self.remote:
            from xentcli.stores.publish.remote import check_claim

            check_claim(self.place)
        files = (
            (below(self.key, self.metadata.key(cell)), self._file(cell, box, data, buffers))
            for cell in self._cells(box, self.chunks)
        )
        with named_failure(self.name):
            open_folder(self.place.root).put(files, buffers, self.nbytes >= LEAST_DIRECT_TENSOR)


class ZarrOutput(Output):
    is_folder = True

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec.name)
        self.path, self.layout, wanted = spec.path, spec.layout, spec.wanted
        self.tree = spec.whole_origin if isinstance(spec.whole_origin, ZarrTree) else None
        self.parents = Parents(self.name, self.path)
        above = [group.format for group in self.parents.groups.values() if group]
        if above and self.layout.zarr_format not in (None, above[0]):
            raise UsageError(f"{self.name} lies in a Zarr v{above[0]} group; drop --zarr-format")
        followed = [tensor.like.zarr.format for tensor in wanted.values() if tensor.like.zarr]
        self.format = self.layout.zarr_format or [*([] if self.layout.in_place else above), *followed, 3][0]
        self.nodes: dict[str, Node] = {}
        # The arrays whose files are copied as they are.
        self.copied: set[str] = set()
        if len(wanted) != 1 or (self.tree and self.tree.groups):
            self.nodes = self._groups(wanted)
            for key, tensor in wanted.items():
                self._add(key, tensor)
        elif spec.layout.ome:
            (tensor,) = wanted.values()
            level, self.parents.is_label = image_level(self.name, tensor), tensor.holds_classes
            title = self.path.rpartition("/")[2].partition(".")[0] or spec.role
            self.nodes[""] = ome.image_group(title, level, self.format, tensor.holds_classes)
            self._add(ome.ONLY_LEVEL, tensor, level)
        else:
            (tensor,) = wanted.values()
            if self.parents.groups and not spec.layout.in_place:
                self.parents.keep_coordinates(tensor, self.format)
            self._add("", tensor)
        self.doubts = tuple(self.parents.doubts())

    def _add(self, key: str, tensor: Wanted, level: ome.Level | None = None) -> None:
        source, like = tensor.like, tensor.like.zarr
        rewritten = like if self.layout.in_place else None
        codecs = rewritten.chain.codecs if rewritten and not source.opaque else []
        lossy = next((codec["id"] for codec in codecs if not is_exact(codec, source.dtype)), None)
        if lossy and not tensor.kept:
            raise BadInputError(
                f"{source.name} is stored through the codec {lossy}, which can change or wrap the new "
                "values; use -o, which writes them exactly"
            )
        # Even the old values might not survive another pass through a lossy codec.
        if lossy or source.opaque or not is_number(tensor.dtype):
            if like is None or like.format != self.format or self.tree is None:
                raise BadInputError(
                    source.refusal
                    or f"{source.name} has dtype {source.opaque or tensor.dtype}, which can be "
                    f"copied only within its own format; write {self.name} in that format"
                )
            self.nodes[key] = like
            self.copied.add(key)
            return
        if rewritten:
            metadata = retyped(source.name, rewritten, tensor.dtype)
        else:
            metadata = new_metadata(self.name, tensor, self.layout, self.format, self.parents.listed, level)
        self.nodes[key] = metadata
        name = self.name if level else below(self.name, key)
        self.sinks[key] = ZarrSink(name, self.place, key, metadata, is_url(self.path), tensor)

    def _groups(self, wanted: dict[str, Wanted]) -> dict[str, Node]:
        known = self.tree.groups if self.tree else {}
        groups = {key: new_group(self.format, group.attributes) for key, group in known.items()}
        for key in wanted:
            parts = key.split("/") if key else []
            if any(part in ("", ".", "..", *ZARR_DOCUMENTS) or "\0" in part for part in parts):
                raise BadInputError(f"{key} cannot be the name of a Zarr array; write safetensors")
            for parent, _ in splits(key):
                if parent in wanted:
                    raise BadInputError(
                        f"{parent} would be both an array and a group in Zarr; write safetensors"
                    )
                groups.setdefault(parent, new_group(self.format, {}))
        return groups

    def _is_ours(self, key: str) -> bool:
        """True for a file that the sinks or `seal` write."""
        for node, rest in splits(key):
            if node in self.nodes and rest in ZARR_DOCUMENTS:
                return True
            if node in self.sinks:
                return bool(CHUNK_KEY.fullmatch(rest))
        return False

    def _carries(self, key: str) -> bool:
        """Whether to copy this file of the input. A copied array's files count even if they look hidden."""
        return self.layout.carries(key) or any(key.startswith(f"{array}/") for array in self.copied)

    def create(self) -> None:
        folder = open_folder(self.place.root)
        if isinstance(folder, LocalFolder):
            os.mkdir(folder.root)
        if self.tree is None or not (self.layout.in_place or self.tree.groups or self.copied):
            return
        # Copy the arrays that xent cannot read, and any other files among the members.
        for key in self.tree.folder.file_keys():
            if self._is_ours(key) or not self._carries(key):
                continue
            if isinstance(folder, LocalFolder) and isinstance(self.tree.folder, LocalFolder):
                folder.make_folder(os.path.dirname(key), set())
                copy_with_mode(self.tree.folder.path(key), folder.path(key))
            else:
                folder.put([(key, self.tree.folder.get(key))], Buffers())

    def seal(self) -> None:
        folder = open_folder(self.place.root)
        # The root comes last: on an object store that is the moment of publication.
        for key, node in sorted(self.nodes.items(), reverse=True):
            files = node.files()
            if self.tree and self.tree.is_consolidated(key):
                prefix = f"{key}/" if key else ""
                inside = {k.removeprefix(prefix): n for k, n in self.nodes.items() if k.startswith(prefix)}
                files.update([consolidated(node, inside | {"": node})])
            for file, text in sorted(files.items(), key=lambda item: item[0] == node.marker):
                folder.put([(below(key, file), text)], Buffers())

    def obstacle(self, path: str) -> str | None:
        folder = open_folder(path)
        try:
            root = read_node(self.name, folder)
            nodes = {} if root is None else dict(walk(self.name, folder, root))
        except BadInputError:
            # A damaged array may be replaced, so its files are judged by their names.
            nodes = {"": self.nodes[""]}
        if nodes and not nodes[""].is_array and self.nodes[""].is_array:
            return "it is a Zarr group, not an array"
        if nodes and self.layout.ome and (other := ome.beside_levels(nodes)):
            return f"it holds an array that is no level of an image, {other}"
        carried = set(
            filter(self._carries, self.tree.folder.file_keys() if self.tree and self.tree.groups else ())
        )
        stray = next((key for key in _strays(folder, nodes) if key not in carried), None)
        return stray and f"it holds other files, such as {stray}"

    def update_parents(self, present: bool = True) -> None:
        self.parents.update(self.format, present)


def _strays(folder: Folder, nodes: dict[str, Node]) -> Iterator[str]:
    """Files that are neither metadata nor chunks."""
    # On an object store, chunks without metadata are what a killed job leaves.
    arrays = {key for key, node in nodes.items() if node.is_array}
    if not nodes and is_url(folder.root):
        arrays = {""}
    known = {*nodes, ""}
    for key in folder.file_keys():
        parent, _, name = key.rpartition("/")
        is_chunk = any(node in arrays and CHUNK_KEY.fullmatch(rest) for node, rest in splits(key))
        is_metadata = name in ZARR_DOCUMENTS and parent in known
        if not (is_chunk or is_metadata or name == ".DS_Store"):
            yield key
