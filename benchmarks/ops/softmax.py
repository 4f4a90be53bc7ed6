"""`xent softmax`, as a whole process."""

import numpy as np
from harness import reference
from harness.checks import (
    RELATIVE,
    SAMPLED_ROWS,
    check_layout,
    load,
    spread,
)
from harness.job import Job
from harness.on_disk import against_peers
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from inputs import language_model, synthetic
from numpy.testing import assert_allclose, assert_array_equal
from ops.loss import against_plain_loss, plain_loss

TOP_K = 20


def check_softmax(job: Job, summary: Summary) -> None:
    logits, actual = load(job.inputs[0]), load(job.outputs["output"])
    if "top_k" in job.options:
        rows = spread(len(logits))
        classes = np.argsort(-logits[rows], axis=1, kind="stable")[:, : job.options["top_k"]]
        assert_array_equal(load(job.outputs["indices"])[rows], classes)
        wanted = np.take_along_axis(reference.softmax(logits[rows]), classes, axis=1)
        assert_allclose(actual[rows], wanted, rtol=RELATIVE)
        return
    check_layout(actual, logits)
    if job.options.get("axis") == 0:
        logits, actual = (volume.reshape(len(volume), -1).T for volume in (logits, actual))
    # Short rows are cheap, and there must be some in every chunk.
    rows = spread(len(logits), max(SAMPLED_ROWS, 1_000_003 // logits.shape[1]))
    least = 2.0**-24 if actual.dtype == np.float16 else 1e-30
    assert_allclose(actual[rows], reference.softmax(logits[rows]), rtol=RELATIVE, atol=least)


@row("softmax")
def softmax(bench: Bench) -> Race:
    inputs, outputs = bench.inputs(language_model.logits), {"output": bench.out / "output.npy"}
    job = Job("softmax", "softmax", inputs, check_softmax, outputs, writes_everything=True)
    return against_peers(bench, job, "softmax")


@row("volume")
def volume(bench: Bench) -> Race:
    title = "softmax, class-first float16 Zarr volume"
    inputs, outputs = bench.inputs(synthetic.volume), {"output": bench.out / "output.zarr"}
    job = Job(title, "softmax", inputs, check_softmax, outputs, {"axis": 0}, writes_everything=True)
    return against_peers(bench, job, "volume")


@row("top-k")
def top_k(bench: Bench) -> Race:
    inputs = bench.inputs(language_model.logits)
    outputs = {"output": bench.out / "output.npy", "indices": bench.out / "indices.npy"}
    job = Job(f"softmax, top {TOP_K}", "softmax", inputs, check_softmax, outputs, {"top_k": TOP_K})
    return against_plain_loss(bench, job, plain_loss(bench))
