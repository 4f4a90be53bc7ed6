"""The time per block that a job holds the GIL, which bounds how many cores it can keep busy.

gil_clock.c times every hold, in a process that repeats the job with --threads 1. Blocks run on worker
threads; planning and publishing run on the main one. Each job runs with its usual blocks, and with the
larger ones of a 64-core machine. The table goes to stdout, as Markdown.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness.arguments import argument_parser, select
from harness.files import Scale, scratch_folder, warm
from harness.processes import output_of
from harness.rows import job_of
from harness.tables import describe_machine, print_table

ROWS = (
    *("loss", "float16", "zstd", "short", "backprop", "softmax", "volume"),
    *("update-float32", "update-bfloat16", "compare", "top-k"),
)
CLOCK_SOURCE = Path(__file__).with_name("gil_clock.c")
CONTROL_SECONDS = 0.2
MANY_THREADS, MEMORY_PER_THREAD = 64, "512MiB"
CLOCKED_PROGRAM = "import sys; from engine import gil; gil.repeat_job(*sys.argv[1:])"


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def repeat_job(name: str, small: str, out: str, repeats: str, threads: str) -> None:
    import xentcli
    from xentcli.engine import plan

    # One thread then plans blocks as that many would.
    plan.THREADS_AT_PREFERRED_SIZE /= int(threads)
    clock = ctypes.CDLL(None)
    clock.seconds_held.restype = ctypes.c_double
    clock.start_clock()

    def clocked(work: Callable[[], object]) -> list[float]:
        """Processor time, and the time with the GIL on worker threads and on this one."""
        before = time.process_time(), clock.seconds_held(0), clock.seconds_held(1)
        work()
        after = time.process_time(), clock.seconds_held(0), clock.seconds_held(1)
        return [end - start for start, end in zip(before, after, strict=True)]

    spinning, sleeping = (clocked(partial(work, CONTROL_SECONDS))[2] for work in (spin, time.sleep))
    if spinning < CONTROL_SECONDS or sleeping > CONTROL_SECONDS / 100:
        sys.exit("gil_clock.c does not see this interpreter's GIL")
    job = job_of(name, Scale(small == "True"), Path(out))
    options = {"threads": 1, "memory": MEMORY_PER_THREAD, "overwrite": True}
    run_job = partial(getattr(xentcli, job.command), *job.inputs, **job.keywords, **options)
    # The first run pays for imports.
    blocks = run_job().blocks
    runs = [clocked(run_job) for _ in range(int(repeats))]
    print(json.dumps([blocks, *map(median, zip(*runs, strict=True))]))


def measure_row(library: Path, name: str, scale: Scale, repeats: int) -> tuple[object, ...]:
    with scratch_folder() as out:
        job = job_of(name, scale, out)
        warm(*job.inputs)
        cells = [job.title]
        for threads in (1, MANY_THREADS):
            command = (sys.executable, "-c", CLOCKED_PROGRAM, name, scale.small, out, repeats, threads)
            blocks, busy, held, outside = json.loads(output_of(*command, LD_PRELOAD=str(library)))
            cells += [f"{1000 * held / blocks:.1f} of {1000 * busy / blocks:.0f}", f"{busy / held:.0f}"]
    return *cells, f"{1000 * outside:.0f}"


def main() -> None:
    parser = argument_parser(__doc__, repeats=5, rows=ROWS)
    options = parser.parse_args()
    names, scale = select(parser, options.rows, ROWS), Scale(options.small)
    print(f"{describe_machine()}.")
    with scratch_folder() as build:
        library = build / "gil_clock.so"
        output_of("cc", "-O2", "-shared", "-fPIC", CLOCK_SOURCE, "-o", library, "-ldl")
        lines = [measure_row(library, name, scale, options.repeats) for name in names]
    usual = ("Usual block, ms with the GIL", "Cores it allows")
    print_table(("Work", *usual, f"Block for {MANY_THREADS} threads", usual[1], "Outside blocks, ms"), lines)
