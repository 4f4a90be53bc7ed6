"""Finds axes by name, and checks that paired tensors agree on their axes."""

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, boxes_of, extent, without
from xentcli.stores.buffers import Buffers
from xentcli.stores.protocol import Source

CLASS_NAMES = ("class", "classes", "vocab", "vocabulary")
# These name the class axis only if it is last. Elsewhere they may number a model's tasks.
LAST_CLASS_NAMES = ("label", "labels", "category", "categories", "logit", "logits")
CHANNEL_NAMES = ("c", "channel", "channels")
# xarray and netCDF make up names with these prefixes, so they mean nothing across tensors.
PLACEHOLDERS = ("dim_", "phony_dim_")
COMPARED_AT_ONCE = 1 << 16


def axis_named(source: Source, name: str) -> int:
    """Looks among the dimension names of the source, then among those of its OME-Zarr image."""
    level = source.zarr.level if source.zarr else None
    namings = [names for names in (source.dimension_names, level and level.names) if names and any(names)]
    for names in namings:
        if names.count(name) > 1:
            raise BadInputError(f"{source.name} has several axes named {name}; give --axis a number")
        if name in names:
            return names.index(name)
    if not namings:
        raise BadInputError(
            f"{source.name} has no names for its axes, so none is {name}; give --axis a number"
        )
    known = ", ".join(dict.fromkeys(each for names in namings for each in names if each))
    raise BadInputError(f"{source.name} has no axis named {name}; give --axis one of {known}, or a number")


def named_class_axis(source: Source) -> int | None:
    """The axis that the file itself calls its classes or, failing that, its channels."""
    names = [(name or "").lower() for name in source.dimension_names or ()]
    if names and names[-1] in LAST_CLASS_NAMES:
        return len(names) - 1
    class_indices = [axis for axis, name in enumerate(names) if name in CLASS_NAMES]
    channel_indices = [axis for axis, name in enumerate(names) if name in CHANNEL_NAMES]
    if source.zarr and (level := source.zarr.level):
        channel_indices = [axis for axis, kind in enumerate(level.types) if kind == "channel"]
    return max(class_indices or channel_indices, default=None)


def unlike_axes(first: Source, other: Source, class_axis: int | None = None) -> str | None:
    """Returns a message if the tensors' axis names or coordinates forbid pairing them by position.

    `other` may lack the class axis of `first`, as sparse labels do.
    """
    for other_axis, (axis, name, theirs) in enumerate(_paired_names(first, other, class_axis)):
        if not name or (name, first.shape[axis]) != (theirs, other.shape[other_axis]):
            continue
        one, two = first.coordinate(axis), other.coordinate(other_axis)
        if one and two and not same_coordinate(one, two):
            return (
                f"{first.name} and {other.name} have different values of the coordinate "
                f"{name}, but are paired by position; align them, as xarray.align does"
            )
    return _swapped_axes(first, other, class_axis)


def unlike_parts(parts: list[Source], class_axis: int | None) -> str | None:
    """Returns a message if the parts of a pattern differ in the order of their axes or classes."""
    first, *later = parts
    ours = first.coordinate(class_axis) if later and class_axis is not None else None
    for part in later if first.dimension_names else ():
        if doubt := _swapped_axes(first, part, class_axis):
            return doubt
        theirs = part.coordinate(class_axis) if ours and class_axis is not None else None
        if ours and theirs and not same_coordinate(ours, theirs):
            return f"{first.name} and {part.name} label their classes differently; put them in one order"
    return None


def _swapped_axes(first: Source, other: Source, class_axis: int | None = None) -> str | None:
    """Returns a message if an axis name has different positions in the two. Equal lengths hide that."""
    pairs = _paired_names(first, other, class_axis)
    ours = [name for _, name, _ in pairs]
    if all(theirs is None or theirs == name or theirs not in ours for _, name, theirs in pairs):
        return None
    one, two = (", ".join(name or "?" for name in each.dimension_names or ()) for each in (first, other))
    return (
        f"{first.name} has the axes ({one}) but {other.name} has ({two}), and axes are paired by "
        "position; transpose one of them"
    )


def _paired_names(
    first: Source, other: Source, class_axis: int | None
) -> list[tuple[int, str | None, str | None]]:
    """For each axis of `other`: the axis of `first` that it is paired with, and the names of the two."""
    if not first.dimension_names or not other.dimension_names:
        return []
    ours, theirs = (
        [None if not name or name.startswith(PLACEHOLDERS) else name for name in names]
        for names in (first.dimension_names, other.dimension_names)
    )
    axes = tuple(range(len(ours)))
    if class_axis is not None and len(theirs) < len(ours):
        axes = without(axes, class_axis)
    if len(axes) != len(theirs):
        return []
    return [(axis, ours[axis], name) for axis, name in zip(axes, theirs, strict=True)]


def same_coordinate(one: Source, two: Source) -> bool:
    """Whether two arrays give the same labels to an axis, however each is stored."""
    if (one.paths, one.name) == (two.paths, two.name) and one.paths:
        return True
    if one.shape != two.shape or (one.epoch and two.epoch and one.epoch != two.epoch):
        return False
    buffers = Buffers()

    def values(source: Source, box: Box, slot: str) -> Array:
        source.read(box, out := np.empty(extent(box), source.dtype), buffers, slot)
        return out

    boxes = boxes_of(one.shape, COMPARED_AT_ONCE)
    return all(_same_values(values(one, box, "one"), values(two, box, "two")) for box in boxes)


def _same_values(one: Array, two: Array) -> bool:
    if one.dtype.kind != "f" or two.dtype.kind != "f":
        return bool(np.array_equal(one, two))
    # The same grid, computed or saved in two ways, differs by rounding relative to its largest value.
    rounding = max(np.finfo(each.dtype).eps for each in (one, two))
    largest = float(np.abs(one[np.isfinite(one)]).max(initial=0))
    return bool(np.allclose(one, two, rtol=0, atol=2 * float(rounding) * largest, equal_nan=True))
