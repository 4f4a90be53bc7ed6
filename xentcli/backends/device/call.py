"""The row kernel's argument, and the constants that the host and the kernels share.

Its arrays, columns and constants come from the schema. Only what says how a launch runs is declared here.
"""

import struct
from dataclasses import dataclass, field, fields
from enum import IntFlag, auto
from functools import cache
from operator import attrgetter, itemgetter
from typing import get_args

from xentcli.backends import generate, schema
from xentcli.backends.device.program import Address, Int, Long
from xentcli.dtypes import Array, DType, dtype_name

ARRAYS = (*schema.OPERANDS, *schema.COLUMNS, "class_weights")
# Those arrays whose dtype can vary.
TYPED = (
    *(name for name, operand in schema.OPERANDS.items() if len(operand.types) > 1),
    *(name for name, column in schema.COLUMNS.items() if column.dtype == "int32"),
)


class Step(IntFlag):
    """What a launch does, in this order; but to COMPARE without REDUCE it needs the state first."""

    REDUCE = auto()
    COMPARE = auto()
    LOAD_STATE = auto()
    COUNT_RANK = auto()
    SAVE_STATE = auto()
    FINISH = auto()
    EMIT = auto()


@dataclass(slots=True)
class Call:
    """Becomes a C struct, in which the entries of `addresses` and `types` are fields like the others."""

    # The values of `schema.CONSTANTS`: `call.k` in C.
    constants: dict[str, float]
    # On the device; 0 for an array that is absent.
    addresses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(ARRAYS, 0))
    # Positions in `schema.TYPES`: `call.NAME_type` in C.
    types: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TYPED, 0))

    # Of a tile that is a `ProductTile`.
    logits_seats: Address = 0
    logits_bias: Address = 0
    other_seats: Address = 0
    other_bias: Address = 0
    # What tiled rows keep between launches: the schema's state, and their values at the listed classes.
    state: Address = 0
    kept_listed: Address = 0
    # Where the rows' parts in the totals go; see totals.py.
    terms: Address = 0
    segment_terms: Address = 0
    counts: Address = 0
    # The ignored label, widened to 64 bits as the labels are; it holds if `ignores_label` is set.
    ignored_label: Address = 0
    rows: Long = 0
    inner: Long = 1
    # A launch covers `width` classes from `tile_offset` in the tile; the first is class `start`.
    tile_width: Long = 0
    tile_offset: Long = 0
    width: Int = 0
    start: Int = 0
    steps: Int = 0
    ignores_label: Int = 0
    # K, of the target's top k and of the one that is written.
    listed: Int = 0
    top_k: Int = 0

    # geometry.py sets the rest.
    threads: Int = 0
    lanes: Int = 1
    lane_bits: Int = 0
    # Whether every row of the tile's arrays starts at a multiple of 16 bytes.
    aligned: Int = 0
    stages_inputs: Int = 0
    stages_output: Int = 0
    # How many of a row's last classes find no room in shared memory.
    unstaged: Int = 0
    # Where in shared memory each array is staged.
    logits_room: Int = 0
    other_room: Int = 0
    output_room: Int = 0

    def point(self, name: str, address: int, array: Array | None) -> None:
        """Says where one of `ARRAYS` lies on the device."""
        self.addresses[name] = address
        if name in self.types:
            self.types[name] = 0 if array is None else type_code(array)


_OWN_FIELDS = {
    own.name: get_args(own.type)[1]
    for own in fields(Call)
    if own.name not in ("constants", "addresses", "types")
}
_C_TYPES = dict.fromkeys(ARRAYS, "u64") | _OWN_FIELDS | {f"{name}_type": "int" for name in TYPED}
_own_values, _constant_values = attrgetter(*_OWN_FIELDS), itemgetter(*schema.CONSTANTS)
# As C spells them, in the order of `values_of`.
FIELD_NAMES = (*_C_TYPES, *(f"k.{name}" for name in schema.CONSTANTS))


def values_of(call: Call) -> tuple[float, ...]:
    return (
        *call.addresses.values(),
        *_own_values(call),
        *call.types.values(),
        *_constant_values(call.constants),
    )


@cache
def _layout(real: DType) -> struct.Struct:
    codes = {"u64": "Q", "i64": "q", "int": "i", "real": real.char}
    own, constants = (
        "".join(map(codes.__getitem__, c_types.values())) for c_types in (_C_TYPES, schema.CONSTANTS)
    )
    # A count of 0 only pads, as C does before the inner struct and at the end.
    return struct.Struct(f"@{own}0{real.char}{constants}0Q")


def pack(call: Call, real: DType) -> bytes:
    return _layout(real).pack(*values_of(call))


def call_struct() -> str:
    steps = "".join(f"#define {name} {step.value}\n" for name, step in Step.__members__.items())
    return steps + generate.struct("Call", _C_TYPES | {"k": "Constants"})


@cache
def _type_code(dtype: DType) -> int:
    return schema.TYPES.index(dtype_name(dtype))


def type_code(array: Array) -> int:
    return _type_code(array.dtype)
