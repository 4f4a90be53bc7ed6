"""What the benchmarks share: running and timing commands, the page cache, and printing tables."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

from peers import floor, streaming

ROOT = Path(__file__).resolve().parents[1]
XENT = (sys.executable, "-m", "xentcli")
MIB = 1 << 20
MEMORY_ALLOWANCE_MIB = 150

Summary = dict[str, Any]

# A child's ru_maxrss starts from its parent's peak, so a bare interpreter stands between them.
PEAK_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def argument_parser(
    description: str | None, repeats: int | None = None, rows: Sequence[str] = ()
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if rows:
        parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)} (default: all)")
    parser.add_argument("--small", action="store_true", help="tiny inputs, only to see that it runs")
    if repeats:
        parser.add_argument("--repeats", type=int, default=repeats, help=f"timed runs (default: {repeats})")
    return parser


def select(parser: argparse.ArgumentParser, wanted: Sequence[str], rows: Sequence[str]) -> list[str]:
    """The rows named, in their usual order. A name also stands for those that go on after a dash."""

    def matching(name: str) -> list[str]:
        found = [row for row in rows if f"{row}-".startswith(f"{name}-")]
        return found or parser.error(f"no row is called {name}; there are {', '.join(rows)}")

    chosen = {row for name in wanted for row in matching(name)}
    return [row for row in rows if row in chosen or not wanted]


def data_folder(small: bool) -> Path:
    return ROOT / "benchmarks" / "data" / ("small" if small else "")


def existing_data(small: bool) -> Path:
    # make_data.py removes its staging folder last.
    if not (data_folder(small) / "logits.npy").exists() or (data_folder(small) / "partial").exists():
        sys.exit(f"no inputs yet: run python benchmarks/make_data.py{' --small' * small}")
    return data_folder(small)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Beside the data, since the system's temporary folder may be in memory."""
    data_folder(False).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=data_folder(False)) as folder:
        yield Path(folder)


def output_of(*command: object, **environment: str) -> str:
    words = [str(word) for word in command]
    # An installed package has its bytecode; without it, every run would be timed compiling Python.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    # From the repository's root, -m would import the sources in place of the installed package.
    done = subprocess.run(words, env=variables, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def xent(*arguments: object, **environment: str) -> Summary:
    return json.loads(output_of(*XENT, *arguments, "--json", **environment))


def xent_with_peak(*arguments: object) -> tuple[Summary, float]:
    """The summary, and the peak resident memory in MiB."""
    printed = output_of(sys.executable, "-S", "-c", PEAK_LAUNCHER, *XENT, *arguments, "--json")
    summary, peak = printed.rstrip().rsplit("\n", 1)
    return json.loads(summary), int(peak) / MIB


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def files_of(*paths: Path) -> list[Path]:
    return [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def evict(*paths: Path) -> None:
    """Drop the files from the page cache, which keeps dirty pages unless they are synced first."""
    for path in files_of(*paths):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(*paths: Path) -> None:
    """Bring the files into the page cache, which a virtual machine may trim at any time."""
    floor.read(*paths)


def empty(folder: Path) -> None:
    """Remove a run's outputs, and let the disk settle so that the next run does not pay for them."""
    if any(folder.iterdir()):
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()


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


def cpu_paths() -> list[str]:
    """The instruction sets that the core can use on this processor, best first."""
    from xentcli.backends.cpu import CpuBackend

    return list(CpuBackend().usable)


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
