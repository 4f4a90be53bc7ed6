"""`xent loss`, as a whole process."""

from pathlib import Path

from harness.checks import (
    check_gradient,
    check_mean,
    load,
    stored_mean_loss,
)
from harness.job import Job
from harness.on_disk import against_peers, by_xent, on_disk
from harness.processes import Summary, script
from harness.race import Contender, Race
from harness.rows import Bench, row
from inputs import language_model, synthetic

# The contender that rows of other work on the same logits are held against.
PLAIN_LOSS = "xent loss"


def check_loss(job: Job, summary: Summary) -> None:
    check_mean(summary["loss_mean"], stored_mean_loss(*job.inputs))
    if "backprop" in job.outputs:
        check_gradient(load(job.outputs["backprop"]), *map(load, job.inputs))


def loss_job(title: str, logits: Path, labels: Path, **outputs: Path) -> Job:
    return Job(title, "loss", (logits, labels), check_loss, outputs, writes_everything="backprop" in outputs)


def plain_loss(bench: Bench) -> Job:
    return loss_job("loss, float32", *bench.inputs(language_model.logits, language_model.labels))


def against_plain_loss(bench: Bench, job: Job, plain: Job) -> Race:
    return on_disk(bench, job, (PLAIN_LOSS,), others={PLAIN_LOSS: by_xent(plain)})


@row("loss")
def float32(bench: Bench) -> Race:
    return against_peers(bench, plain_loss(bench), "loss")


@row("float16")
def float16(bench: Bench) -> Race:
    job = loss_job("loss, float16", *bench.inputs(language_model.logits_float16, language_model.labels))
    return against_peers(bench, job, "loss")


@row("zstd")
def zstd(bench: Bench) -> Race:
    job = loss_job("loss, zstd Zarr", *bench.inputs(language_model.logits_zstd, language_model.labels))
    decoding = Contender(lambda: script("floor", "decode", *job.inputs), None)
    return against_peers(bench, job, "loss", others={"decoding alone": decoding})


@row("short")
def short(bench: Bench) -> Race:
    job = loss_job("loss, 20M rows of 10", *bench.inputs(synthetic.short_logits, synthetic.short_labels))
    return against_peers(bench, job, "loss")


@row("backprop")
def backprop(bench: Bench) -> Race:
    job = loss_job("loss with backprop", *plain_loss(bench).inputs, backprop=bench.out / "backprop.npy")
    return against_peers(bench, job, "backprop")
