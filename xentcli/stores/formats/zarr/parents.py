"""The groups above an output: they must exist, list their members truly, and hold its coordinates.

Coordinates are the arrays beside a variable by which xarray labels its axes.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from xentcli.errors import XentError
from xentcli.stores.axes import same_coordinate
from xentcli.stores.formats.attributes import Unpacked
from xentcli.stores.formats.zarr.nodes import (
    Node,
    consolidated,
    encode_json,
    is_consolidated,
    new_group,
    read_node,
    walk,
)
from xentcli.stores.formats.zarr.ome import listing_label, read_image
from xentcli.stores.formats.zarr.source import ZarrSource, open_in_group
from xentcli.stores.io.durable import opened
from xentcli.stores.io.folders import Folder, LocalFolder, WritableFolder, open_folder
from xentcli.stores.paths import ancestors, is_url, suffix
from xentcli.stores.protocol import Source, Wanted


class Coordinates(NamedTuple):
    arrays: dict[str, ZarrSource]
    # Those that are not named after an axis, which xarray finds through the attribute `coordinates`.
    listed: list[str]
    # The values of those that are named after an axis, even if they are in a format that cannot be copied.
    along_axes: Mapping[str, Source | None] = {}

    def differing(self, group: Folder) -> list[str]:
        """The names of the coordinates for which the group already has other values."""
        ours = {**self.along_axes, **{key: self.arrays[key].comparable() for key in self.listed}}
        return [
            key
            for key, values in ours.items()
            if values and (array := open_in_group(group, key)) and (theirs := array.comparable())
            if not same_coordinate(values, theirs)
        ]

    def copy_missing(self, group: WritableFolder) -> None:
        """Each comes to exist with its last file, so a copy that was interrupted is made again."""
        for key, array in self.arrays.items():
            if read_node(group.path(key), group.below(key)) is not None:
                continue
            for file in sorted((file for file, _, _ in array.folder.files()), key=array.zarr.marker.__eq__):
                if isinstance(group, LocalFolder):
                    group.make_folder(os.path.dirname(f"{key}/{file}"), set())
                if (data := array.folder.get(file)) is None:
                    raise XentError(
                        f"{array.name}/{file} vanished while it was being copied; run the job again"
                    )
                group.replace(f"{key}/{file}", data)


def kept_coordinates(wanted: Wanted, zarr_format: int) -> Coordinates:
    """The input's coordinates that lie along axes which the output has too, at the same length."""
    like = wanted.like.stored if isinstance(wanted.like, Unpacked) else wanted.like
    names = like.dimension_names or (None,) * len(like.shape)
    axes = [each for each in zip(wanted.axes, wanted.shape, strict=True) if each[0] != wanted.ranked_axis]
    kept = {name: axis for axis, size in axes if (name := names[axis]) and size == like.shape[axis]}
    along_axes = {name: like.coordinate(axis) for name, axis in kept.items()}
    if not (isinstance(like, ZarrSource) and like.parent and like.zarr.format == zarr_format):
        return Coordinates({}, [], along_axes)
    lengths = {name: like.shape[axis] for name, axis in kept.items()}
    listed = given.split() if isinstance(given := like.zarr.attributes.get("coordinates"), str) else []
    arrays = {}
    for key in (*lengths, *listed):
        if (array := open_in_group(like.parent, key)) and array.zarr.format == zarr_format:
            along = array.zarr.dimension_names or ()
            if tuple(lengths.get(name or "") for name in along) == array.shape:
                arrays[key] = array
    return Coordinates(arrays, [key for key in listed if key in arrays], along_axes)


def groups_above(name: str, path: str) -> dict[str, Node | None]:
    """The groups by path, from the parent up to the hierarchy's root. One that is yet to be made is None."""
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
        from xentcli.stores.io.leases import POLL_SECONDS, Lease

        while not (lease := Lease(f"{folder}/metadata")).acquire({}):
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            lease.release()
        return
    with opened(folder) as descriptor:
        # NFS locks no folders.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def parent_doubts(
    name: str, above: dict[str, Node | None], is_label: bool, coordinates: Coordinates
) -> tuple[str, ...]:
    """Where an output would not agree with the groups that it is written into."""
    if above and (differing := coordinates.differing(open_folder(next(iter(above))))):
        return (
            f"the group of {name} has other values than the input for the coordinate {differing[0]}, which "
            "would mislabel the output; write to another group",
        )
    if is_label and (group := above.get(path := _labels_group(above).rpartition("/")[0])):
        with suppress(XentError):
            if (image := read_image(path, group)) and len(image.levels) > 1:
                return (
                    f"{name} would have one level, but OME-Zarr wants the {len(image.levels)} of its image; "
                    "write it outside the image",
                )
    return ()


def _labels_group(above: Iterable[str]) -> str:
    """The group that lists a label image, which may lie in groups of its own below it. Empty if none does."""
    return next((path for path in above if path.endswith("/labels")), "")


def _write(folder: WritableFolder, group: Node) -> Node:
    for file, document in group.documents().items():
        folder.replace(file, encode_json(document))
    return group


def update_groups_above(
    name: str, path: str, zarr_format: int, present: bool, is_label: bool, coordinates: Coordinates
) -> None:
    """Tell them that the output at `path` has come, or gone."""
    nearest = path.rpartition("/")[0]
    for parent in (above := groups_above(name, path)):
        folder = open_folder(parent)
        lists_label = is_label and parent == _labels_group(above)
        gets_coordinates = parent == nearest and present and coordinates.arrays
        # A group that stays as it is need not be locked, or even writable.
        if (known := above[parent]) and not (
            lists_label or gets_coordinates or is_consolidated(folder, known)
        ):
            continue
        with _exclusive(parent):
            if (group := read_node(parent, folder)) is None:
                if not present:
                    continue
                group = _write(folder, new_group(zarr_format, {}))
            if gets_coordinates:
                coordinates.copy_missing(folder)
            if lists_label:
                group = _write(folder, listing_label(group, path.removeprefix(f"{parent}/"), present))
            if is_consolidated(folder, group):
                folder.replace(*consolidated(group, dict(walk(parent, folder, group))))
