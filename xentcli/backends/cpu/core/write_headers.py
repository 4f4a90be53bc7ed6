"""Writes the schema as C headers for the core. CMake runs it as `write_headers.py DIRECTORY`."""

import sys
from pathlib import Path
from string import ascii_lowercase
from types import ModuleType

# The packages' own __init__ files import NumPy, which a build does not have.
for name, folder in (("xentcli", Path(__file__).parents[3]), ("xentcli.backends", Path(__file__).parents[2])):
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [str(folder)]

from xentcli.backends import generate, schema  # noqa: E402


def type_mask(types: tuple[str, ...]) -> int:
    """Sets a bit for each type. The mask 0 means "real", the dtype of the arithmetic."""
    return sum(1 << schema.TYPES.index(name) for name in types if name != "real")


def core_lists() -> str:
    operands = [
        (name, length if length == "1" else f"call.{length}", type_mask(types), int(written))
        for name, (length, types, written) in schema.OPERANDS.items()
    ]
    inputs = [[name] for name, member in schema.STRUCTS["Row"].items() if member.kept is None]
    reduced = [
        (path.removeprefix("row->"), needs.value)
        for path, (_, needs) in schema.state().items()
        if "row->" in path
    ]
    sizes = [str(int(name.lstrip(ascii_lowercase)) // 8) for name in schema.TYPES]
    return (
        generate.each("OPERAND", operands)
        + generate.each("ROW_INPUT", inputs)
        + generate.each("REDUCED", reduced)
        + f"#define CLASS_TYPES {type_mask(schema.CLASS_TYPES)}\n"
        + f"#define TYPE_SIZES {', '.join(sizes)}\n"
        + f"#define TYPE_NAMES {', '.join(schema.TYPES)}\n"
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "schema_lists.h").write_text("#pragma once\n" + generate.lists() + core_lists())
    (folder / "schema_structs.h").write_text(generate.structs())
