"""Finding NaNs in a block of the output, and the input that they came from."""

from collections.abc import Iterator

import numpy as np

from xentcli.dtypes import FLOAT16, FLOAT32, Array, is_bfloat16, is_float, widen
from xentcli.engine.work import Workspace
from xentcli.ops.arrays import overlaps
from xentcli.ops.members.formula import Formula
from xentcli.ops.members.member import Member
from xentcli.placement import on_device, to_host
from xentcli.stores.boxes import Box, extent, moved

# Values searched at a time, which bounds the temporaries.
STRIP = 1 << 18


def _holds_nan(values: Array) -> bool:
    if not is_float(values.dtype):
        return False
    if values.itemsize > 2:
        return bool(np.isnan(values.max()))
    # As integers, a NaN is larger than the infinity of its sign.
    infinity = 0x7C00 if values.dtype == FLOAT16 else 0x7F80
    return bool(values.view(np.int16).max() > infinity or values.view(np.uint16).max() > 0x8000 | infinity)


def _nan_places(values: Array) -> Iterator[Array]:
    """Where a flat array has NaNs, strip by strip, for each strip that has any."""
    for start in range(0, len(values), STRIP):
        strip = to_host(values[start : start + STRIP])
        places = np.flatnonzero(np.isnan(widen(strip, FLOAT32) if is_bfloat16(strip.dtype) else strip))
        if len(places):
            yield start + places


def count_nans(values: Array) -> int:
    """In a flat array on the host."""
    return sum(map(len, _nan_places(values))) if _holds_nan(values) else 0


def trace_nan(formula: Formula, member: Member, box: Box, output: Array, space: Workspace) -> str:
    """In words, where the first NaN in that box of the output came from."""
    offsets = np.unravel_index(next(_nan_places(output.reshape(-1)))[0], extent(box))
    indices = [start + int(offset) for (start, _), offset in zip(box, offsets, strict=True)]
    place = moved(tuple((index, index + 1) for index in indices), member.start)
    overwritten = False
    for position in [0] * formula.on_base + [position for position, _ in formula.terms]:
        source = member.source(position)
        value = space.read(source, place, "NaN", None)
        if on_device(value) and on_device(output) and overlaps(value, output):
            overwritten = True
        elif list(_nan_places(value.reshape(-1))):
            return f"{source.name} holds NaN"
    name = member.source(0).name
    return f"{name} held NaN or an infinity" if overwritten else f"an infinity meets another value in {name}"
