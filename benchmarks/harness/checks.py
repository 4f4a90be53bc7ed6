"""Whether a contender did the job. Totals cover every row; of large outputs, a spread of rows is read.

The tolerances admit any honest float32 result: accuracy.py is what measures accuracy.
"""

import filecmp
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import zarr
from harness import reference
from harness.files import files_of
from numpy.testing import assert_allclose

SAMPLED_ROWS = 97
# A plain float32 sum over 50,257 classes is off by up to 3e-4.
RELATIVE = 1e-3


def load(path: Path) -> np.ndarray:
    if path.suffix == ".zarr":
        return zarr.open_array(path, mode="r")[...]
    values = np.asarray(np.load(path, mmap_mode="r"))
    return values.view(ml_dtypes.bfloat16) if values.dtype.kind == "V" else values


def spread(length: int, count: int = SAMPLED_ROWS) -> np.ndarray:
    """With the first and the last, where a block is likeliest to be lost."""
    return np.linspace(0, length - 1, count).round().astype(int)


def check_layout(actual: np.ndarray, like: np.ndarray) -> None:
    if (actual.shape, actual.dtype) != (like.shape, like.dtype):
        raise AssertionError(f"{actual.shape} {actual.dtype} in place of {like.shape} {like.dtype}")


def mean_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(reference.for_every_row(reference.losses, logits, labels).mean())


@cache
def stored_mean_loss(logits: Path, labels: Path) -> float:
    return mean_loss(load(logits), load(labels))


def check_mean(actual: float, expected: float) -> None:
    assert_allclose(actual, expected, rtol=RELATIVE / 10, equal_nan=False)


def check_gradient(actual: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> None:
    check_layout(actual, logits)
    rows = spread(len(logits))
    # Peers take 1 from the label's probability, and that cancels: compare the probabilities.
    one_hot = np.arange(logits.shape[1]) == labels[rows, None]
    wanted = reference.softmax(logits[rows])
    assert_allclose((actual[rows] + one_hot)[one_hot], wanted[one_hot], rtol=RELATIVE, atol=1e-6)
    assert_allclose(actual[rows][~one_hot], wanted[~one_hot], rtol=RELATIVE, atol=1e-30)


def check_copy(source: Path, target: Path) -> None:
    for original, copy in zip(files_of(source), files_of(target), strict=True):
        if not filecmp.cmp(original, copy, shallow=False):
            raise AssertionError(f"{copy} differs from {original}")
