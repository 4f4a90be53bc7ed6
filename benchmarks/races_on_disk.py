"""Whole processes, from start to synced output, with their inputs in the page cache."""

import json
import sys
from functools import partial
from pathlib import Path

from checks import check_copy, check_job
from jobs import Job, all_jobs
from measure import empty, output_of, warm, xent
from peers.writing import HAS_DIRECT
from race import DIRECT_FLOOR, FLOOR, XENT, Contender, Race, Target

# The job of each in peers/streaming.py, and the least speed-up over the fastest peer.
AGAINST_PEERS = {
    "loss": ("loss", 1.5),
    "float16": ("loss", 4),
    "zstd": ("loss", 1.5),
    "short": ("loss", 3),
    "backprop": ("backprop", 1.3),
    "softmax": ("softmax", 1.3),
    "volume": ("volume", 3),
}
AGAINST_OTHERS = {
    "update-float32": Target("times faster", 0.8, (FLOOR, DIRECT_FLOOR)),
    "update-bfloat16": Target("times faster", 0.8, (FLOOR, DIRECT_FLOOR)),
    "compare": Target("times as long", 3, ("xent loss",)),
    "top-k": Target("times as long", 2, ("xent loss",)),
    "start-up": Target("ms slower", 50, ("import numpy, click",)),
}
NAMES = (*AGAINST_PEERS, *AGAINST_OTHERS)
ZARR_PEERS = ("zarr-python", "dask")


def script(*arguments: object) -> object:
    return json.loads(output_of(sys.executable, "-m", "peers", *arguments))


def by_xent(job: Job, *options: str, **environment: str) -> Contender:
    return Contender(partial(xent, *job.arguments, *options, **environment), partial(check_job, job))


def writes_everything(job: Job) -> bool:
    return bool(job.outputs) and job.command != "compare" and "top_k" not in job.options


def floors(job: Job, out: Path) -> dict[str, Contender]:
    if not writes_everything(job):
        return {FLOOR: Contender(partial(script, "floor", "read", *job.inputs), None)}
    paths = (job.inputs[0], out / "copy")
    ways = {FLOOR: "copy"} | ({DIRECT_FLOOR: "copy_direct"} if can_write_direct(job) else {})
    return {
        name: Contender(partial(script, "floor", way, *paths), lambda _: check_copy(*paths))
        for name, way in ways.items()
    }


def can_write_direct(job: Job) -> bool:
    return HAS_DIRECT and writes_everything(job) and job.inputs[0].suffix == ".npy"


def takes_part(peer: str, job: Job) -> bool:
    if peer == "numpy-direct":
        return can_write_direct(job)
    return peer not in ZARR_PEERS or job.inputs[0].suffix == ".zarr"


def race_on_disk(name: str, data: Path, out: Path, peers: list[str]) -> Race:
    jobs = all_jobs(data, out)
    job = jobs[name]
    contenders = {XENT: by_xent(job)}
    if name == "start-up":
        imports = partial(output_of, sys.executable, "-c", "import numpy, click")
        contenders["import numpy, click"] = Contender(imports, None)
    else:
        contenders |= floors(job, out)
    if name in ("compare", "top-k"):
        contenders["xent loss"] = by_xent(jobs["loss"])
    if name == "zstd":
        contenders["decoding alone"] = Contender(partial(script, "floor", "decode", *job.inputs), None)
    if name in AGAINST_PEERS:
        work, bound = AGAINST_PEERS[name]
        target = Target("times faster", bound)
        for peer in peers:
            if takes_part(peer, job):
                run = partial(script, peer, work, *job.inputs, *job.outputs.values())
                contenders[peer] = Contender(run, partial(check_job, job), is_peer=True)
    else:
        target = AGAINST_OTHERS[name]

    def prepare() -> None:
        empty(out)
        warm(*job.inputs)

    return Race(job.title, contenders, (target,), prepare)
