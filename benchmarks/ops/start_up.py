"""Jobs so small that their time is that of starting a process, or a call."""

import sys

import numpy as np
from harness.checks import check_mean, mean_loss
from harness.on_disk import by_xent
from harness.processes import ROOT, output_of
from harness.race import XENT, Contender, Race
from harness.rows import Bench, row
from inputs.synthetic import normal
from ops.loss import loss_job

IMPORTS = "import numpy, click"
CALLS = 1000


@row("start-up")
def start_up(bench: Bench) -> Race:
    job = loss_job("loss on the sample", ROOT / "sample_data/logits.npy", ROOT / "sample_data/labels.npy")
    contenders = {
        XENT: by_xent(job, python=bench.build.python),
        IMPORTS: Contender(lambda: output_of(sys.executable, "-c", IMPORTS), None),
    }
    return Race(job.title, contenders, ((IMPORTS,),), prepare=lambda: None)


@row("tiny-calls")
def tiny_calls(bench: Bench) -> Race:
    logits, labels = normal((8, 10), 3, seed=0), np.arange(8)

    def run() -> list[float]:
        return [bench.build.call("loss", logits, labels).loss_mean for _ in range(CALLS)]

    contender = Contender(run, lambda means: check_mean(means[-1], mean_loss(logits, labels)))
    return Race(f"{CALLS} calls of loss on 8 x 10 values", {XENT: contender}, (), prepare=lambda: None)
