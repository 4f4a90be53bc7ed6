"""Keeps the groups above an output valid: creates them, updates their listings, and copies coordinates.

Coordinates are the arrays beside a variable by which xarray labels its axes.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xentcli.errors import XentError
from xentcli.stores.axes import same_coordinate
from xentcli.stores.formats.attributes import Unpacked
from xentcli.stores.formats.zarr.nodes import Node, consolidated, is_consolidated, new_group, read_node, walk
from xentcli.stores.formats.zarr.ome import listing_label, read_image
from xentcli.stores.formats.zarr.source import ZarrSource, open_in_group
from xentcli.stores.io.durable import opened
from xentcli.stores.io.folders import WritableFolder, open_folder
from xentcli.stores.paths import ancestors, is_url, suffix
from xentcli.stores.protocol import Source, Wanted


def _groups_above(name: str, path: str) -> dict[str, Node | None]:
    """Maps paths to groups, from the parent up to the root. A group yet to be made is None."""
    chain: dict[str, Node | None] = {}
    for folder in ancestors(path):
        try:
            chain[folder] = read_node(folder, open_folder(folder))
        except XentError:
            # Credentials often cover only one prefix of a bucket, so stop where access ends.
            if not is_url(path) or suffix(folder) == ".zarr":
                raise
            break
        if (node := chain[folder]) and node.is_array:
            raise XentError(f"{name} would lie inside the Zarr array {folder}; write it somewhere else")
    # Plain folders above the hierarchy do not become groups, nor does a bucket that is named like one.
    for top in reversed(list(chain)):
        if chain[top] or (suffix(top) == ".zarr" and not (is_url(top) and top.count("/") == 2)):
            break
        del chain[top]
    return chain


@contextmanager
def _exclusive(folder: str) -> Iterator[None]:
    """Locks a group's metadata against jobs that write its other arrays."""
    if is_url(folder):
        from xentcli.stores.io.leases import POLL_SECONDS, Lease

        while not (lease := Lease(f"{folder}/metadata")).acquire({}):
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            lease.release()
        return
    with opened(folder) as descriptor:
        # NFS cannot lock folders.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _write(folder: WritableFolder, group: Node) -> Node:
    for file, text in group.files().items():
        folder.replace(file, text)
    return group


class Parents:
    # The output is a label image, which a group named `labels` above it must list.
    is_label = False

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path, self.groups = name, path, _groups_above(name, path)
        self._labels = next((parent for parent in self.groups if parent.endswith("/labels")), "")
        # The input's coordinates that the output keeps: their values, and the arrays that can be copied.
        self._values: dict[str, Source | None] = {}
        self._arrays: dict[str, ZarrSource] = {}
        # The coordinates not named after an axis, which xarray finds through the attribute `coordinates`.
        self.listed: list[str] = []

    def keep_coordinates(self, wanted: Wanted, zarr_format: int) -> None:
        """Selects the input's coordinates along axes that the output also has, at the same length."""
        like = wanted.like.stored if isinstance(wanted.like, Unpacked) else wanted.like
        names = like.dimension_names or (None,) * len(like.shape)
        axes = [each for each in zip(wanted.axes, wanted.shape, strict=True) if each[0] != wanted.ranked_axis]
        kept = {name: axis for axis, size in axes if (name := names[axis]) and size == like.shape[axis]}
        self._values = {name: like.coordinate(axis) for name, axis in kept.items()}
        if not (isinstance(like, ZarrSource) and like.parent and like.zarr.format == zarr_format):
            return
        lengths = {name: like.shape[axis] for name, axis in kept.items()}
        listed = given.split() if isinstance(given := like.zarr.attributes.get("coordinates"), str) else []
        for key in (*lengths, *listed):
            if (array := open_in_group(like.parent, key)) and array.zarr.format == zarr_format:
                along = array.zarr.dimension_names or ()
                if tuple(lengths.get(name or "") for name in along) == array.shape:
                    self._arrays[key] = array
        self.listed = [key for key in listed if key in self._arrays]
        self._values |= {key: self._arrays[key].comparable() for key in self.listed}

    def doubts(self) -> Iterator[str]:
        """Yields a message for each way in which the output would disagree with its groups."""
        for key, ours in self._values.items():
            array = open_in_group(open_folder(self.path.rpartition("/")[0]), key)
            if ours and array and (theirs := array.comparable()) and not same_coordinate(ours, theirs):
                yield (
                    f"the group of {self.name} has other values than the input for the coordinate {key}, "
                    "which would mislabel the output; write to another group"
                )
        if self.is_label and (group := self.groups.get(path := self._labels.rpartition("/")[0])):
            with suppress(XentError):
                if (image := read_image(path, group)) and len(image.levels) > 1:
                    yield (
                        f"{self.name} would have one level, but OME-Zarr wants the {len(image.levels)} of "
                        "its image; write it outside the image"
                    )

    def update(self, zarr_format: int, present: bool) -> None:
        """Updates the groups after the output is published, or removed."""
        for parent, known in _groups_above(self.name, self.path).items():
            folder = open_folder(parent)
            lists_label = self.is_label and parent == self._labels
            gets_coordinates = present and self._arrays and parent == self.path.rpartition("/")[0]
            # A group that stays as it is need not be locked, or even writable.
            if known and not (lists_label or gets_coordinates or is_consolidated(folder, known)):
                continue
            with _exclusive(parent):
                if (group := read_node(parent, folder)) is None and not present:
                    continue
                group = group or _write(folder, new_group(zarr_format, {}))
                if gets_coordinates:
                    self._copy_coordinates(folder)
                if lists_label:
                    group = _write(
                        folder, listing_label(group, self.path.removeprefix(f"{parent}/"), present)
                    )
                if is_consolidated(folder, group):
                    folder.replace(*consolidated(group, dict(walk(parent, folder, group))))

    def _copy_coordinates(self, group: WritableFolder) -> None:
        """Copies each array's metadata last, so that an interrupted copy is made again."""
        for key, array in self._arrays.items():
            if read_node(group.path(key), group.below(key)) is not None:
                continue
            for file in sorted(array.folder.file_keys(), key=array.zarr.marker.__eq__):
                if (data := array.folder.get(file)) is None:
                    raise XentError(
                        f"{array.name}/{file} vanished while it was being copied; run the job again"
                    )
                group.replace(f"{key}/{file}", data)
