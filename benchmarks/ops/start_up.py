"""A job so small that its time is that of starting the process."""

import sys

from harness.on_disk import by_xent
from harness.processes import ROOT, output_of
from harness.race import XENT, Contender, Race, Target
from harness.rows import Bench, row
from ops.loss import loss_job

IMPORTS = "import numpy, click"


@row("start-up")
def start_up(bench: Bench) -> Race:
    job = loss_job("loss on the sample", ROOT / "sample_data/logits.npy", ROOT / "sample_data/labels.npy")
    contenders = {
        XENT: by_xent(job, python=bench.build.python),
        IMPORTS: Contender(lambda: output_of(sys.executable, "-c", IMPORTS), None),
    }
    return Race(job.title, contenders, (Target("ms slower", 50, (IMPORTS,)),), prepare=lambda: None)
