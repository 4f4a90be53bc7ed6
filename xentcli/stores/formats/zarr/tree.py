"""A Zarr array, or a group with all the arrays below it, as a container."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice

from xentcli.errors import BadInputError, XentError
from xentcli.stores.formats.zarr import ome
from xentcli.stores.formats.zarr.metadata import ArrayMetadata, parse_array
from xentcli.stores.formats.zarr.nodes import (
    CHUNK_KEY,
    Node,
    below,
    consolidated_paths,
    is_consolidated,
    read_node,
)
from xentcli.stores.formats.zarr.source import open_array
from xentcli.stores.io.folders import Folder, LocalFolder, open_folder
from xentcli.stores.io.folders.protocol import NoListingError
from xentcli.stores.paths import ZARR_MARKERS, ancestors, holds_weights, natural_order, splits, suffix
from xentcli.stores.protocol import Container, Source, Unreadable

# ngff-zarr keeps a level at `scale0/image`, and other writers at `0`.
DEEPEST_LEVEL = 2


class ZarrTree(Container):
    members: dict[str, Source]

    def __init__(self, name: str, folder: Folder, root: Node, above: Mapping[str, Folder]) -> None:
        """`above` has the nearest folders above, nearest first, keyed by the root's path from each."""
        super().__init__(name, {}, folder.holder)
        self.folder, self.above = folder, above
        self.groups: dict[str, Node] = {}
        # The store gives no listing, so the members are those that some metadata names.
        self._is_unlisted = False
        self._orphans: list[str] = []
        self._add("", folder, root)
        if (lone := self.members.get("")) is not None and lone.refusal:
            raise BadInputError(lone.refusal)

    def _add(self, key: str, folder: Folder, node: Node) -> None:
        name = below(self.name, key)
        if node.is_array:
            metadata = parse_array(name, node)
            self._find_level(key, metadata)
            parent = (
                self.folder.below(key.rpartition("/")[0]) if key else next(iter(self.above.values()), None)
            )
            self.members[key] = open_array(name, folder, metadata, parent)
            return
        node.require_understood(name)
        self.groups[key] = node
        try:
            children = folder.subfolders()
        except NoListingError:
            # Only the names are taken from these lists, which may be stale.
            image = ome.read_image(name, node)
            declared = {*consolidated_paths(folder, node), *(image.levels if image else ())}
            if not (declared or self._is_unlisted):
                raise
            self._is_unlisted = True
            children = [path for path in declared if {"", ".", ".."}.isdisjoint(path.split("/"))]
        for child in sorted(children, key=natural_order):
            if not self._add_if_node(below(key, child), folder.below(child)):
                self._search_below(below(key, child), folder.below(child))

    def _add_if_node(self, key: str, folder: Folder) -> bool:
        if key in self.members or key in self.groups:
            return True
        try:
            if (node := read_node(below(self.name, key), folder)) is None:
                return False
            self._add(key, folder, node)
        except BadInputError as error:
            self.members[key] = Unreadable(below(self.name, key), str(error))
        return True

    def _search_below(self, key: str, folder: Folder) -> None:
        """Finds nodes below a plain folder, since some writers make no groups above their arrays."""
        with suppress(NoListingError):
            nodes, orphans = _contents_of_bare_folder(folder.file_keys())
            for path in sorted(nodes, key=natural_order):
                self._add_if_node(below(key, path), folder.below(path))
            self._orphans += (below(key, path) for path in orphans)

    def unread_weights(self) -> Iterator[str]:
        yield from self._orphans
        for key in self.groups if isinstance(self.folder, LocalFolder) else ():
            files = (entry.name for entry in os.scandir(self.folder.path(key)) if entry.is_file())
            yield from (below(key, file) for file in files if holds_weights(file))

    def _find_level(self, key: str, metadata: ArrayMetadata) -> None:
        """Sets the array's OME level, if any. Only `sole` raises for a faulty image."""
        with suppress(XentError, OSError):
            groups = {path: self.groups[holder] for holder, path in splits(key) if holder in self.groups}
            for path, folder in self.above.items() if not key and len(metadata.shape) in ome.RANKS else ():
                # Search the text first: consolidated metadata is slow to parse, and is seldom an image's.
                if b"multiscales" in (folder.get("zarr.json" if metadata.format == 3 else ".zattrs") or b""):
                    groups |= {path: group} if (group := read_node(folder.root, folder)) else {}
            for path, group in groups.items():
                if (image := ome.read_image(self.name, group)) and path in image.levels:
                    metadata.level = image.level(path, len(metadata.shape))

    def _only_image(self) -> tuple[str, ome.Image] | None:
        """The image that holds all the arrays: the root, or a group below it as bioformats2raw writes."""
        for key, group in self.groups.items():
            holds_all = not key or all(member.startswith(f"{key}/") for member in self.members)
            if holds_all and (image := ome.read_image(below(self.name, key), group)):
                return key, image
        return None

    def sole(self) -> Source | None:
        if self.selected is not None:
            return super().sole()
        if (found := self._only_image()) is None:
            # An array that is named after its own axis is one of xarray's coordinates.
            variables = [each for key, each in self.members.items() if each.dimension_names != (key,)]
            return variables[0] if len(variables) == 1 else super().sole()
        key, image = found
        finest = next(iter(image.levels))
        if (source := self.members.get(below(key, finest))) is None:
            raise BadInputError(
                f"{image.name} lacks {finest}, its finest level; copy it again, or name another"
            )
        if not source.refusal:
            image.level(finest, len(source.shape))
        return source

    def select(self, member: str) -> Container | None:
        if member not in self.groups:
            return super().select(member)
        return ZarrTree(f"{self.name}/{member}", self.folder.below(member), self.groups[member], {})

    def is_consolidated(self, key: str) -> bool:
        return key in self.groups and is_consolidated(self.folder.below(key), self.groups[key])


def _lineage(path: str) -> Iterable[str]:
    return accumulate(path.split("/"), below)


def _contents_of_bare_folder(files: Iterable[str]) -> tuple[set[str], set[str]]:
    """Finds the topmost nodes among a plain folder's files, and the data that is in no node."""
    nodes, data = set(), set()
    for file in files:
        folder, _, name = file.rpartition("/")
        if name in ZARR_MARKERS:
            nodes.add(folder)
        elif holds_weights(file):
            data.add(file)
        elif CHUNK_KEY.fullmatch(name):
            data.add(folder)
    topmost = {path for path in nodes if nodes.intersection(_lineage(path)) == {path}}
    orphans = (path for path in data if nodes.isdisjoint(_lineage(path)))
    return topmost, {re.sub(r"(^|/)c(/[0-9]+)*$", "", path) for path in orphans}


def open_zarr(name: str, path: str) -> Container:
    folder = open_folder(path)
    if (root := read_node(name, folder)) is None:
        raise BadInputError(f"{name} holds no Zarr array or group; check the bucket and the path")
    above, inner = {}, path
    # A name that ends in .zarr is taken for the root of its hierarchy.
    for parent in islice(ancestors(path), DEEPEST_LEVEL):
        if suffix(inner) == ".zarr":
            break
        above[path.removeprefix(f"{parent}/")], inner = open_folder(parent), parent
    return ZarrTree(name, folder, root, above)
