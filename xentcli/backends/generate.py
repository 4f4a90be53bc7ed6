"""The schema in C, for the CPU core and the devices alike. It imports only the standard library.

A list becomes a macro `EACH_...(X)` that applies X to each entry, so that a kernel treats them all
in one line.
"""

from collections.abc import Iterable

from xentcli.backends import schema


def each(name: str, entries: Iterable[Iterable[object]]) -> str:
    lines = "".join(f" \\\n    X({', '.join(map(str, entry))})" for entry in entries)
    return f"#define EACH_{name}(X){lines}\n"


def struct(name: str, members: dict[str, str]) -> str:
    lines = "".join(f"    {c_type} {member};\n" for member, c_type in members.items())
    return f"typedef struct {{\n{lines}}} {name};\n"


def lists() -> str:
    """Returns the macros, which can be included before any type is defined."""
    totals, divergences = schema.totals(), schema.DIVERGENCES.values()
    parts = [f"#define HAS_{name} {flag.value}\n" for name, flag in schema.Has.__members__.items()]
    parts += [f"#define DIVERGENCE_{own.key} {number}\n" for number, own in enumerate(divergences)]
    parts += [
        each("CHAINED_DIVERGENCE", ((own.key, own.chain) for own in divergences if own.chain)),
        each("PULLED_DIVERGENCE", ([own.key] for own in divergences if not own.chain)),
        each("COMPARED", ([name] for name in schema.STRUCTS["Compared"])),
        f"#define NO_CLASS {schema.NO_CLASS}\n",
        each("CONSTANT", ((c_type, name) for name, c_type in schema.CONSTANTS.items())),
        each("CLASS_SUM", ([name] for name in schema.CLASS_SUMS)),
        each("KEPT", ((c_type, path, needs.value) for path, (c_type, needs) in schema.state().items())),
        each("SEGMENT_SUM", ((name, needs.value) for name, needs in schema.SEGMENT_SUMS.items())),
        each("TOTAL", ([name] for name in totals)),
    ]
    for macro, dtype in (("REAL_COLUMN", "real"), ("INT_COLUMN", "int32")):
        parts.append(
            each(macro, ([name] for name, column in schema.COLUMNS.items() if column.dtype == dtype))
        )
    for macro, kind in (("ROW_SUM", "row sum"), ("ROW_COUNT", "row count")):
        parts.append(each(macro, ((name, t.needs.value) for name, t in totals.items() if t.kind == kind)))
    return "".join(parts)


def structs() -> str:
    """Returns the structs, which need the types `real`, `reals`, `ints` and `flags`."""
    declared = {
        name: {member: given.c_type for member, given in members.items()}
        for name, members in schema.STRUCTS.items()
    }
    return "".join(struct(*entry) for entry in ({"Constants": schema.CONSTANTS} | declared).items())
