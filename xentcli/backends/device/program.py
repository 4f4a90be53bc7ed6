"""A kernel's source, and its argument: the struct `Call`, whose layout is parsed from that source."""

import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from xentcli.backends import generate, schema
from xentcli.dtypes import FLOAT32, FLOAT64, DType, dtype_name

FOLDERS = Path(__file__).parent / "kernels", Path(schema.__file__).parent
# The arrays of the row kernel, and those of them whose dtype can vary.
ARRAYS = (*schema.OPERANDS, *schema.COLUMNS, "class_weights")
TYPED_ARRAYS = (
    *(name for name, operand in schema.OPERANDS.items() if len(operand.types) > 1),
    *(name for name, column in schema.COLUMNS.items() if column.dtype == "int32"),
)
GENERATED: dict[str, Callable[[], str]] = {
    "schema_lists.h": generate.lists,
    "schema_structs.h": generate.structs,
    "schema_arrays.h": lambda: (
        f"u64 {', '.join(ARRAYS)};\nint {', '.join(f'{name}_type' for name in TYPED_ARRAYS)};\n"
    ),
}
# Values that a thread loads at a time: 16 bytes of a 16-bit type.
CHUNK = 8
C_REALS = {FLOAT32: "float", FLOAT64: "double"}
C_TYPES = {
    "u64": ctypes.c_uint64,
    "i64": ctypes.c_int64,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


@cache
def _text_of(name: str) -> str:
    """Returns a header with its includes pasted in, since a device's compiler cannot open files."""
    paths = (folder / name for folder in FOLDERS)
    text = GENERATED[name]() if name in GENERATED else next(filter(Path.exists, paths)).read_text()
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), 1):
        included = re.fullmatch(r'#include "(.+)"', line)
        lines.append(f'{_text_of(included[1])}#line {number + 1} "{name}"' if included else line)
    return "\n".join(lines) + "\n"


def _structure(source: str, name: str, real: DType) -> Any:
    """Parses a C struct into a ctypes class. Its members must be numbers or other such structs."""
    (body,) = re.findall(rf"typedef struct {{([^{{}}]*)}} {name};", source)
    fields = []
    for c_type, members in re.findall(r"^ *(\w+) ([\w, ]+);", body, re.MULTILINE):
        kind = C_TYPES.get(C_REALS[real] if c_type == "real" else c_type) or _structure(source, c_type, real)
        fields += [(member, kind) for member in members.split(", ")]
    # Without slots, a misspelt member would be set and never reach the kernel.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@dataclass(eq=False)
class Program:
    # Names the kernel and its file.
    kernel: str
    real: DType
    macros: dict[str, object]

    @cached_property
    def new_call(self) -> Any:
        """Makes the kernel's argument, with 0 in the members that it is not given."""
        return _structure(_text_of(f"{self.kernel}.h"), "Call", self.real)

    def source(self, prelude: str, warp: int, max_threads: int, has_float64: bool) -> str:
        macros = {name.upper(): code for code, name in enumerate(schema.TYPES)} | {
            "real": C_REALS[self.real],
            "REAL_TYPE": self.real.name.upper(),
            "widest": "double" if has_float64 else "float",
            "HAS_FLOAT64": int(has_float64),
            "CHUNK": CHUNK,
            "WARP": warp,
            "MAX_THREADS": max_threads,
            "MIN_GROUPS": 1,
            **self.macros,
        }
        defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return defines + _text_of(prelude) + _text_of(f"{self.kernel}.h")


@cache
def program(kernel: str, real: DType = FLOAT32, **macros: object) -> Program:
    """Equal arguments give the same object, which a device builds once."""
    return Program(kernel, real, macros)


@cache
def type_members(struct: type, name: str, dtype: DType) -> tuple[tuple[str, int], ...]:
    """Returns the values of NAME_type, NAME_kind and NAME_size for a dtype, where the struct has them."""
    # Bool has no code. Only the kernel for integers meets it, and that ignores the type.
    code = schema.TYPES.index(dtype_name(dtype)) if dtype_name(dtype) in schema.TYPES else 0
    codes = {"type": code, "kind": ord(dtype.kind), "size": dtype.itemsize}
    return tuple((f"{name}_{key}", code) for key, code in codes.items() if hasattr(struct, f"{name}_{key}"))
