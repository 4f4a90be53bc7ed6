"""`xent loss --head`: as a whole process, and in memory with few classes."""

import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import check_layout, check_mean, load, spread
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary, script
from harness.race import ALL_PEERS, FLOOR, XENT, Contender, Race
from harness.rows import Bench, row
from inputs import hidden_states, language_model
from ops.in_memory import SETTLE_SECONDS
from peers import floor, heads

PRODUCT, PLAIN_LOSS = "float32 product alone", "xent loss --head"
# The functions of peers/heads.py.
TORCH_WAYS = {
    "torch": "torch_loss",
    "torch, oneDNN": "torch_onednn_loss",
    "linear_cross_entropy": "torch_function",
    "linear_cross_entropy, chunked": "torch_function_chunked",
}
BAND_ROWS, FEW_CLASSES_ROWS = 256, 200_000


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


def bare_product(bench: Bench, **environment: str) -> dict[str, Contender]:
    paths = bench.inputs(hidden_states.hidden, hidden_states.head)
    return {PRODUCT: Contender(partial(script, "product", *paths, module="peers.heads", **environment), None)}


def with_rate(race: Race) -> Race:
    (rows, _), head = load(race.job.inputs[0]).shape, load(race.job.options["head"])
    return replace(race, operations=2 * rows * head.size)


@row("head-float32")
def float32(bench: Bench) -> Race:
    job, others = plain_loss(bench), bare_product(bench)
    for name, way in TORCH_WAYS.items() if "torch" in bench.peers else ():
        run = partial(script, way, job.inputs[0], job.options["head"], job.inputs[1], module="peers.heads")
        others[name] = Contender(run, partial(check_loss, job), is_peer=True)
    return with_rate(on_disk(bench, job, (PRODUCT,), ALL_PEERS, others=others, floor=False))


@row("head-avx2")
def avx2(bench: Bench) -> Race:
    """It needs an x86 processor, and a NumPy that has OpenBLAS."""
    job, others = (
        plain_loss(bench, "the same, both held to AVX2"),
        bare_product(bench, OPENBLAS_CORETYPE="Haswell"),
    )
    others[XENT] = by_xent(job, python=bench.build.python, XENT_CPU_PATH="avx2")
    return with_rate(on_disk(bench, job, (PRODUCT,), others=others, floor=False))


@row("head-masked")
def masked(bench: Bench) -> Race:
    job = plain_loss(bench, "the same, half masked", mask=hidden_states.half_mask(bench.scale))
    others = {PLAIN_LOSS: by_xent(plain_loss(bench))}
    return on_disk(bench, job, (PLAIN_LOSS,), others=others, floor=False)


@row("head-backprop")
def backprop(bench: Bench) -> Race:
    job = plain_loss(bench, "the same with backprop", backprop=bench.out / "backprop.npy")
    others = {PLAIN_LOSS: by_xent(plain_loss(bench))}
    return on_disk(bench, job, (PLAIN_LOSS,), others=others, floor=False)


@row("head-bfloat16")
def bfloat16(bench: Bench) -> Race:
    wanted = (hidden_states.hidden_bfloat16, hidden_states.head_bfloat16, language_model.labels)
    hidden, head, labels = bench.inputs(*wanted)
    job = Job("the same in bfloat16", "loss", (hidden, labels), check_loss, options={"head": head})
    return with_rate(on_disk(bench, job, (PRODUCT,), others=bare_product(bench), floor=False))


def check_some_rows(job: Job, summary: Summary) -> None:
    (hidden, labels), losses = map(load, job.inputs), load(job.outputs["output"])
    rows, tiles = spread(len(labels)), np.array_split(load(job.options["head"]), 64)
    logits = np.hstack([hidden[rows].astype(np.float64) @ tile.astype(np.float64).T for tile in tiles])
    np.testing.assert_allclose(losses[rows], reference.losses(logits, labels[rows]), rtol=1e-3)
    check_mean(summary["loss_mean"], losses.mean(dtype=np.float64))


@row("head-large")
def large(bench: Bench) -> Race:
    wanted = (hidden_states.large_hidden, hidden_states.large_labels, hidden_states.large_head)
    hidden, labels, head = bench.inputs(*wanted)
    title, outputs = "2048 x 4096 by 128,256 classes, bfloat16", {"output": bench.out / "losses.npy"}
    job = Job(title, "loss", (hidden, labels), check_some_rows, outputs, {"head": head})
    return with_rate(on_disk(bench, job, floor=False))


def few_classes(classes: int, bench: Bench) -> Race:
    """In memory: the states over and over, scored on the commonest next tokens and a class for the rest."""
    wanted = (hidden_states.hidden, hidden_states.head, language_model.labels)
    states, weights, tokens = map(load, bench.inputs(*wanted))
    commonest = np.argsort(-np.bincount(tokens, minlength=len(weights)), kind="stable")
    rows = np.arange(bench.scale.of(FEW_CLASSES_ROWS)) % len(states)
    hidden, head = states[rows], weights[commonest[:classes]]
    labels = np.minimum(np.argsort(commonest)[tokens], classes - 1)
    expected = reference.losses(states.astype(np.float64) @ head.T, labels)[rows].mean()
    labels, check = labels[rows], partial(check_mean, expected=expected)
    contenders = {
        XENT: Contender(lambda: bench.build.call("loss", hidden, labels, head=head).loss_mean, check),
        FLOOR: Contender(partial(floor.read_arrays, hidden, labels), None),
    }
    for name, way in TORCH_WAYS.items() if "torch" in bench.peers else ():
        contenders[name] = Contender(partial(getattr(heads, way), hidden, head, labels), check, is_peer=True)
    title, settle = f"200,000 x 768 by {classes} classes, in memory", partial(time.sleep, SETTLE_SECONDS)
    return Race(title, contenders, (ALL_PEERS,), settle, operations=2 * len(rows) * head.size)


for count in (10, 100):
    row(f"head-few-{count}")(partial(few_classes, count))
