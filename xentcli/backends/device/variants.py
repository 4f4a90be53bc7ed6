"""The builds of the row kernel.

A *general* build takes its options at run time. A *hot* build has some fields of the argument pinned to
constants, so the compiler drops all that the call does not use. Both give the same bits.
"""

from pathlib import Path
from typing import NamedTuple

from xentcli.backends import generate, schema
from xentcli.backends.device.adapter import Device
from xentcli.backends.device.call import ARRAYS, FIELD_NAMES, TYPED, Call, call_struct, values_of
from xentcli.backends.device.program import CHUNK, SOURCES, defines, element_macros, text_of
from xentcli.backends.device.totals import count_macros
from xentcli.dtypes import FLOAT64, DType

SHARED = Path(schema.__file__).parent
ROW_FILES = (
    *(SHARED / name for name in ("formulas.h", "divergences.h", "merging.h")),
    *(
        SOURCES / f"{name}.h"
        for name in (
            "team",
            "stage",
            "inputs",
            "distribution",
            "reduce",
            "compare",
            "results",
            "emit",
            "rows",
        )
    ),
)

# On fewer values than this, the general build takes little longer than any launch does.
HOT_VALUES = 1 << 18
# What a hot build pins: the fields that choose among its paths...
CHOICES = frozenset(
    {"steps", "threads", "lanes", "lane_bits", "aligned", "stages_inputs", "stages_output", "ignores_label"}
    | {"k.has", "k.strided", "k.log", "k.divergence", *(f"{name}_type" for name in TYPED)}
)
# ...and these, where they have the value that switches them off...
SWITCHED_OFF = dict.fromkeys((*ARRAYS, "tile_offset", "unstaged", "k.softcap", "k.z_loss"), 0) | {"inner": 1}
SWITCHED_OFF |= dict.fromkeys(("logits_seats", "logits_bias", "other_seats", "other_bias"), 0)
# ...and the width of rows this short, whose last chunk would otherwise be much of the work.
PINNED_WIDTH = 4 * CHUNK


class Variant(NamedTuple):
    real: DType
    # Names of the argument's fields, as C spells them, and their values.
    pinned: tuple[tuple[str, int], ...] = ()
    # Most jobs need none but the first, and their general build is quicker to make without the others.
    has_all_divergences: bool = False

    @property
    def kernel(self) -> str:
        return "rows"

    @property
    def name(self) -> str:
        return f"{self.kernel}-{self.real.name}-{'hot' if self.pinned else 'general'}"

    def source(self, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str:
        macros = element_macros(self.real) | {
            "MIN_GROUPS": 2 if self.pinned and self.real != FLOAT64 else 1,
            "INLINED_IF_HOT": "DEVICE" if self.pinned else "OUTLINED",
        }
        fixed = self.pinned if self.has_all_divergences else (*self.pinned, ("k.divergence", 0))
        pins = "".join(f"    call.{name} = {value};\n" for name, value in fixed)
        return "".join(
            (
                defines(macros, warp, max_threads, has_float64),
                count_macros(),
                generate.lists(),
                *map(text_of, (SOURCES / prelude, SOURCES / "elements.h", SOURCES / "arithmetic.h")),
                generate.structs(),
                call_struct(),
                f"DEVICE Call pinned(Call call) {{\n{pins}    return call;\n}}\n",
                *map(text_of, ROW_FILES),
            )
        )


def pins_of(call: Call) -> tuple[tuple[str, int], ...]:
    choices = CHOICES | {"width", "tile_width"} if call.tile_width <= PINNED_WIDTH else CHOICES
    values = zip(FIELD_NAMES, values_of(call), strict=True)
    return tuple(
        (name, int(value)) for name, value in values if name in choices or SWITCHED_OFF.get(name) == value
    )


def variant_for(device: Device, call: Call, real: DType) -> Variant:
    hot = device.specialises and call.rows * call.width >= HOT_VALUES
    return Variant(real, pins_of(call) if hot else (), bool(call.constants["divergence"]))
