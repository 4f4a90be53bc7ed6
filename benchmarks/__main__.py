"""Run one of the benchmarks: `python benchmarks NAME [OPTIONS]`. Each has a --help."""

import os
import sys
from importlib import import_module

from harness.processes import CommandFailed

BENCHMARKS = {
    "speed": "harness.speed",
    "accuracy": "backends.accuracy",
    "conditions": "backends.conditions",
    "costs": "engine.costs",
    "gil": "engine.gil",
    "gpu": "gpu.steps",
    "journal": "engine.journal",
    "kills": "engine.kills",
    "scale": "engine.scale",
}

if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
    sys.exit(f"{__doc__}\nNAME is one of {', '.join(BENCHMARKS)}.")
# Where these are set, they hold the peers' OpenBLAS to slower kernels than it would choose.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
name = sys.argv.pop(1)
sys.argv[0] = f"benchmarks {name}"
try:
    sys.exit(import_module(BENCHMARKS[name]).main())
except CommandFailed as failure:
    sys.exit(str(failure))
