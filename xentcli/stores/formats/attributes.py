"""What an array's attributes say about its values, in Zarr and HDF5 alike."""

import base64
import re
from collections.abc import Mapping
from math import isfinite, isnan, nan
from typing import Any

import numpy as np

from xentcli.dtypes import BYTE, FLOAT32, FLOAT64, Array, DType, is_float, narrow, widen
from xentcli.stores.boxes import Box
from xentcli.stores.buffers import Buffers
from xentcli.stores.chunks import Holes, Inventory
from xentcli.stores.protocol import Packing, Source

PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
UNPACKED_AT_ONCE = 1 << 15
# These attributes describe an array's values: how to decode, mask, label or display them. `scale` and
# `offset` are left out, because volumes use those names for the size and place of their voxels.
OF_VALUES = re.compile(
    r"_FillValue|_Unsigned|missing_value|scale_factor|add_offset|least_significant_digit|dtype"
    r"|long_name|standard_name|flag_(values|masks|meanings)"
    r"|((valid|actual|data|value|intensity|display)_|v)?(min|max|range|window)|contrast_limits|clim|omero"
)


def _numbers(attribute: Any) -> list[Any]:
    """Lists an attribute's numbers. In Zarr v3, xarray writes a float _FillValue as base64."""
    if isinstance(attribute, str):
        if re.fullmatch("[A-Za-z0-9+/]{11}=", attribute):
            return [np.frombuffer(base64.b64decode(attribute), "<f8").item()]
        return [float(attribute)] if re.fullmatch(r"-?([0-9]+(\.[0-9]*)?|Infinity)", attribute) else []
    listed = attribute if isinstance(attribute, list) else np.ravel(attribute).tolist()
    return [each for each in listed if type(each) is float or (type(each) is int and abs(each) < 1 << 64)]


def read_packing(attributes: Mapping[str, Any], stored: DType, fill: Any = None) -> Packing | None:
    """Reads the CF packing attributes. `fill` is a fill value that xarray would treat as missing."""
    if stored.kind not in "iu" and not is_float(stored):
        return None
    given = {key: attributes[key] for key in PACKING_KEYS if key in attributes}
    # A list of numbers is not packing: it may be a level's downsampling along each axis.
    scale, offset = (
        numbers[0] if len(numbers := _numbers(given.get(key))) == 1 else neutral
        for key, neutral in (("scale_factor", 1), ("add_offset", 0))
    )
    scaled = (scale, offset) != (1, 0)
    missing = [*_numbers(given.get("_FillValue")), *_numbers(given.get("missing_value"))]
    # Other writers choose 0, 1 or an infinity as the fill value because it is the commonest real one.
    missing += [value for value in _numbers(fill) if isfinite(value) and (scaled or value not in (0, 1))]
    missing = [value for value in missing if not isnan(value)]
    unsigned = stored.kind == "i" and str(given.get("_Unsigned")) in ("true", "b'true'")
    missing = [value % 256**stored.itemsize for value in missing] if unsigned else missing
    if not (scaled or missing or unsigned):
        return None
    # The narrowest float that loses nothing, as xarray chooses it.
    factors = [given[key] for key in ("scale_factor", "add_offset") if scaled and key in given]
    single = all(getattr(factor, "dtype", None) == FLOAT32 for factor in factors)
    single &= stored.itemsize <= (4 if is_float(stored) else 2)
    dtype = stored if is_float(stored) and not scaled else FLOAT32 if single else FLOAT64
    return Packing(scale, offset, tuple(missing), unsigned, dtype)


class Unpacked(Source):
    """The values that a packed source stands for."""

    def __init__(self, stored: Source, packing: Packing, stand_in: int | None) -> None:
        """Missing values become NaN. In unscaled integers and masks they become `stand_in`, if given."""
        self.stored, self.rule = stored, packing
        self.name, self.shape, self.paths, self.zarr = stored.name, stored.shape, stored.paths, stored.zarr
        self.chunks, self.flat, self.fortran = stored.chunks, stored.flat, stored.fortran
        self.remote, self.compressed, self.epoch = stored.remote, stored.compressed, stored.epoch
        self.dimension_names, self.overhead = stored.dimension_names, stored.overhead + 32 * UNPACKED_AT_ONCE
        self.dtype, self.stand_in = packing.dtype, nan
        if stored.dtype.kind in "iu" and not packing.is_scaled:
            if stand_in is not None:
                self.dtype, self.stand_in = np.dtype(np.int64), stand_in
            elif not packing.missing:
                self.dtype = np.dtype(f"u{stored.dtype.itemsize}")
        elif stand_in == 0:
            self.stand_in = 0

    def coordinate(self, axis: int) -> Source | None:
        return self.stored.coordinate(axis)

    def stored_chunks(self) -> Inventory | None:
        return self.stored.stored_chunks()

    @np.errstate(all="ignore")
    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Holes]:
        # Read into the end of `out`: each stored value is used before the wider results overwrite it.
        results, dtype, rule = out.reshape(-1), self.stored.dtype, self.rule
        stored = results.view(BYTE)[out.nbytes - out.size * dtype.itemsize :].view(dtype)
        holes = self.stored.read(box, stored.reshape(out.shape), buffers, slot)
        missing: Any = rule.missing
        if is_float(dtype):
            # Round the markers to the stored dtype, as they were when written.
            missing = widen(narrow(np.array(missing, FLOAT64), dtype), FLOAT64)
        for start in range(0, out.size, UNPACKED_AT_ONCE):
            some = stored[part := slice(start, start + UNPACKED_AT_ONCE)]
            some = widen(some, FLOAT64) if is_float(dtype) else some
            some = some.view(f"u{dtype.itemsize}") if rule.unsigned else some
            values = some.astype(FLOAT64 if is_float(self.dtype) else self.dtype)
            if rule.is_scaled:
                values = values * rule.scale + rule.offset
            for value in missing:
                values[some == value] = self.stand_in
            results[part] = narrow(values, self.dtype) if is_float(self.dtype) else values
        return holes


def unpacked(source: Source, stand_in: int | None = None) -> Source:
    return Unpacked(source, source.packing, stand_in) if source.packing else source


def for_another_quantity(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that stay true of an array that is computed from this one."""
    return {
        key: value
        for key, value in attributes.items()
        # A list of units has one for each axis.
        if not (OF_VALUES.fullmatch(key) or key == "coordinates" or (key == "units" and type(value) is str))
    }


def epoch(attributes: Mapping[str, Any]) -> str | None:
    """Returns the units of an array of times. xarray counts from the first time, so the origin matters."""
    units = attributes.get("units")
    units = units.decode(errors="replace") if isinstance(units, bytes) else units
    if not isinstance(units, str) or " since " not in units:
        return None
    return re.sub(r"[ T]00:00(:00(\.0*)?)?$", "", units)
