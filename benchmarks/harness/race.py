"""Check each contender once, then time them in turns."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from statistics import median
from subprocess import TimeoutExpired
from typing import Any

from harness.job import Job
from harness.processes import timed

XENT, OTHER_BUILD, FLOOR, DIRECT_FLOOR = "xent", "other build", "floor", "floor, direct"
# Contenders with whose fastest xent is compared. An empty tuple stands for all peers.
Rivals = tuple[str, ...]
ALL_PEERS: Rivals = ()
# A peer this many times slower than the fastest peer cannot become it, so it is not run again.
FAR_BEHIND = 2
# Short runs are noisier and cheaper: they get up to this many times the repeats, within these seconds.
MOST_EXTRA, EXTRA_WITHIN_SECONDS = 4, 5


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    # Given what `run` returned; raises AssertionError. A bare read has no result to check.
    check: Callable[[Any], None] | None
    is_peer: bool = False
    # Entered around each run, outside its time.
    context: Callable[[], AbstractContextManager[object]] = nullcontext

    def timed_run(self) -> tuple[float, Any]:
        with self.context():
            return timed(self.run)


@dataclass(frozen=True)
class SlowPeer:
    """One that runs once, after xent, and is stopped when it has taken `ratio` times as long."""

    # Given those seconds, it says whether it reached the result, or raises TimeoutExpired.
    run: Callable[[float], bool]
    ratio: float

    def timed_run(self, ours: float) -> tuple[float, bool]:
        try:
            return timed(lambda: self.run(self.ratio * ours))
        except TimeoutExpired:
            return self.ratio * ours, False


@dataclass(frozen=True)
class Race:
    title: str
    contenders: dict[str, Contender]
    rivals: tuple[Rivals, ...]
    # Untimed, before each run.
    prepare: Callable[[], object]
    # What xent does, where that is one command. Other benchmarks repeat it under other conditions.
    job: Job | None = None
    # Floating-point operations, where xent's rate of them is of interest.
    operations: int = 0
    slow_peers: dict[str, SlowPeer] = field(default_factory=dict)
    # For work that is too long to repeat as often as other rows.
    most_runs: int | None = None


@dataclass
class Outcome:
    title: str
    rivals: tuple[Rivals, ...]
    peers: list[str]
    operations: int
    samples: dict[str, list[float]] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)
    # Slow peers that had not reached the result in their time.
    unfinished: list[str] = field(default_factory=list)

    def over(self, name: str) -> str:
        return "over " * (name in self.unfinished)

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(seconds) for name, seconds in self.samples.items()}


def is_right(race: Race, name: str) -> bool:
    """This run also fills the caches of imports and compilers."""
    contender = race.contenders[name]
    race.prepare()
    _, result = contender.timed_run()
    try:
        if contender.check:
            contender.check(result)
    except AssertionError as error:
        print(f"{race.title}: {name} is wrong: {error}", file=sys.stderr)
        return False
    return True


def run_race(race: Race, repeats: int) -> Outcome:
    peers = [name for name, contender in race.contenders.items() if contender.is_peer]
    outcome = Outcome(race.title, race.rivals, peers, race.operations)
    outcome.wrong = [name for name in race.contenders if not is_right(race, name)]
    running = [name for name in race.contenders if name not in outcome.wrong]
    named = {name for names in race.rivals for name in names}
    for turn in range(race.most_runs or repeats * MOST_EXTRA):
        if turn >= repeats and sum(sum(outcome.samples[name]) for name in running) > EXTRA_WITHIN_SECONDS:
            break
        # Reversed every other turn, so that nobody always inherits the same neighbour's leftovers.
        for name in running[:: -1 if turn % 2 else 1]:
            race.prepare()
            outcome.samples.setdefault(name, []).append(race.contenders[name].timed_run()[0])
        best = {name: min(outcome.samples[name]) for name in running if name in outcome.peers}
        behind = {name for name in best if best[name] > FAR_BEHIND * min(best.values())}
        running = [name for name in running if name not in behind - named]
    for name, peer in race.slow_peers.items() if XENT in outcome.samples else ():
        race.prepare()
        seconds, has_finished = peer.timed_run(outcome.medians[XENT])
        outcome.samples[name] = [seconds]
        outcome.unfinished += [] if has_finished else [name]
    return outcome
