"""Races of whole processes, from start to synced output, with their inputs in the page cache."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from harness.checks import check_copy
from harness.files import empty, warm
from harness.job import Job
from harness.processes import script, xent
from harness.race import ALL_PEERS, DIRECT_FLOOR, FLOOR, XENT, Contender, Race, Rivals
from harness.rows import Bench
from peers.writing import HAS_DIRECT

FASTEST_FLOOR = (FLOOR, DIRECT_FLOOR)
ZARR_PEERS = ("zarr-python", "dask")


def by_xent(job: Job, *flags: str, python: str | Path = sys.executable, **environment: str) -> Contender:
    run = partial(xent, *job.arguments, *flags, python=python, **environment)
    return Contender(run, partial(job.check, job))


def floors(job: Job, out: Path) -> dict[str, Contender]:
    if not job.writes_everything:
        return {FLOOR: Contender(partial(script, "floor", "read", *job.all_inputs), None)}
    paths = (job.inputs[0], out / "copy")
    ways = {FLOOR: "copy"} | ({DIRECT_FLOOR: "copy_direct"} if can_write_direct(job) else {})
    return {
        name: Contender(partial(script, "floor", way, *paths), lambda _: check_copy(*paths))
        for name, way in ways.items()
    }


def can_write_direct(job: Job) -> bool:
    return HAS_DIRECT and job.writes_everything and job.inputs[0].suffix == ".npy"


def takes_part(peer: str, job: Job) -> bool:
    if peer == "numpy-direct":
        return can_write_direct(job)
    return job.inputs[0].suffix == ".zarr" if peer in ZARR_PEERS else peer != "scikit-learn"


def on_disk(
    bench: Bench, job: Job, *rivals: Rivals, others: Mapping[str, Contender] = {}, floor: bool = True
) -> Race:
    """xent against the floor and the other contenders. Each run finds `bench.out` empty."""

    def prepare() -> None:
        empty(bench.out)
        warm(*job.all_inputs)

    contenders = {XENT: by_xent(job, python=bench.build.python), **(floors(job, bench.out) if floor else {})}
    return Race(job.title, {**contenders, **others}, rivals, prepare, job)


def against_peers(bench: Bench, job: Job, work: str, others: Mapping[str, Contender] = {}) -> Race:
    """The same with the usual peers too, which each do `work`, a function of peers/streaming.py."""
    paths, check = (*job.inputs, *job.outputs.values()), partial(job.check, job)
    peers = {
        peer: Contender(partial(script, peer, work, *paths), check, is_peer=True)
        for peer in bench.peers
        if takes_part(peer, job)
    }
    return on_disk(bench, job, ALL_PEERS, others={**others, **peers})
