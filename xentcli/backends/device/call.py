"""The one argument that every kernel takes, and the constants that the host and kernels share."""

from dataclasses import dataclass, fields
from enum import IntFlag
from functools import cache
from operator import attrgetter
from typing import Annotated, TypeAlias, get_args

import numpy as np

from xentcli.dtypes import Array, DType

# Values that a thread loads at a time: 16 bytes of the narrowest type.
CHUNK = 8
# Entries that each sum and counter is spread over on the device.
SLOTS = 128

# Kernels know each of these by its position.
TYPES = ("float16", "bfloat16", "float32", "float64")
OPS = ("softmax", "loss", "compare")
COUNTERS = ("matches", "ignored", "nonfinite", "unnormalised", "overflowed", "nonzero", "rounded_away")
# Each total, and the field of Call that holds its per-row terms.
SUMS = {
    "value_sum": "values",
    "dense_weight_sum": "dense_weight",
    "nll_sum": "nll",
    "reference_nll_sum": "other_nll",
}


class Phase(IntFlag):
    REDUCE = 1
    EMIT = 2
    FINISH = 4
    LOAD_STATE = 8
    SAVE_STATE = 16


Address: TypeAlias = Annotated[int, "u64"]  # on the device; 0 is none
Long: TypeAlias = Annotated[int, "i64"]
Real: TypeAlias = Annotated[float, "real"]
Int: TypeAlias = Annotated[int, "int"]


@dataclass(slots=True)
class Call:
    """Becomes a C struct. Each kernel reads the fields that concern it."""

    logits: Address = 0
    other: Address = 0
    output: Address = 0
    class_weights: Address = 0
    labels: Address = 0
    weights: Address = 0
    state: Address = 0
    values: Address = 0
    dense_weight: Address = 0
    nll: Address = 0
    other_nll: Address = 0
    predicted: Address = 0
    other_predicted: Address = 0
    top_logits: Address = 0
    top_indices: Address = 0
    earlier_logits: Address = 0
    earlier_indices: Address = 0
    counters: Address = 0
    sums: Address = 0

    rows: Long = 0
    inner: Long = 1
    # A launch covers `width` classes from `tile_offset` in the tile; the first is class `start`.
    tile_width: Long = 0
    tile_offset: Long = 0

    inverse_temperature: Real = 1
    exponent_scale: Real = 1  # log2(e) / temperature
    softcap: Real = 0
    label_share: Real = 1  # 1 - E
    smoothing_share: Real = 0  # E / C
    z_loss: Real = 0
    gradient_scale: Real = 1  # over the temperature
    label_tolerance: Real = 0

    width: Int = 0
    start: Int = 0
    steps: Int = 0
    strided: Int = 0
    lanes: Int = 1
    lane_bits: Int = 0
    # Where in shared memory the group's rows are staged; 0 if they are not.
    logits_room: Int = 0
    other_room: Int = 0
    output_room: Int = 0
    logits_type: Int = 0
    other_type: Int = 0
    output_type: Int = 0
    log: Int = 0
    from_probs: Int = 0
    top_k: Int = 0


_C_TYPES = {field.name: get_args(field.type)[1] for field in fields(Call)}
_values_of = attrgetter(*_C_TYPES)


@cache
def _layout(real: DType) -> DType:
    codes = {"u64": "u8", "i64": "i8", "int": "i4", "real": real.str}
    return np.dtype([(name, codes[c_type]) for name, c_type in _C_TYPES.items()], align=True)


@np.errstate(over="ignore")
def pack(call: Call, real: DType) -> bytes:
    return np.array(_values_of(call), _layout(real)).tobytes()


def type_code(array: Array) -> int:
    """The position in TYPES."""
    dtype = array.dtype
    return 1 if dtype.kind == "V" else {2: 0, 4: 2, 8: 3}[dtype.itemsize]


def declarations() -> str:
    """All of the above, in C."""
    constants: dict[str, int] = {"CHUNK": CHUNK, "SLOTS": SLOTS, **Phase.__members__}
    for names in (TYPES, OPS, COUNTERS):
        constants |= {name.upper(): position for position, name in enumerate(names)}
    members = "".join(f"    {c_type} {name};\n" for name, c_type in _C_TYPES.items())
    defines = "".join(f"#define {name} {int(value)}\n" for name, value in constants.items())
    return f"{defines}typedef struct {{\n{members}}} Call;\n"
