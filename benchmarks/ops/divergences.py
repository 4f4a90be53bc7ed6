"""`xent compare` with each divergence other than the KL, beside the KL of the same logits."""

from functools import partial

import numpy as np
from harness import reference
from harness.checks import RELATIVE, check_mean, load, spread
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from inputs import language_model
from numpy.testing import assert_allclose
from ops.compare import check_compare

PLAIN_KL = "xent compare"


def in_float64(name: str, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    if name == "tv":
        return np.abs(np.exp(log_p) - np.exp(log_q)).sum(axis=1) / 2
    if name == "reverse-kl":
        return reference.divergences(log_q, log_p)
    log_m = np.logaddexp(log_p, log_q) - np.log(2)
    return (reference.divergences(log_p, log_m) + reference.divergences(log_q, log_m)) / 2


def check_divergence(job: Job, summary: Summary) -> None:
    original, candidate, actual = map(load, (*job.inputs, job.outputs["output"]))
    name, rows = str(job.options["divergence"]), spread(len(original))
    wanted = in_float64(name, reference.log_softmax(original[rows]), reference.log_softmax(candidate[rows]))
    assert_allclose(actual[rows], wanted, rtol=RELATIVE, atol=1e-6 if name == "tv" else 1e-9)
    check_mean(summary[f"{name.replace('-', '_')}_mean"], actual.mean(dtype=np.float64))


def against_the_kl(name: str, bench: Bench) -> Race:
    inputs = bench.inputs(language_model.logits, language_model.logits_int8)
    outputs = {"output": bench.out / "divergence.npy"}
    job = Job(f"compare, {name}", "compare", inputs, check_divergence, outputs, {"divergence": name})
    plain = Job("compare", "compare", inputs, check_compare, outputs)
    return on_disk(bench, job, (PLAIN_KL,), others={PLAIN_KL: by_xent(plain)})


for each in ("reverse-kl", "js", "tv"):
    row(each)(partial(against_the_kl, each))
