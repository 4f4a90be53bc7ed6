"""xarray's coordinates: the arrays beside a variable that label its axes, and which its outputs keep."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from xentcli.errors import XentError
from xentcli.stores.axes import same_coordinate
from xentcli.stores.formats.attributes import Unpacked
from xentcli.stores.formats.zarr.nodes import read_node
from xentcli.stores.formats.zarr.source import ZarrSource, open_in_group
from xentcli.stores.io.folders import Folder, LocalFolder
from xentcli.stores.protocol import Source, Wanted


class Coordinates(NamedTuple):
    arrays: dict[str, ZarrSource]
    # Those that are not named after an axis, which xarray finds through the attribute `coordinates`.
    listed: list[str]
    # The values of those that are named after an axis, even if they are in a format that cannot be copied.
    along_axes: Mapping[str, Source | None] = {}

    def differing(self, group: Folder) -> list[str]:
        """Those of which the group has another version."""
        ours = {**self.along_axes, **{key: self.arrays[key].comparable() for key in self.listed}}
        return [
            key
            for key, values in ours.items()
            if values and (array := open_in_group(group, key)) and (theirs := array.comparable())
            if not same_coordinate(values, theirs)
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
