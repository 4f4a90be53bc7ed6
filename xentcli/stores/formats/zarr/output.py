"""A Zarr array or group as an output, with the groups above it."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xentcli.dtypes import is_number
from xentcli.errors import BadInputError, UsageError, XentError
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr.groups import below, consolidated, is_consolidated, walk
from xentcli.stores.formats.zarr.layout import new_metadata, retyped
from xentcli.stores.formats.zarr.lossy import lossy_codec
from xentcli.stores.formats.zarr.metadata import (
    CHUNK_KEY,
    METADATA_KEYS,
    Node,
    encode_json,
    new_group,
    read_node,
)
from xentcli.stores.formats.zarr.sink import ZarrSink
from xentcli.stores.formats.zarr.source import ZarrTree
from xentcli.stores.io.durable import opened
from xentcli.stores.io.folders import Folder, LocalFolder, open_folder
from xentcli.stores.paths import ancestors, is_url, suffix
from xentcli.stores.protocol import Layout, Output, OutputSpec, Wanted


def _groups_above(name: str, path: str) -> dict[str, Node | None]:
    """From the parent up to the hierarchy's root; None for those that are yet to be made."""
    chain: dict[str, Node | None] = {}
    for folder in ancestors(path):
        try:
            chain[folder] = read_node(folder, open_folder(folder))
        except XentError:
            # Credentials are often good for one prefix of a bucket alone.
            if not is_url(path) or suffix(folder) == ".zarr":
                raise
            break
        if (node := chain[folder]) and node.is_array:
            raise XentError(f"{name} would lie inside the Zarr array {folder}; write it somewhere else")
    while chain and chain[top := next(reversed(chain))] is None and not _named_as_group(top):
        del chain[top]
    return chain


def _named_as_group(folder: str) -> bool:
    return suffix(folder) == ".zarr" and not (is_url(folder) and folder.count("/") == 2)


@contextmanager
def _exclusive(folder: str) -> Iterator[None]:
    """Jobs that write different arrays of one group take turns at its metadata."""
    if is_url(folder):
        yield
        return
    with opened(folder) as descriptor:
        # NFS locks no folders.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


class ZarrOutput(Output):
    is_folder = True

    def __init__(self, spec: OutputSpec) -> None:
        name, path, wanted, layout = spec.name, spec.path, spec.wanted, spec.layout
        super().__init__(name)
        self.path = path
        self.tree = spec.whole_origin if isinstance(spec.whole_origin, ZarrTree) else None
        if len(wanted) == 1 and not (self.tree and self.tree.groups):
            wanted = {"": next(iter(wanted.values()))}
        self.in_place = layout.in_place
        self.format = self._choose_format(wanted, layout)
        self.nodes = self._groups(wanted)
        self.copied: set[str] = set()
        for key, tensor in wanted.items():
            like = tensor.like.zarr
            if tensor.like.opaque or not is_number(tensor.dtype):
                if like is None or like.format != self.format:
                    raise BadInputError(
                        f"{tensor.like.name} has dtype {tensor.like.opaque or tensor.dtype}, which can be "
                        f"copied only within its own format; write {name} in that format"
                    )
                self.nodes[key] = like
                self.copied.add(key)
                continue
            if like and layout.in_place:
                if codec := lossy_codec(like.document):
                    self._keep_lossy(key, tensor, codec)
                    continue
                metadata = retyped(tensor.like.name, like, tensor.dtype)
            else:
                metadata = new_metadata(name, tensor, layout, self.format)
            self.nodes[key] = metadata
            self.sinks[key] = ZarrSink(below(name, key), self.place, key, metadata, is_url(path))

    def _keep_lossy(self, key: str, tensor: Wanted, codec: str) -> None:
        """Even the old values might not survive another encoding, so their files are copied."""
        if not tensor.kept:
            raise BadInputError(
                f"{tensor.like.name} is stored through the codec {codec}, which can change or wrap the new "
                "values; use -o, which writes them exactly"
            )
        assert tensor.like.zarr is not None
        self.nodes[key] = tensor.like.zarr
        self.copied.add(key)

    def _choose_format(self, wanted: dict[str, Wanted], layout: Layout) -> int:
        followed = [tensor.like.zarr.format for tensor in wanted.values() if tensor.like.zarr]
        above = [node.format for node in _groups_above(self.name, self.path).values() if node]
        if above and layout.zarr_format not in (None, above[0]):
            raise UsageError(f"{self.name} lies in a Zarr v{above[0]} group; drop --zarr-format")
        return layout.zarr_format or [*([] if layout.in_place else above), *followed, 3][0]

    def _groups(self, wanted: dict[str, Wanted]) -> dict[str, Node]:
        known = self.tree.groups if self.tree else {}
        groups = {key: new_group(self.format, group.attributes) for key, group in known.items()}
        for key in wanted:
            parts = key.split("/") if key else []
            if any(part in ("", ".", "..", *METADATA_KEYS) or "\0" in part for part in parts):
                raise BadInputError(f"{key} cannot be the name of a Zarr array; write safetensors")
            for depth in range(len(parts)):
                if (parent := "/".join(parts[:depth])) in wanted:
                    raise BadInputError(
                        f"{parent} would be both an array and a group in Zarr; write safetensors"
                    )
                groups.setdefault(parent, new_group(self.format, {}))
        return groups

    def _is_ours(self, key: str) -> bool:
        """True for a file that the sinks or `seal` write."""
        parts = key.split("/")
        for depth in range(len(parts)):
            node, rest = "/".join(parts[:depth]), "/".join(parts[depth:])
            if node in self.nodes and rest in (*METADATA_KEYS, ".zmetadata"):
                return True
            if node in self.sinks:
                return bool(CHUNK_KEY.fullmatch(rest))
        return False

    def create(self) -> None:
        folder = open_folder(self.place.root)
        if isinstance(folder, LocalFolder):
            os.mkdir(folder.root)
        if self.tree is None or not (self.in_place or self.tree.groups or self.copied):
            return
        # Arrays of types that we cannot read, and whatever else was kept among them.
        for key, _, _ in self.tree.folder.files():
            if self._is_ours(key):
                continue
            if isinstance(folder, LocalFolder) and isinstance(self.tree.folder, LocalFolder):
                folder.make_folder(os.path.dirname(key), set())
                shutil.copyfile(self.tree.folder.path(key), folder.path(key))
            else:
                folder.put([(key, self.tree.folder.get(key))], Buffers())

    def seal(self) -> None:
        folder = open_folder(self.place.root)
        # The root comes last: on an object store that is the moment of publication.
        for key, node in sorted(self.nodes.items(), reverse=True):
            files = {file: encode_json(document) for file, document in node.documents().items()}
            if self.tree and key in self.tree.groups and self.tree.is_consolidated(key):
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
        carried = {key for key, _, _ in self.tree.folder.files()} if self.tree and self.tree.groups else set()
        stray = next((key for key in _strays(folder, nodes) if key not in carried), None)
        return stray and f"it holds other files, such as {stray}"

    def update_parents(self, present: bool = True) -> None:
        for parent in _groups_above(self.name, self.path):
            folder = open_folder(parent)
            with _exclusive(parent):
                group = read_node(parent, folder)
                if group is None and present:
                    for file, document in new_group(self.format, {}).documents().items():
                        folder.replace(file, encode_json(document))
                elif group and is_consolidated(folder, group):
                    folder.replace(*consolidated(group, dict(walk(parent, folder, group))))


def _strays(folder: Folder, nodes: dict[str, Node]) -> Iterator[str]:
    """Files that are neither metadata nor chunks."""
    # On an object store, chunks without metadata are what a killed job leaves.
    arrays = {key for key, node in nodes.items() if node.is_array}
    if not nodes and is_url(folder.root):
        arrays = {""}
    known = {*nodes, ""}
    for key, _, _ in folder.files():
        parts = key.split("/")
        splits = (("/".join(parts[:depth]), "/".join(parts[depth:])) for depth in range(len(parts)))
        is_chunk = any(node in arrays and CHUNK_KEY.fullmatch(rest) for node, rest in splits)
        is_metadata = parts[-1] in (*METADATA_KEYS, ".zmetadata") and "/".join(parts[:-1]) in known
        if not (is_chunk or is_metadata or parts[-1] == ".DS_Store"):
            yield key
