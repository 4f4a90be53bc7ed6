"""`xent compare`, as a whole process."""

from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import (
    RELATIVE,
    check_mean,
    load,
    spread,
)
from harness.files import Scale, stored
from harness.job import Job
from harness.processes import Summary, xent
from harness.race import Race
from harness.rows import Bench, row
from inputs import language_model
from numpy.testing import assert_allclose
from ops.loss import against_plain_loss, loss_job, plain_loss


def check_compare(job: Job, summary: Summary) -> None:
    original, candidate, actual = map(load, (*job.inputs, job.outputs["output"]))
    rows = spread(len(original))
    wanted = reference.divergences(original[rows], candidate[rows])
    assert_allclose(actual[rows], wanted, rtol=RELATIVE, atol=1e-9)
    check_mean(summary["kl_mean"], actual.mean(dtype=np.float64))


@row("compare")
def compare(bench: Bench) -> Race:
    inputs = bench.inputs(language_model.logits, language_model.logits_int8)
    job = Job("compare with int8 weights", "compare", inputs, check_compare, {"output": bench.out / "kl.npy"})
    return against_plain_loss(bench, job, plain_loss(bench))


@stored("top_20")
def top_20(path: Path, scale: Scale) -> None:
    outputs = ("-o", path / "values.npy", "--indices", path / "indices.npy")
    xent("softmax", language_model.logits(scale), "--top-k=20", "--log", *outputs)


def check_against_top_k(job: Job, summary: Summary) -> None:
    log_p, candidate, actual = map(load, (*job.inputs, job.outputs["output"]))
    rows = spread(len(log_p))
    classes, log_p = load(job.options["reference_indices"])[rows], log_p[rows].astype(np.float64)
    log_q = reference.log_softmax(candidate[rows])
    listed = (np.exp(log_p) * (log_p - np.take_along_axis(log_q, classes, axis=1))).sum(axis=1)
    np.put_along_axis(log_q, classes, -np.inf, axis=1)
    tail_p, tail_q = np.maximum(1 - np.exp(log_p).sum(axis=1), 1e-300), np.exp(log_q).sum(axis=1)
    assert_allclose(actual[rows], listed + tail_p * np.log(tail_p / tail_q), rtol=RELATIVE, atol=1e-6)
    check_mean(summary["kl_mean"], actual.mean(dtype=np.float64))


@row("against-top-k")
def against_top_k(bench: Bench) -> Race:
    listed, candidate = bench.inputs(top_20, language_model.logits_int8)
    inputs, outputs = (listed / "values.npy", candidate), {"output": bench.out / "kl.npy"}
    options = {"reference_indices": listed / "indices.npy"}
    job = Job("compare against a top 20", "compare", inputs, check_against_top_k, outputs, options)
    plain = loss_job("loss", candidate, language_model.labels(bench.scale))
    return against_plain_loss(bench, job, plain)
