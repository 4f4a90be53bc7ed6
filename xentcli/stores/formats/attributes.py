"""What an array's attributes say about its values, in Zarr and HDF5 alike."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

# The CF conventions' way to pack floats into integers, with the values that change nothing.
PACKING = {"scale_factor": 1, "add_offset": 0}
# Readers decode, mask, label or display values by these. `scale` and `offset` are not among
# them, because volumes give the size and the place of their voxels under those names.
OF_VALUES = re.compile(
    r"_FillValue|_Unsigned|missing_value|scale_factor|add_offset|least_significant_digit|dtype"
    r"|long_name|standard_name|flag_(values|masks|meanings)"
    r"|((valid|actual|data|value|intensity|display)_|v)?(min|max|range|window)|contrast_limits|clim|omero"
)


def packing_cautions(name: str, attributes: Mapping[str, Any]) -> tuple[str, ...]:
    packed = [
        key
        for key, neutral in PACKING.items()
        if attributes.get(key) is not None and not np.array_equal(attributes[key], neutral)
        if not np.array_equal(attributes[key], [neutral])
    ]
    if not packed:
        return ()
    return (
        f"{name} has the attribute {' and '.join(packed)}, but its values are used as they are stored; "
        "save them unpacked, as stored * scale_factor + add_offset",
    )


def for_another_quantity(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that stay true of an array that is computed from this one."""
    return {
        key: value
        for key, value in attributes.items()
        # A list of units has one for each axis.
        if not (OF_VALUES.fullmatch(key) or key == "coordinates" or (key == "units" and type(value) is str))
    }


def epoch(attributes: Mapping[str, Any]) -> str | None:
    """The units of an array of times. xarray counts from the first, so different times get equal numbers."""
    units = attributes.get("units")
    units = units.decode(errors="replace") if isinstance(units, bytes) else units
    if not isinstance(units, str) or " since " not in units:
        return None
    return re.sub(r"[ T]00:00(:00(\.0*)?)?$", "", units)
