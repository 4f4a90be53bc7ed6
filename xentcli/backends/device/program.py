"""A kernel's source with the struct that it takes, which is written from a dataclass."""

import struct
from dataclasses import dataclass, fields
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeAlias, get_args

from xentcli.backends.schema import TYPES
from xentcli.dtypes import FLOAT32, FLOAT64, DType

SOURCES = Path(__file__).parent / "kernels"
# Values that a thread loads at a time: 16 bytes of a 16-bit type.
CHUNK = 8
C_REALS = {FLOAT32: "float", FLOAT64: "double"}
Macros: TypeAlias = dict[str, int | str]

Address: TypeAlias = Annotated[int, "u64"]  # on the device; 0 is none
Long: TypeAlias = Annotated[int, "i64"]
Int: TypeAlias = Annotated[int, "int"]
Float: TypeAlias = Annotated[float, "float"]
Double: TypeAlias = Annotated[float, "double"]
Real: TypeAlias = Annotated[float, "real"]  # as the program's setting "real" says
_STRUCT_CODES = {"u64": "Q", "i64": "q", "int": "i", "float": "f", "double": "d"}


class Buildable(Protocol):
    """What a device builds a kernel from. Equal ones share a build."""

    @property
    def kernel(self) -> str: ...

    @property
    def name(self) -> str: ...

    def source(self, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str: ...


def element_macros(real: DType) -> Macros:
    """What elements.h needs, for a kernel that computes in that type."""
    codes: Macros = {name.upper(): code for code, name in enumerate(TYPES)}
    return codes | {"real": C_REALS[real], "REAL_TYPE": real.name.upper(), "CHUNK": CHUNK}


def defines(own: Macros, warp: int, max_threads: int, has_float64: bool) -> str:
    """The start of a kernel's source: the macros that describe the device, and the kernel's own."""
    macros: Macros = {
        "HAS_FLOAT64": int(has_float64),
        "widest": "double" if has_float64 else "float",
        "WARP": warp,
        "MAX_THREADS": max_threads,
        "MIN_GROUPS": 1,
    }
    return "".join(f"#define {name} {value}\n" for name, value in (macros | own).items())


def text_of(path: Path) -> str:
    return f'#line 1 "{path.name}"\n{path.read_text()}'


def _c_types(argument: type) -> dict[str, str]:
    return {field.name: get_args(field.type)[1] for field in fields(argument)}


@cache
def _packer(argument: type, real: str) -> tuple[struct.Struct, Any]:
    c_types = _c_types(argument)
    codes = "".join(_STRUCT_CODES[real if c_type == "real" else c_type] for c_type in c_types.values())
    # The end is padded as C pads it.
    return struct.Struct(f"@{codes}{'0q' if set(codes) & set('Qqd') else ''}"), attrgetter(*c_types)


@dataclass(frozen=True)
class Program:
    kernel: str
    # In kernels/, after the prelude.
    files: tuple[str, ...]
    # A dataclass of the field types above. The kernel sees it as `Call call`.
    argument: type
    # Macros, as pairs of a name and a value.
    settings: tuple[tuple[str, int | str], ...] = ()

    @property
    def name(self) -> str:
        return self.kernel

    def packed(self, argument: Any) -> bytes:
        layout, values_of = _packer(self.argument, dict(self.settings).get("real"))
        return layout.pack(*values_of(argument))

    def source(self, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str:
        macros = defines(dict(self.settings), warp, max_threads, has_float64)
        members = "".join(f"    {c_type} {name};\n" for name, c_type in _c_types(self.argument).items())
        first, *rest = (text_of(SOURCES / name) for name in (prelude, *self.files))
        return "".join((macros, first, f"typedef struct {{\n{members}}} Call;\n", *rest))
