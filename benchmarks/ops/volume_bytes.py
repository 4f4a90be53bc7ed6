"""`xent softmax --dtype uint8` of a class-first volume, as a whole process."""

from functools import partial

import numpy as np
from harness import reference
from harness.checks import load, spread
from harness.job import Job
from harness.on_disk import against_peers
from harness.processes import Summary, script
from harness.race import DIRECT_FLOOR, FLOOR, Contender, Race
from harness.rows import Bench, row
from inputs import synthetic
from numpy.testing import assert_allclose, assert_equal
from peers.writing import HAS_DIRECT

# Enough for there to be some in every chunk.
CHECKED_VOXELS = 250_007


def check_bytes(job: Job, summary: Summary) -> None:
    logits, actual = load(job.inputs[0]), load(job.outputs["output"])
    assert_equal((actual.shape, actual.dtype), (logits.shape, np.uint8))
    logits, actual = (volume.reshape(len(volume), -1).T for volume in (logits, actual))
    rows = spread(len(logits), CHECKED_VOXELS)
    # Half a step, and float32's error for a value that lies at a tie.
    assert_allclose(actual[rows], 255 * reference.softmax(logits[rows]), rtol=1e-5, atol=0.5)


@row("volume-uint8")
def volume_bytes(bench: Bench) -> Race:
    title = "softmax, class-first float16 Zarr volume to uint8"
    inputs, outputs = bench.inputs(synthetic.volume), {"output": bench.out / "output.zarr"}
    job = Job(title, "softmax", inputs, check_bytes, outputs, {"axis": 0, "dtype": "uint8"})
    # These take the place of the usual floor, which reads but does not write.
    ways = {FLOOR: "halve"} | ({DIRECT_FLOOR: "halve_direct"} if HAS_DIRECT else {})
    floors = {
        name: Contender(partial(script, "floor", way, inputs[0], bench.out / "half"), None)
        for name, way in ways.items()
    }
    return against_peers(bench, job, "volume_bytes", others=floors)
