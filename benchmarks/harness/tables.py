"""Markdown tables, and the line above them that describes the machine."""

import platform
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path

from harness.processes import xent
from peers import streaming


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    core = xent("info")["backends"]["cpu"]
    if not core["available"]:
        sys.exit(core["detail"])
    return (
        f"{next(models, platform.machine())}, {streaming.THREADS} cores, "
        f"Python {platform.python_version()}, xent on {core['detail']}"
    )


def versions(*modules: str) -> str:
    owners = packages_distributions()
    return ", ".join(f"{module} {version(owners[module][0])}" for module in dict.fromkeys(modules))


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
