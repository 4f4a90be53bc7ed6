"""Finding out, by trying, which seats and sizes of a product give a row the same bits.

No BLAS promises the order of its sums, but that order does not depend on the values.
"""

import numpy as np

from xentcli.dtypes import Array, narrow

DISTINCT_COLUMNS = 13


def _noise(shape: tuple[int, ...], seed: float) -> Array:
    """Numbers of many sizes and both signs, with no pattern that matters here."""
    angles = (np.arange(np.prod(shape)).reshape(shape) + seed) ** 2
    return np.sin(angles) * 2.0 ** (6 * np.cos(3 * angles))


def fill_factors(left: Array, right: Array) -> None:
    """Equal rows on the left, and terms that cancel in pairs.

    What is left of each sum is its rounding errors, which another order would change.
    """
    pairs = len(right) // 2
    partners = np.argsort(_noise((pairs,), 0.1))
    row, columns = np.zeros(len(right)), np.zeros((len(right), DISTINCT_COLUMNS))
    row[:pairs], columns[:pairs] = _noise((pairs,), 0.2), _noise((pairs, DISTINCT_COLUMNS), 0.3)
    row[pairs : 2 * pairs], columns[pairs : 2 * pairs] = row[partners], -columns[partners]
    _bits(left)[...] = _bits(narrow(row, left.dtype))
    columns = _bits(narrow(columns, right.dtype))
    for start in range(0, right.shape[1], DISTINCT_COLUMNS):
        part = _bits(right)[:, start : start + DISTINCT_COLUMNS]
        part[...] = columns[:, : part.shape[1]]


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def fingerprints(product: Array) -> Array:
    """A number for each row, equal for rows of equal bits."""
    return _bits(product).sum(axis=1, dtype=np.uint64)


def period_of(prints: Array, candidates: tuple[int, ...]) -> int:
    """After how many seats the fingerprints repeat; all of them, if no candidate fits."""
    return next((step for step in candidates if np.array_equal(prints[step:], prints[:-step])), len(prints))
