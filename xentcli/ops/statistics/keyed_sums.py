"""Counts and exact sums by key, which are the same bits however the rows were cut into bands."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.exact_sums import COUNT, Key, joined_keys, rounded_sums, with_carries
from xentcli.dtypes import INT64, Array
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.statistics.statistic import Statistic

# With more keys than this for each row of a band, only the keys that occur get a line of its table.
MOST_KEYS_PER_ROW = 0.25
ALWAYS_DENSE_KEYS = 256
# One line of a band's table, with the copies that merging makes.
LINE_BYTES = 1024
# Once this share of all keys, or this many, have occurred, a line for every key is cheaper to add to.
MOST_SPARSE_SHARE, MOST_SPARSE_KEYS = 1 / 32, 1 << 17
LINES_AT_ONCE = 1 << 14


class KeyedSums(NamedTuple):
    # Keys are from 0 to `size - 1`.
    size: int
    # Ascending, without repeats; None if the table has a line for every key.
    keys: Array | None
    # A line for each key, as `Backend.sum_by_key` gives it.
    table: Array

    @classmethod
    def of(cls, band: Band, keys: Sequence[Key], values: Array | None = None) -> "KeyedSums":
        """Keys and values are as `Backend.sum_by_key` takes them."""
        size = prod(key.size for key in keys)
        if size <= max(ALWAYS_DENSE_KEYS, band.rows * MOST_KEYS_PER_ROW):
            table = band.backend.sum_by_key(keys, values)
            occurring = np.flatnonzero(table[:, COUNT])
            return cls(size, occurring, table[occurring])
        occurring, lines = np.unique(joined_keys(keys, band.rows), return_inverse=True)
        table = band.backend.sum_by_key([Key(lines, len(occurring))], values)
        return cls(size, occurring[occurring >= 0], table[occurring >= 0])

    def plus(self, other: "KeyedSums") -> "KeyedSums":
        """A table that has a line for every key is changed in place, so that no copy of it is ever made."""
        size, added = max(self.size, other.size), other.occurring()
        if self.keys is not None and len(self.keys) < min(size * MOST_SPARSE_SHARE, MOST_SPARSE_KEYS):
            keys = np.union1d(self.keys, added)
            return KeyedSums(size, keys, with_carries(self.lines(keys) + other.lines(keys)))
        table = self.table
        if self.keys is not None:
            # Counts alone take half the room for as long as they fit, which a confusion matrix needs.
            is_small = table.shape[1] == 1 and table.max(initial=0) < 2**32
            table = np.zeros((size, table.shape[1]), np.uint32 if is_small else INT64)
            table[self.keys] = self.table
        sums = with_carries(table[added] + other.lines(added))
        table = table.astype(INT64, copy=False) if sums[:, COUNT].max(initial=0) >= 2**32 else table
        table[added] = sums
        return KeyedSums(size, None, table)

    def occurring(self) -> Array:
        return np.flatnonzero(self.table[:, COUNT]) if self.keys is None else self.keys

    def lines(self, keys: Array) -> Array:
        """Returns the table's lines for these keys, with zeros where a key never occurred."""
        if self.keys is None:
            return self.table[keys].astype(INT64, copy=False)
        lines, places = np.zeros((len(keys), self.table.shape[1]), INT64), self.keys.searchsorted(keys)
        is_known = self.keys.searchsorted(keys, "right") > places
        lines[is_known] = self.table[places[is_known]]
        return lines

    def at(self, *keys: Array) -> tuple[Array, Array]:
        """Returns the counts and float64 sums at those keys, added up over the arrays of keys."""
        counts, sums = np.zeros(len(keys[0]), INT64), np.zeros(len(keys[0]))
        for start, stop in spans((0, len(sums)), LINES_AT_ONCE):
            lines = np.sum([self.lines(each[start:stop]) for each in keys], axis=0)
            counts[start:stop], sums[start:stop] = lines[:, COUNT], rounded_sums(lines)
        return counts, sums

    def total(self) -> float:
        return float(rounded_sums(self.table.sum(axis=0, keepdims=True))[0])


class Summing(Statistic[dict[str, KeyedSums]]):
    """A statistic whose value is some sums by key, each under a name."""

    # The memory for the keys and terms that are made for each row.
    row_bytes = 48
