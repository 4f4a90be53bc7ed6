"""The time per block that a job holds the GIL, which bounds how many cores it can keep busy.

py-spy samples a process that repeats the job on one thread. Planning and publishing are counted too,
so on larger inputs the bound is higher. The table goes to stdout, as Markdown.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

from jobs import all_jobs
from measure import (
    ROOT,
    argument_parser,
    describe_machine,
    existing_data,
    print_table,
    scratch_folder,
    select,
    warm,
)

ROWS = tuple(name for name in all_jobs(Path(), Path()) if name != "start-up")
# Each sample stops the process, so a much higher rate distorts what it measures.
SAMPLES_PER_SECOND = 100
CONTROL_SECONDS, JOB_SECONDS = 2, 8
SAMPLED_PROGRAM = "import sys, gil; gil.repeat_job(*sys.argv[1:])"


def hold_the_gil() -> float:
    """A known time, which turns counts of samples into seconds even where the sampler falls behind."""
    start, end = time.process_time(), time.perf_counter() + CONTROL_SECONDS
    while time.perf_counter() < end:
        pass
    return time.process_time() - start


def repeat_job(name: str, data: str, out: str) -> None:
    import xentcli

    job = all_jobs(Path(data), Path(out))[name]
    call = getattr(xentcli, job.command)

    def run_job() -> int:
        return call(*job.inputs, **job.keywords, threads=1, overwrite=True).blocks

    # The first run's samples cannot be told from the others, so its blocks count; its imports do not.
    first = run_job()
    control = hold_the_gil()
    start, runs = time.process_time(), 0
    while time.process_time() < start + JOB_SECONDS:
        run_job()
        runs += 1
    totals = {"blocks": first, "runs": runs + 1, "seconds": (time.process_time() - start) / runs}
    Path(out, "totals.json").write_text(json.dumps(totals | {"control": control}))


def count_samples(profile: Path) -> tuple[int, Counter[str]]:
    """Those of the control, and those of the job by innermost function."""
    control, functions = 0, Counter[str]()
    for line in profile.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if "hold_the_gil" in stack:
            control += int(count)
        elif "xentcli/" in stack and "importlib._bootstrap" not in stack:
            functions[stack.rpartition(";")[2].partition(" (")[0]] += int(count)
    return control, functions


def measure_row(sampler: str, name: str, data: Path, out: Path) -> tuple[object, ...]:
    job, profile, totals_path = all_jobs(data, out)[name], out / "profile.txt", out / "totals.json"
    warm(*job.inputs)
    options = ("--gil", "--format=raw", "--full-filenames", f"--rate={SAMPLES_PER_SECOND}", "-o", profile)
    command = (sampler, "record", *options, "--", sys.executable, "-c", SAMPLED_PROGRAM, name, data, out)
    done = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    # py-spy's exit status says nothing about its child's.
    if not (totals_path.exists() and profile.exists()):
        sys.exit(f"sampling {name} failed:\n{done.stderr}")
    totals = json.loads(totals_path.read_text())
    control, functions = count_samples(profile)
    if not control or not functions:
        sys.exit(f"py-spy never saw the GIL held in {name}")
    held = functions.total() / control * totals["control"] / totals["runs"]
    top, count = functions.most_common(1)[0]
    return (
        job.title,
        f"{totals['blocks']:,}",
        f"{1e6 * totals['seconds'] / totals['blocks']:,.0f}",
        f"{1e6 * held / totals['blocks']:,.0f}",
        f"{totals['seconds'] / held:.0f}",
        functions.total(),
        f"`{top}`, {count / functions.total():.0%}",
    )


def main() -> None:
    parser = argument_parser(__doc__, rows=ROWS)
    options = parser.parse_args()
    names, data = select(parser, options.rows, ROWS), existing_data(options.small)
    sampler = shutil.which(
        "py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if not sampler:
        sys.exit("this needs py-spy: pip install --group bench")
    print(f"{describe_machine()}.")

    def line(name: str) -> tuple[object, ...]:
        with scratch_folder() as out:
            return measure_row(sampler, name, data, out)

    header = ("Work", "Blocks", "CPU µs per block", "With the GIL", "Cores it allows", "Samples", "Most in")
    print_table(header, map(line, names))


if __name__ == "__main__":
    main()
