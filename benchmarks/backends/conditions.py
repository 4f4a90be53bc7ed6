"""How whole processes fare on other instruction sets, on one thread, and from a cold page cache.

    python benchmarks conditions
    python benchmarks conditions loss short

Tables go to stdout, as Markdown. The exit status is 1 if a result is wrong.
"""

import sys
from functools import partial
from pathlib import Path

from backends.instruction_sets import cpu_paths
from harness.arguments import argument_parser, select
from harness.files import Scale, empty, evict, scratch_folder, warm
from harness.job import Job
from harness.on_disk import by_xent, floors
from harness.processes import script
from harness.race import FLOOR, XENT, Contender, Outcome, Race, run_race
from harness.rows import job_of
from harness.tables import describe_machine, milliseconds, print_table
from peers.streaming import THREADS

ROWS = ("loss", "float16", "zstd", "short", "backprop", "volume", "compare", "top-k")
ONE_THREAD, STREAM = "1 thread", "sequential read"


def warm_race(job: Job, out: Path, paths: list[str]) -> Race:
    contenders = {path: by_xent(job, XENT_CPU_PATH=path) for path in paths}
    contenders[ONE_THREAD] = by_xent(job, "--threads=1", XENT_CPU_PATH=paths[0])
    return Race(job.title, contenders, (), lambda: (empty(out), warm(*job.inputs)))


def cold_race(job: Job, out: Path) -> Race:
    contenders = {XENT: by_xent(job)} | floors(job, out)
    if not job.writes_everything:
        # Off a disk, either a map or plain reads may be the faster, so both are tried.
        contenders[STREAM] = Contender(partial(script, "floor", "stream", *job.inputs), None)
    return Race(job.title, contenders, (), lambda: (empty(out), evict(*job.inputs)))


def print_warm(outcomes: list[Outcome], paths: list[str]) -> None:
    def line(outcome: Outcome) -> tuple[str, ...]:
        seconds = outcome.medians
        usual = seconds[paths[0]]
        others = (*paths[1:], ONE_THREAD)
        cells = (f"{milliseconds(seconds[name])} ({seconds[name] / usual:.2f}x)" for name in others)
        return outcome.title, milliseconds(usual), *cells

    first = f"{paths[0]}, {THREADS} threads"
    print_table(("Warm cache, median ms", first, *paths[1:], ONE_THREAD), map(line, outcomes))


def print_cold(outcomes: list[Outcome]) -> None:
    def line(outcome: Outcome) -> tuple[str, ...]:
        seconds = outcome.medians
        least = min(value for name, value in seconds.items() if name != XENT)
        return outcome.title, milliseconds(seconds[XENT]), milliseconds(least), f"{least / seconds[XENT]:.0%}"

    print_table(("Cold cache, median ms", XENT, FLOOR, "Share of the floor"), map(line, outcomes))


def main() -> None:
    parser = argument_parser(__doc__, repeats=3, rows=ROWS)
    options = parser.parse_args()
    names, scale, paths = select(parser, options.rows, ROWS), Scale(options.small), cpu_paths()
    print(f"{describe_machine()}.")

    def finish(race: Race) -> Outcome:
        print(race.title, file=sys.stderr)
        outcome = run_race(race, options.repeats)
        if outcome.wrong:
            sys.exit(1)
        return outcome

    with scratch_folder() as out:
        jobs = [job_of(name, scale, out) for name in names]
        print_warm([finish(warm_race(job, out, paths)) for job in jobs], paths)
        print_cold([finish(cold_race(job, out)) for job in jobs])
