"""Time xent against its peers and against the floor: a bare read, or a synced copy, of the same bytes.

    python benchmarks/speed.py                                everything
    python benchmarks/speed.py loss update --peers numpy      some rows, one peer
    python benchmarks/speed.py memory-gradient --peers        xent and the floor alone

Tables go to stdout, as Markdown. The exit status is 1 if a result is wrong; a missed target is only reported.
"""

import os
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec

import races_in_memory
import races_on_disk
from measure import (
    argument_parser,
    data_folder,
    describe_machine,
    existing_data,
    milliseconds,
    print_table,
    scratch_folder,
    select,
    verdict,
    versions,
)
from race import DIRECT_FLOOR, FLOOR, XENT, Outcome, Target, run_race

ROWS = (*races_on_disk.NAMES, *races_in_memory.NAMES)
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
}


def judge(target: Target, ours: float, theirs: float) -> tuple[str, str, str]:
    """The result, the target and the verdict."""
    if target.kind == "times faster":
        ratio = theirs / ours
        return f"{ratio:.2f}x as fast", f"at least {target.bound:g}x", verdict(ratio >= target.bound)
    if target.kind == "times as long":
        ratio = ours / theirs
        return f"{ratio:.2f}x as long", f"at most {target.bound:g}x", verdict(ratio <= target.bound)
    extra = 1000 * (ours - theirs)
    return f"{extra:+.0f} ms", f"at most +{target.bound:g} ms", verdict(extra <= target.bound)


def target_lines(outcome: Outcome) -> Iterator[tuple[str, ...]]:
    medians = outcome.medians
    if XENT not in medians:
        yield outcome.title, "**wrong**", *[""] * 6
        return
    floors = [medians[name] for name in (FLOOR, DIRECT_FLOOR) if name in medians]
    share = f"{min(floors) / medians[XENT]:.0%}" if floors else ""
    for target in outcome.targets:
        rivals = [name for name in target.against or outcome.peers if name in medians]
        judged = ("",) * 5
        if rivals:
            rival = min(rivals, key=medians.__getitem__)
            judged = (rival, milliseconds(medians[rival]), *judge(target, medians[XENT], medians[rival]))
        yield outcome.title, milliseconds(medians[XENT]), *judged, share


def print_medians(outcomes: list[Outcome]) -> None:
    def cell(outcome: Outcome, name: str) -> str:
        if name not in outcome.samples:
            return "**wrong**" if name in outcome.wrong else ""
        dropped = len(outcome.samples[name]) < max(map(len, outcome.samples.values()))
        return milliseconds(outcome.medians[name]) + " †" * dropped

    present = {name for outcome in outcomes for name in (*outcome.samples, *outcome.wrong)}
    columns = [XENT, FLOOR, DIRECT_FLOOR, "decoding alone", *PEERS, races_in_memory.AUTOGRAD]
    columns = [name for name in columns if name in present]
    lines = [(outcome.title, *(cell(outcome, name) for name in columns)) for outcome in outcomes]
    print_table(("Median, ms", *columns), lines)
    if any("†" in text for line in lines for text in line):
        print("\n† Fewer runs, since it was far behind the fastest peer.")


def log(name: str, outcome: Outcome, seconds: float) -> None:
    spreads = (
        f"{who} {milliseconds(outcome.medians[who])} ({milliseconds(min(runs))} to {milliseconds(max(runs))})"
        for who, runs in outcome.samples.items()
    )
    print(f"{name}, {seconds:.0f} s: {'; '.join(spreads)}", file=sys.stderr)


def main() -> int:
    parser = argument_parser(__doc__, repeats=5, rows=ROWS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="(default: all)")
    options = parser.parse_args()
    names, data = select(parser, options.rows, ROWS), existing_data(options.small)
    peers = [peer for peer in options.peers if find_spec(PEERS[peer])]
    # Kept with the data, so that torch.compile is always timed with its code already built.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(data_folder(False) / "inductor"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(f"{describe_machine()}. {versions('numpy', *(PEERS[peer] for peer in peers))}.")
    if absent := [peer for peer in options.peers if peer not in peers]:
        print(f"\nNot installed, so left out: {', '.join(absent)}.")

    outcomes = []
    for name in names:
        start = time.perf_counter()
        with scratch_folder() as out:
            if name in races_on_disk.NAMES:
                race = races_on_disk.race_on_disk(name, data, out, peers)
            else:
                race = races_in_memory.race_in_memory(name, options.small, peers)
            outcomes.append(run_race(race, options.repeats))
        log(name, outcomes[-1], time.perf_counter() - start)

    header = ("Work", "xent, ms", "Against", "Its ms", "Result", "Target", "Verdict", "Share of the floor")
    print_table(header, dict.fromkeys(line for outcome in outcomes for line in target_lines(outcome)))
    print_medians(outcomes)
    return int(any(outcome.wrong for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
