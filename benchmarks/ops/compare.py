"""`xent compare`, as a whole process."""

import numpy as np
from harness import reference
from harness.checks import (
    RELATIVE,
    check_mean,
    load,
    spread,
)
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary
from harness.race import Race, Target
from harness.rows import Bench, row
from inputs import language_model
from numpy.testing import assert_allclose
from ops.loss import PLAIN_LOSS, plain_loss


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
    others = {PLAIN_LOSS: by_xent(plain_loss(bench))}
    return on_disk(bench, job, Target("times as long", 3, (PLAIN_LOSS,)), others=others)
