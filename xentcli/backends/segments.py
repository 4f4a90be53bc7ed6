"""Sums over segments, which are consecutive rows such as those of a sequence, in NumPy.

A table has a float64 column for each segment. Its first line counts the rows that are not ignored. Then each
term has two: its sum over those rows, and the sum of its squared distances from their mean.
"""

import numpy as np

from xentcli.dtypes import FLOAT64, Array


@np.errstate(all="ignore")
def joined_segments(table: Array, ends: Array) -> Array:
    """Joins neighbouring segments of a table. `ends` has the column at which each joined segment ends."""
    lengths = np.diff(ends, prepend=0)
    joined = np.add.reduceat(table, ends - lengths, axis=1)
    means = np.repeat(joined[1::2] / joined[0], lengths, axis=1)
    between = np.where(table[0] > 0, table[0] * (table[1::2] / table[0] - means) ** 2, 0)
    joined[2::2] += np.add.reduceat(between, ends - lengths, axis=1)
    return joined


def segment_table(terms: Array, live: Array, ends: Array) -> Array:
    """Builds the table from `terms`, which is `(terms, rows)`."""
    single = np.zeros((1 + 2 * len(terms), len(live)), FLOAT64)
    single[0], single[1::2] = live, np.where(live, terms, 0)
    return joined_segments(single, ends)
