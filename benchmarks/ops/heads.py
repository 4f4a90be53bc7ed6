"""`xent loss --head`, as a whole process."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import check_layout, check_mean, load, spread
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary, script
from harness.race import Contender, Race, Target
from harness.rows import Bench, row
from inputs import hidden_states, language_model

PRODUCT, PLAIN_LOSS = "float32 product alone", "xent loss --head"
BAND_ROWS = 256


@cache
def exact_losses(hidden: Path, head: Path, labels: Path) -> np.ndarray:
    weights, cuts = load(head).astype(np.float64), range(BAND_ROWS, len(load(labels)), BAND_ROWS)
    bands = zip(np.split(load(hidden), cuts), np.split(load(labels), cuts), strict=True)
    return np.concatenate([reference.losses(band.astype(np.float64) @ weights.T, y) for band, y in bands])


def check_loss(job: Job, summary: Summary) -> None:
    (hidden, labels), head = job.inputs, job.options["head"]
    counted = load(job.options["mask"]) if "mask" in job.options else slice(None)
    check_mean(summary["loss_mean"], exact_losses(hidden, head, labels)[counted].mean())
    if "backprop" in job.outputs:
        actual, weights, rows = load(job.outputs["backprop"]), load(head), spread(len(load(labels)))
        check_layout(actual, load(hidden))
        gradient = reference.gradient(load(hidden)[rows].astype(np.float64) @ weights.T, load(labels)[rows])
        errors = np.abs(actual[rows] - gradient @ weights).max(axis=1)
        assert (errors <= 1e-3 * (np.abs(gradient) @ np.abs(weights)).max(axis=1)).all()


def plain_loss(bench: Bench, title: str = "loss from hidden states", **options: Path) -> Job:
    hidden, head, labels = bench.inputs(hidden_states.hidden, hidden_states.head, language_model.labels)
    outputs = {"backprop": options.pop("backprop")} if "backprop" in options else {}
    return Job(title, "loss", (hidden, labels), check_loss, outputs, {"head": head, **options})


def without_xent(way: str, *paths: Path) -> Summary:
    return script(way, *paths, module="peers.heads")


def bare_product(bench: Bench) -> dict[str, Contender]:
    paths = bench.inputs(hidden_states.hidden, hidden_states.head)
    return {PRODUCT: Contender(partial(without_xent, "product", *paths), None)}


@row("head")
def float32(bench: Bench) -> Race:
    job, others = plain_loss(bench), bare_product(bench)
    targets = [Target("times faster", 0.9, (PRODUCT,))]
    if "torch" in bench.peers:
        run = partial(without_xent, "torch_loss", job.inputs[0], job.options["head"], job.inputs[1])
        others["torch"] = Contender(run, partial(check_loss, job), is_peer=True)
        targets.append(Target("times faster", 1.4))
    return on_disk(bench, job, *targets, others=others, floor=False)


@row("head-masked")
def masked(bench: Bench) -> Race:
    job = plain_loss(bench, "the same, half masked", mask=hidden_states.half_mask(bench.scale))
    others = {PLAIN_LOSS: by_xent(plain_loss(bench))}
    return on_disk(bench, job, Target("times faster", 1.7, (PLAIN_LOSS,)), others=others, floor=False)


@row("head-backprop")
def backprop(bench: Bench) -> Race:
    job = plain_loss(bench, "the same with backprop", backprop=bench.out / "backprop.npy")
    others = {PLAIN_LOSS: by_xent(plain_loss(bench))}
    return on_disk(bench, job, Target("times as long", 3.2, (PLAIN_LOSS,)), others=others, floor=False)


@row("head-bfloat16")
def bfloat16(bench: Bench) -> Race:
    """It gains only with the onednn extra, on a processor with AVX-512 BF16 or AMX."""
    wanted = (hidden_states.hidden_bfloat16, hidden_states.head_bfloat16, language_model.labels)
    hidden, head, labels = bench.inputs(*wanted)
    job = Job("the same in bfloat16", "loss", (hidden, labels), check_loss, options={"head": head})
    return on_disk(
        bench, job, Target("times faster", 1.5, (PRODUCT,)), others=bare_product(bench), floor=False
    )
