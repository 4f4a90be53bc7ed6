"""Running and timing commands."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# From the repository's root, -m would import the sources in place of the installed package.
WORKING_FOLDER = ROOT / "benchmarks"
XENT_COMMAND = (sys.executable, "-m", "xentcli")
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


class CommandFailed(Exception):
    pass


def output_of(
    *command: object,
    folder: Path = WORKING_FOLDER,
    may_fail: bool = False,
    seconds: float | None = None,
    **environment: str,
) -> str:
    words = [str(word) for word in command]
    # An installed package has its bytecode; without it, every run would be timed compiling Python.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    done = subprocess.run(words, env=variables, cwd=folder, capture_output=True, text=True, timeout=seconds)
    if done.returncode and not may_fail:
        raise CommandFailed(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def xent(*arguments: object, python: str | Path = sys.executable, **environment: str) -> Summary:
    return json.loads(output_of(python, "-m", "xentcli", *arguments, "--json", **environment))


def xent_with_peak(*arguments: object, **options: Any) -> tuple[Summary, float]:
    """The summary, and the peak resident memory in MiB. The options are those of `output_of`."""
    command = (sys.executable, "-S", "-c", PEAK_LAUNCHER, *XENT_COMMAND, *arguments, "--json")
    printed = output_of(*command, **options)
    summary, peak = printed.rstrip().rsplit("\n", 1)
    return json.loads(summary), int(peak) / MIB


def script(*arguments: object, module: str = "peers", **options: Any) -> Any:
    """Run a module of peers/ as a process, and return the JSON that it prints. Options are `output_of`'s."""
    return json.loads(output_of(sys.executable, "-m", module, *arguments, **options))


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result
