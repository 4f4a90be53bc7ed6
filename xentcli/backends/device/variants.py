"""The builds of the kernel source. Rare options are run-time branches, so there are few."""

from pathlib import Path
from typing import NamedTuple

from xentcli.backends.device.call import OPS, TYPES, declarations
from xentcli.dtypes import FLOAT32, FLOAT64, DType

SOURCES = Path(__file__).parent / "kernels"
FILES = {
    "rows": ("elements.h", "team.h", "distribution.h", "reduce.h", "emit.h", "rows.h"),
    "totals": ("totals.h",),
}
HOT_TYPES = ("float16", "bfloat16", "float32")


class Variant(NamedTuple):
    kernel: str
    real: DType
    op: str = ""
    # A hot variant: every tile has this dtype, labels are sparse, and there is no softcap,
    # smoothing or --from-probs. It gives the same bits as the general one, with fewer registers.
    dtype: str = ""

    @property
    def name(self) -> str:
        return "-".join(
            filter(None, (self.op or self.kernel, self.real.name, self.dtype and f"hot-{self.dtype}"))
        )

    def source(self, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str:
        return source_of(self, prelude, warp, max_threads, has_float64)


def all_variants() -> list[Variant]:
    variants = []
    for real in (FLOAT32, FLOAT64):
        variants += [Variant(kernel, real) for kernel in ("totals",)]
        variants += [Variant("rows", real, op) for op in OPS]
    return variants + [Variant("rows", FLOAT32, op, dtype) for op in OPS for dtype in HOT_TYPES]


def source_of(variant: Variant, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str:
    settings = {
        "real": "double" if variant.real == FLOAT64 else "float",
        "REAL_TYPE": variant.real.name.upper(),
        "HAS_FLOAT64": int(has_float64),
        "widest": "double" if has_float64 else "float",
        "OP": variant.op.upper(),
        "GENERAL": int(not variant.dtype),
        "TYPE_OF(tile)": TYPES.index(variant.dtype) if variant.dtype else "call.tile##_type",
        "WARP": warp,
        "MAX_THREADS": max_threads,
        "MIN_GROUPS": 2 if variant.dtype and variant.op != "compare" else 1,
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    first, *rest = (
        f'#line 1 "{name}"\n{(SOURCES / name).read_text()}' for name in (prelude, *FILES[variant.kernel])
    )
    return "".join((defines, first, declarations(), *rest))
