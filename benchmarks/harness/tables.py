"""Markdown tables, and the line above them that describes the machine."""

import platform
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path

from harness.processes import CommandFailed, output_of, xent
from peers import streaming


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    processor = facts.get("model name", platform.machine())
    # Virtual machines often give no more than the maker's name.
    if "cpu family" in facts:
        processor += f" (family {facts['cpu family']}, model {facts['model']})"
    core = xent("info")["backends"]["cpu"]
    if not core["available"]:
        sys.exit(core["detail"])
    return (
        f"{processor}, {streaming.THREADS} cores, "
        f"Python {platform.python_version()}, xent on {core['detail']}{at_commit()}"
    )


def at_commit() -> str:
    try:
        return f" at commit {output_of('git', 'rev-parse', '--short=7', 'HEAD').strip()}"
    except (CommandFailed, OSError):
        return ""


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
