"""Everything that needs a device, in one command: tests, compute-sanitizer and speed.

    python benchmarks/gpu.py                      all steps on GPU 0
    python benchmarks/gpu.py kernels --widths 50257
    python benchmarks/gpu.py --backend sycl       what can run without an NVIDIA GPU

The exit status is 1 if a test or the sanitizer fails, or could not run. Speeds are only reported.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from gpu_speed import Memory, report_file, report_kernels  # noqa: E402

from xentcli.backends import open_backend  # noqa: E402
from xentcli.errors import XentError  # noqa: E402

STEPS = ("tests", "sanitizer", "kernels", "file")
WIDTHS = (10, 1000, 32_000, 50_257, 131_072)
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")


def succeeds(*command: str) -> bool:
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def run_tests(backend: str) -> bool:
    return succeeds(
        sys.executable, "-m", "pytest", "-q", "tests/conformance", "tests/backends/device", "-k", backend
    )


def run_sanitizer(backend: str) -> bool:
    cases = (sys.executable, "benchmarks/gpu_cases.py", backend)
    if backend != "cuda":
        print("compute-sanitizer is for CUDA only; running its cases without it")
        return succeeds(*cases)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not sanitizer:
        print("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
        return False
    # Libraries probe the driver with calls that are meant to fail.
    options = ("--error-exitcode=1", "--report-api-errors=no")
    passed = [succeeds(sanitizer, f"--tool={tool}", *options, *cases) for tool in SANITIZERS]
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--backend", choices=("cuda", "sycl"), default="cuda")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument(
        "--mib", type=int, help="size of the logits (default: up to 4096 on cuda, 32 on sycl)"
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown step {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    try:
        backend = open_backend(options.backend)
    except XentError as error:
        print(error, file=sys.stderr)
        return 1
    memory = Memory(options.backend)
    nbytes = options.mib << 20 if options.mib else memory.default_bytes
    failed = []
    for step in options.steps or STEPS:
        print(f"\n## {step}: {options.backend} on {backend.device}\n")
        if step == "kernels":
            report_kernels(backend, memory, options.widths, nbytes)
        elif step == "file":
            report_file(options.backend, memory, nbytes)
        elif not (run_tests if step == "tests" else run_sanitizer)(options.backend):
            failed.append(step)
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
