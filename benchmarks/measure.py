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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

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


def argument_parser(description: str | None, repeats: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny inputs, only to see that it runs")
    if repeats:
        parser.add_argument("--repeats", type=int, default=repeats, help=f"timed runs (default: {repeats})")
    return parser


def data_folder(small: bool) -> Path:
    return ROOT / "benchmarks" / "data" / ("small" if small else "")


def existing_data(small: bool) -> Path:
    if not (data_folder(small) / "logits.npy").exists():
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
    # From the repository's root, -m would import the sources in place of the installed package.
    done = subprocess.run(
        words, env=os.environ | environment, cwd=ROOT / "benchmarks", capture_output=True, text=True
    )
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


def alternate(
    runs: Mapping[Any, Callable[[], object]], repeats: int, prepare: Callable[[], object]
) -> dict[Any, float]:
    """Median seconds. Taking turns spreads the machine's drift over all of them."""
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            prepare()
            samples[name].append(timed(run)[0])
    return {name: median(seconds) for name, seconds in samples.items()}


def files_of(*paths: Path) -> list[Path]:
    return [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def evict(*paths: Path) -> None:
    """Drop the files from the page cache, which keeps dirty pages unless they are synced first."""
    for path in files_of(*paths):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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
        f"{next(models, platform.machine())}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, xent on {core['detail']}"
    )


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
