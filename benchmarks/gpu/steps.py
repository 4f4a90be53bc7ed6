"""Everything that needs a GPU or many cores, through the public calls and commands.

    python benchmarks gpu                       all steps, on GPU 0
    python benchmarks gpu calls --widths 50257
    python benchmarks gpu --backend sycl --small

The exit status is 1 if a step fails or cannot run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from gpu import calls, heads, stored
from harness.processes import ROOT, xent
from harness.tables import describe_machine

SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")


def run_tests(options: argparse.Namespace) -> bool:
    workers = ("-n", str(min(12, len(os.sched_getaffinity(0)))))
    selection = ("--cuda", "gpu") if options.backend == "cuda" else ("-k", options.backend)
    command = (sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *selection)
    return subprocess.run(command, cwd=ROOT).returncode == 0


def run_sanitizer(options: argparse.Namespace) -> bool:
    cases = (sys.executable, str(Path(__file__).with_name("cases.py")), options.backend)
    if options.backend != "cuda":
        print("compute-sanitizer is for CUDA only, so its cases run without it.")
        return subprocess.run(cases).returncode == 0
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not sanitizer:
        print("compute-sanitizer is not on PATH; it comes with the CUDA toolkit.")
        return False
    # Libraries probe the driver with calls that are meant to fail.
    flags = ("--error-exitcode=1", "--report-api-errors=no", "--print-limit=5")
    runs = [subprocess.Popen((sanitizer, f"--tool={tool}", *flags, *cases)) for tool in SANITIZERS]
    return {run.wait() for run in runs} == {0}


STEPS = {
    "tests": run_tests,
    "sanitizer": run_sanitizer,
    "calls": calls.report,
    "heads": heads.report,
    "file": stored.report_file,
    "threads": stored.report_threads,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--backend", choices=("cuda", "sycl"), default="cuda")
    parser.add_argument("--widths", type=int, nargs="+", default=calls.WIDTHS, help="classes, for calls")
    parser.add_argument("--folder", type=Path, help="for the files (default: /dev/shm)", default="/dev/shm")
    parser.add_argument("--small", action="store_true", help="tiny inputs, to check that the steps run")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown step {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    backend = xent("info")["backends"][options.backend]
    if not backend["available"] and options.steps != ["threads"]:
        sys.exit(backend["detail"])
    print(f"{describe_machine()}; {options.backend} device {backend['detail']}")
    failed = []
    for step in options.steps or STEPS:
        print(f"\n## {step}\n")
        start = time.monotonic()
        failed += [] if STEPS[step](options) else [step]
        print(f"\nThis step took {time.monotonic() - start:.0f} s.")
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
