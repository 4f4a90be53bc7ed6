"""Time xent against its peers and against the floor: a bare read, or a synced copy, of the same bytes.

    python benchmarks speed                                everything
    python benchmarks speed loss update --peers numpy      some rows, one peer
    python benchmarks speed memory-gradient --peers        xent and the floor alone
    python benchmarks speed --alone --against VENV         xent beside the build installed in VENV

Tables go to stdout, as Markdown. The exit status is 1 if a result is wrong.
"""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from harness.arguments import argument_parser, select
from harness.builds import ForeignBuild
from harness.files import DATA, Scale, scratch_folder
from harness.race import DIRECT_FLOOR, FLOOR, OTHER_BUILD, XENT, Outcome, Race, run_race
from harness.rows import Bench, all_rows
from harness.tables import describe_machine, milliseconds, print_table, versions

# Each peer, and the module that it needs.
PEERS = {
    "numpy": "numpy",
    "numpy-direct": "numpy",
    "torch": "torch",
    "torch-compile": "torch",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "zarr-python": "zarr",
    "dask": "dask",
    "scikit-learn": "sklearn",
}


def ratio_lines(outcome: Outcome) -> Iterator[tuple[str, ...]]:
    medians = outcome.medians
    if XENT not in medians:
        yield outcome.title, "**wrong**", *[""] * 5
        return
    ours, floors = medians[XENT], [medians[name] for name in (FLOOR, DIRECT_FLOOR) if name in medians]
    share = f"{min(floors) / ours:.0%}" if floors else ""
    rate = f"{outcome.operations / ours / 1e9:.0f}" if outcome.operations else ""
    groups = ([name for name in names or outcome.peers if name in medians] for names in outcome.rivals)
    rivals = [min(names, key=medians.__getitem__) for names in groups if names]
    for rival in rivals:
        theirs, over = medians[rival], outcome.over(rival)
        ratio = f"{theirs / ours:.2f}x as fast" if ours <= theirs else f"{ours / theirs:.2f}x as long"
        yield outcome.title, milliseconds(ours), rival, over + milliseconds(theirs), over + ratio, share, rate
    if not rivals:
        yield outcome.title, milliseconds(ours), "", "", "", share, rate


def print_medians(outcomes: list[Outcome]) -> None:
    def cell(outcome: Outcome, name: str) -> str:
        if name not in outcome.samples:
            return "**wrong**" if name in outcome.wrong else ""
        dropped = len(outcome.samples[name]) < max(map(len, outcome.samples.values()))
        return outcome.over(name) + milliseconds(outcome.medians[name]) + " †" * dropped

    def others(outcome: Outcome) -> str:
        """Contenders that few rows have would each add an almost empty column."""
        names = [name for name in (*outcome.samples, *outcome.wrong) if name not in columns]
        return "; ".join(f"{name}: {cell(outcome, name)}" for name in names)

    present = {name for outcome in outcomes for name in (*outcome.samples, *outcome.wrong)}
    columns = [name for name in (XENT, OTHER_BUILD, FLOOR, DIRECT_FLOOR, *PEERS) if name in present]
    lines = [(each.title, *(cell(each, name) for name in columns), others(each)) for each in outcomes]
    print_table(("Median, ms", *columns, "Others"), lines)
    if any("†" in text for line in lines for text in line):
        print("\n† Fewer runs, since it was far behind the fastest peer.")


def print_builds(outcomes: list[Outcome]) -> None:
    """The ratio is the median over the turns, as the two runs of one turn meet the same conditions."""
    lines = []
    for outcome in outcomes:
        if {XENT, OTHER_BUILD} <= outcome.samples.keys():
            turns = zip(outcome.samples[XENT], outcome.samples[OTHER_BUILD], strict=True)
            ratios = [ours / theirs for ours, theirs in turns]
            times = (milliseconds(outcome.medians[name]) for name in (XENT, OTHER_BUILD))
            ratio, extremes = median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            lines.append((outcome.title, *times, f"{ratio:.2f}x", extremes))
    times = ("xent, ms", "The other build, ms", "Time over the other's", "In single turns")
    print_table(("Work", *times), lines)


def with_other_build(race: Race, theirs: Race, build: ForeignBuild) -> Race:
    """The race with the other build's xent next to ours, unless it cannot do this work."""
    contender = replace(theirs.contenders[XENT], context=build.in_place_of_ours)
    theirs.prepare()
    try:
        contender.timed_run()
    except Exception as error:  # Any: the other build has exception classes of its own.
        print(f"{race.title}: left out for the other build: {error}", file=sys.stderr)
        return race
    pair = {XENT: race.contenders[XENT], OTHER_BUILD: contender}
    return replace(race, contenders=pair | race.contenders)


def log(name: str, outcome: Outcome, seconds: float) -> None:
    spreads = (
        f"{who} {milliseconds(outcome.medians[who])} ({milliseconds(min(runs))} to {milliseconds(max(runs))})"
        for who, runs in outcome.samples.items()
    )
    print(f"{name}, {seconds:.0f} s: {'; '.join(spreads)}", file=sys.stderr)


def main() -> int:
    rows = all_rows()
    parser = argument_parser(__doc__, repeats=5, rows=list(rows))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="(default: all)")
    parser.add_argument("--against", type=Path, metavar="VENV", help="time the xent installed there too")
    parser.add_argument("--alone", action="store_true", help="time xent only: no peer and no floor")
    options = parser.parse_args()
    names = select(parser, options.rows, list(rows))
    other_build = options.against and ForeignBuild(options.against)
    peers = [peer for peer in options.peers if find_spec(PEERS[peer]) and not options.alone]
    # Kept with the data, so that torch.compile is always timed with its code already built.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(DATA / "inductor"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(f"{describe_machine()}. {versions('numpy', *(PEERS[peer] for peer in peers))}.")
    if absent := [peer for peer in options.peers if not find_spec(PEERS[peer])]:
        print(f"\nNot installed, so left out: {', '.join(absent)}.")

    outcomes = []
    for name in names:
        start = time.perf_counter()
        with scratch_folder() as out:
            bench = Bench(Scale(options.small), out, tuple(peers))
            race = rows[name](bench)
            if options.alone:
                race = replace(race, contenders={XENT: race.contenders[XENT]}, rivals=(), slow_peers={})
            if other_build:
                theirs = rows[name](replace(bench, peers=(), build=other_build))
                race = with_other_build(race, theirs, other_build)
            outcomes.append(run_race(race, options.repeats))
        log(name, outcomes[-1], time.perf_counter() - start)

    header = ("Work", "xent, ms", "Against", "Its ms", "Ratio", "Share of the floor", "GFLOP/s")
    if not options.alone:
        print_table(header, dict.fromkeys(line for outcome in outcomes for line in ratio_lines(outcome)))
    print_medians(outcomes)
    if other_build:
        print_builds(outcomes)
    return int(any(outcome.wrong for outcome in outcomes))
