"""The builds of the row kernel.

A *general* build takes its options at run time. A *hot* build has some members of its argument pinned to
constants, so the compiler drops all that the call does not use. Both give the same bits.
"""

from enum import IntFlag, auto
from functools import cache
from operator import attrgetter
from typing import Any

from xentcli.backends.device.adapter import Device
from xentcli.backends.device.program import ARRAYS, CHUNK, TYPED_ARRAYS, Program, program
from xentcli.backends.device.totals import COUNT_MACROS
from xentcli.backends.protocol import RowMath, Rows, constants, ignored_label
from xentcli.dtypes import FLOAT64, DType

# On fewer values than this, the general build takes little longer than any launch does.
HOT_VALUES = 1 << 18
# A hot build pins these members, which choose among the kernel's paths.
CHOICES = (
    *("steps", "threads", "lanes", "lane_bits", "aligned", "stages_inputs", "stages_output", "ignores_label"),
    *("k.has", "k.strided", "k.log", "k.divergence", *(f"{name}_type" for name in TYPED_ARRAYS)),
)
# It pins these only when they have the value that switches them off.
SWITCHED_OFF = dict.fromkeys((*ARRAYS, "tile_offset", "unstaged", "k.softcap", "k.z_loss"), 0) | {"inner": 1}
SWITCHED_OFF |= dict.fromkeys(("logits_seats", "logits_bias", "other_seats", "other_bias"), 0)
# It pins the width of rows this short, whose last chunk would otherwise be much of the work.
PINNED_WIDTH = 4 * CHUNK


class Step(IntFlag):
    """The steps of a launch, in order. Without REDUCE, LOAD_STATE comes before COMPARE."""

    REDUCE = auto()
    COMPARE = auto()
    LOAD_STATE = auto()
    COUNT_RANK = auto()
    SAVE_STATE = auto()
    FINISH = auto()
    EMIT = auto()


@cache
def row_program(real: DType, pins: tuple[tuple[str, int], ...] = (), hot: bool = False) -> Program:
    return program(
        "rows",
        real,
        PINS=" ".join(f"known.{name} = {value};" for name, value in pins),
        MIN_GROUPS=2 if hot and real != FLOAT64 else 1,
        INLINED_IF_HOT="DEVICE" if hot else "OUTLINED",
        **{name: step.value for name, step in Step.__members__.items()},
        **COUNT_MACROS,
    )


def new_call(math: RowMath, per_row: Rows) -> Any:
    """Makes the `Call` of kernels/rows.h, still without its arrays, steps and geometry."""
    call = row_program(math.real).new_call(rows=per_row.outer * per_row.inner, inner=per_row.inner)
    call.k, call.listed = type(call.k)(**constants(math, per_row)), math.listed
    call.top_k = 0 if per_row.top_logits is None else per_row.top_logits.shape[1]
    if (ignored := ignored_label(math, per_row)) is not None:
        call.ignores_label, call.ignored_label = True, ignored
    return call


def program_for(device: Device, call: Any, real: DType) -> Program:
    if not device.specialises or call.rows * call.width < HOT_VALUES:
        # Most jobs need only KL, and the build is quicker without the other divergences.
        return row_program(real, () if call.k.divergence else (("k.divergence", 0),))
    choices = (*CHOICES, "width", "tile_width") if call.tile_width <= PINNED_WIDTH else CHOICES
    chosen = zip(choices, attrgetter(*choices)(call), strict=True)
    found = zip(SWITCHED_OFF.items(), attrgetter(*SWITCHED_OFF)(call), strict=True)
    return row_program(real, (*chosen, *(pin for pin, value in found if value == pin[1])), hot=True)
