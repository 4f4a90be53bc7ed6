"""`xent update`, as a whole process."""

from pathlib import Path

import numpy as np
from harness.checks import (
    check_layout,
    load,
    spread,
)
from harness.job import Job
from harness.on_disk import FASTEST_FLOOR, on_disk
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from inputs import synthetic
from numpy.testing import assert_array_equal

# A power of two would make the product exact, and hide a missing rounding from the check.
SCALE = 0.1


def check_update(job: Job, summary: Summary) -> None:
    params, update, actual = map(load, (*job.inputs, job.outputs["output"]))
    check_layout(actual, params)
    at = spread(len(params), 1_000_003)
    wanted = params[at].astype(np.float32) - np.float32(job.options["scale"]) * update[at].astype(np.float32)
    assert_array_equal(actual[at].astype(np.float32), wanted.astype(params.dtype).astype(np.float32))


def update_race(bench: Bench, dtype: str, inputs: tuple[Path, ...]) -> Race:
    outputs, options = {"output": bench.out / "output.npy"}, {"op": "sub", "scale": SCALE}
    title = f"update of 1 GB, {dtype}"
    job = Job(title, "update", inputs, check_update, outputs, options, writes_everything=True)
    return on_disk(bench, job, FASTEST_FLOOR)


@row("update-float32")
def float32(bench: Bench) -> Race:
    return update_race(bench, "float32", bench.inputs(synthetic.params_float32, synthetic.update_float32))


@row("update-bfloat16")
def bfloat16(bench: Bench) -> Race:
    return update_race(bench, "bfloat16", bench.inputs(synthetic.params_bfloat16, synthetic.update_bfloat16))
