"""Axes by their names."""

from xentcli.errors import BadInputError
from xentcli.stores.protocol import Source


def axis_named(source: Source, name: str) -> int:
    """By the source's own dimension names, or else by those of the OME-Zarr image that it is a level of."""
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


def channel_axis(source: Source) -> tuple[int, str] | None:
    """The number and the name of an OME-Zarr image's channel axis."""
    level = source.zarr.level if source.zarr else None
    if level is None or "channel" not in level.types:
        return None
    axis = level.types.index("channel")
    return axis, level.names[axis]
