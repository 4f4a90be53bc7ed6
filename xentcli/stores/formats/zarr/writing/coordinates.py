"""xarray's coordinates: the arrays beside a variable that label its axes, and which its outputs keep."""

import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from xentcli.errors import XentError
from xentcli.stores.boxes import whole
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr.metadata import parse_array
from xentcli.stores.formats.zarr.nodes import read_node
from xentcli.stores.formats.zarr.source import ZarrSource, open_array
from xentcli.stores.io.folders import Folder, LocalFolder
from xentcli.stores.protocol import Wanted

MOST_COMPARED_BYTES = 4 << 20


def _open(group: Folder, key: str) -> ZarrSource | None:
    if key.strip(".") and not {"/", "\0"} & set(key):
        with suppress(XentError, OSError):
            folder = group.below(key)
            if (node := read_node(folder.root, folder)) and node.is_array:
                return open_array(folder.root, folder, parse_array(folder.root, node), group)
    return None


def _stored(array: ZarrSource) -> bytes | None:
    """What two copies have in common: the values where they can be read, and else the first chunk."""
    if array.nbytes > MOST_COMPARED_BYTES:
        return None
    if array.opaque:
        return array.folder.get("0") or array.folder.get("c/0")
    array.read(whole(array.shape), values := np.empty(array.shape, array.dtype), Buffers(), "")
    return values.tobytes()


class Coordinates(NamedTuple):
    arrays: dict[str, ZarrSource]
    # Those that are not named after an axis, which xarray finds through the attribute `coordinates`.
    listed: list[str]

    def differing(self, group: Folder) -> list[str]:
        """Those of which the group has another version."""
        return [
            key
            for key, array in self.arrays.items()
            if array.folder.root != group.path(key) and (other := _open(group, key))
            if other.shape != array.shape or _stored(other) != _stored(array)
        ]

    def copy_missing(self, group: Folder) -> None:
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
    """Those of the input that lie along axes which the output has too, at the same length."""
    like = wanted.like
    if not (isinstance(like, ZarrSource) and like.parent and like.zarr.format == zarr_format):
        return Coordinates({}, [])
    names = like.zarr.dimension_names or (None,) * len(like.shape)
    axes = [each for each in zip(wanted.axes, wanted.shape, strict=True) if each[0] != wanted.ranked_axis]
    lengths = {name: size for axis, size in axes if (name := names[axis]) and size == like.shape[axis]}
    listed = given.split() if isinstance(given := like.zarr.attributes.get("coordinates"), str) else []
    arrays = {}
    for key in (*lengths, *listed):
        if (array := _open(like.parent, key)) and array.zarr.format == zarr_format:
            along = array.zarr.dimension_names or ()
            if tuple(lengths.get(name or "") for name in along) == array.shape:
                arrays[key] = array
    return Coordinates(arrays, [key for key in listed if key in arrays])
