"""What further outputs and statistics cost, over the plain loss on the same logits."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import RELATIVE, check_mean, load, spread
from harness.job import Job
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from inputs import language_model, synthetic
from numpy.testing import assert_allclose, assert_array_equal
from ops.loss import against_plain_loss

BINS = 15


@cache
def exact_rows(logits_path: Path, labels_path: Path, axis: int) -> tuple[np.ndarray, ...]:
    """Each row's label, loss and argmax."""
    logits, labels = np.moveaxis(load(logits_path), axis, -1), load(labels_path).ravel()
    logits = logits.reshape(len(labels), -1)
    predicted = reference.for_every_row(lambda block: block.astype(np.float32).argmax(axis=1), logits)
    return labels, reference.for_every_row(reference.losses, logits, labels), predicted


def check_plain(job: Job, summary: Summary) -> None:
    check_mean(summary["loss_mean"], exact_rows(*job.inputs, job.options.get("axis", -1))[1].mean())


def check_further_outputs(job: Job, summary: Summary) -> None:
    labels, losses, predicted = exact_rows(*job.inputs, -1)
    written = {name: load(path) for name, path in job.options["write"].items()}
    logits, rows = load(job.inputs[0]).reshape(len(labels), -1), spread(len(labels))
    log_p = reference.log_softmax(logits[rows])
    assert_allclose(written["entropy"].ravel()[rows], -(np.exp(log_p) * log_p).sum(axis=1), rtol=RELATIVE)
    order = np.argsort(-logits[rows], axis=1, kind="stable")
    assert_array_equal(written["rank"].ravel()[rows], (order == labels[rows, None]).argmax(axis=1))
    sums = written["sequence_sum"]
    assert_allclose(sums, losses.reshape(len(sums), -1).sum(axis=1), rtol=RELATIVE)
    confidence = np.exp(-reference.for_every_row(reference.losses, logits, predicted))
    gaps = np.bincount(np.ceil(BINS * confidence).astype(int), (predicted == labels) - confidence)
    assert_allclose(summary["ece"], np.abs(gaps).sum() / len(labels), rtol=10 * RELATIVE)


def check_per_class(job: Job, summary: Summary) -> None:
    labels, losses, predicted = exact_rows(*job.inputs, 0)
    rows, matches = np.bincount(labels), np.bincount(labels[labels == predicted])
    found = {key: [entry[key] for entry in summary["per_class"]] for key in ("dice", "loss_mean")}
    assert_allclose(found["dice"], 2 * matches / (rows + np.bincount(predicted)), rtol=1e-12)
    assert_allclose(found["loss_mean"], np.bincount(labels, losses) / rows, rtol=RELATIVE)


@row("further-outputs")
def further_outputs(bench: Bench) -> Race:
    inputs = bench.inputs(language_model.sequence_logits, language_model.sequence_labels)
    plain = Job("loss with entropy, rank, sequence sums and calibration", "loss", inputs, check_plain)
    write = {name: bench.out / f"{name}.npy" for name in ("entropy", "rank", "sequence_sum")}
    job = replace(plain, check=check_further_outputs, options={"write": write, "calibration": True})
    return against_plain_loss(bench, job, plain)


@row("per-class")
def per_class(bench: Bench) -> Race:
    inputs = bench.inputs(synthetic.volume, synthetic.volume_labels)
    plain = Job("loss with --per-class, class-first volume", "loss", inputs, check_plain, options={"axis": 0})
    job = replace(plain, check=check_per_class, options={"axis": 0, "per_class": True})
    return against_plain_loss(bench, job, plain)
