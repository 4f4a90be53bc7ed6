"""`xent loss --head-backprop` against the loss alone, with and without room for the gradient."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import reference
from harness.checks import check_layout, load, spread
from harness.job import Job
from harness.on_disk import by_xent, on_disk
from harness.processes import Summary
from harness.race import Race
from harness.rows import Bench, row
from ops.heads import BAND_ROWS, PLAIN_LOSS, check_loss, plain_loss


@cache
def exact_sums(hidden: Path, head: Path, labels: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some classes, their gradient, and the sums of its terms' sizes."""
    states, weights, tokens = load(hidden).astype(np.float64), load(head).astype(np.float64), load(labels)
    classes, cuts = np.union1d(spread(len(weights)), tokens[:16]), range(BAND_ROWS, len(tokens), BAND_ROWS)
    bands = zip(np.split(states, cuts), np.split(tokens, cuts), strict=True)
    of_logits = np.concatenate([reference.gradient(band @ weights.T, y)[:, classes] for band, y in bands])
    return classes, of_logits.T @ states, np.abs(of_logits).T @ np.abs(states)


def check_gradient(job: Job, summary: Summary) -> None:
    """The bound allows for the rounding of float32 logits, which are near -100 in this model."""
    check_loss(job, summary)
    (hidden, labels), actual = job.inputs, load(job.outputs["head_backprop"])
    check_layout(actual, load(job.options["head"]))
    classes, expected, sizes = exact_sums(hidden, job.options["head"], labels)
    assert (np.abs(actual[classes] - expected) <= 1e-3 * sizes).all()


def against_the_loss(title: str, options: dict[str, str], bench: Bench) -> Race:
    loss = plain_loss(bench, title)
    loss = replace(loss, options=loss.options | options)
    job = replace(loss, check=check_gradient, outputs={"head_backprop": bench.out / "gradient.npy"})
    return on_disk(bench, job, (PLAIN_LOSS,), others={PLAIN_LOSS: by_xent(loss)}, floor=False)


row("head-gradient")(partial(against_the_loss, "loss with the head's gradient", {}))
row("head-gradient-streamed")(
    partial(against_the_loss, "the same under --memory 128MiB", {"memory": "128MiB"})
)
