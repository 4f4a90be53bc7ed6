"""`xent compare` of four candidates from hidden states, beside one of them alone."""

from functools import cache
from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import load
from harness.files import Input, Scale, stored
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from inputs import hidden_states

ONE = "xent compare, one candidate"
# The float64 products of every row would take minutes, so the worst rows and their values are checked.
WORST = 8


def rounded_states(bits: int) -> Input:
    @stored(f"hidden_{bits}_bits.npy")
    def write(path: Path, scale: Scale) -> None:
        states = np.load(hidden_states.hidden(scale))
        step = np.abs(states).max(axis=0) / (2 ** (bits - 1) - 1)
        np.save(path, np.round(states / step) * step)

    return write


@cache
def exact_divergences(full: Path, rounded: Path, head: Path, rows: tuple[int, ...]) -> np.ndarray:
    weights = load(head).astype(np.float64)
    return reference.divergences(*(load(each)[list(rows)] @ weights.T for each in (full, rounded)))


def check_candidates(job: Job, summary: Summary) -> None:
    full, *candidates = job.inputs
    for candidate, figures in zip(candidates, summary.get("candidates", [summary]), strict=True):
        rows, values = zip(*((each["index"][0], each["kl"]) for each in figures["worst"]), strict=True)
        expected = exact_divergences(full, candidate, job.options["head"], rows)
        np.testing.assert_allclose(values, expected, rtol=1e-2)
        assert 0 < figures["kl_mean"] < min(values)


@row("candidates")
def candidates(bench: Bench) -> Race:
    head, *states = bench.inputs(hidden_states.head, hidden_states.hidden, *map(rounded_states, (7, 6, 5, 4)))
    title, options = "compare four candidates from hidden states", {"head": head, "worst": WORST}
    four, one = (Job(title, "compare", tuple(states[:n]), check_candidates, options=options) for n in (5, 2))
    return on_disk(bench, four, (ONE,), others={ONE: by_xent(one)}, floor=False)
