"""Imports run downwards and in no circle, whether at the top of a file, in a function or only for types."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import xentcli

ROOT = Path(xentcli.__file__).parent
# A part may import from those below it in its stack. Parts in no stack, such as errors, import from none.
STACKS = [
    ["stores.publish", "stores.io"],
    ["stores.formats", "stores.io"],
    ["__main__", "cli", "api", "ops", "engine", "stores"],
    ["__main__", "cli", "api", "ops", "options", "backends"],
]


def name_of(path):
    return ".".join(("xentcli", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")


FILES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: FILES.keys() & set(imported_by(path)) for name, path in FILES.items()}


def is_in(module, part):
    return f"{module}.".startswith(f"xentcli.{part}.")


def points_up(importer, imported):
    parts = [module.removeprefix("xentcli.").partition(".")[0] for module in (importer, imported)]
    for stack in STACKS:
        upper, lower = ([n for n, part in enumerate(stack) if is_in(m, part)] for m in (importer, imported))
        if upper and lower:
            return upper > lower
    is_stacked = any(parts[1] in stack for stack in STACKS)
    return is_stacked and importer != "xentcli" and parts[0] != parts[1]


def test_there_is_no_circle():
    assert sum(map(len, IMPORTS.values())) > len(IMPORTS)
    try:
        TopologicalSorter(IMPORTS).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_import_points_upwards_or_sideways():
    assert points_up("xentcli.stores.io.locks", "xentcli.stores.publish")
    assert points_up("xentcli.backends.cpu", "xentcli.stores.boxes")
    assert [
        (name, other) for name, others in IMPORTS.items() for other in others if points_up(name, other)
    ] == []
