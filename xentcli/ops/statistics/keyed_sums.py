"""Counts and exact sums by key, which are the same bits however the rows were cut into bands."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.exact_sums import COUNT, Key, joined_keys, rounded_sums, with_carries
from xentcli.dtypes import Array
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Statistic

# With more keys than this for each row of a band, only the keys that occur get a line of its table.
MOST_KEYS_PER_ROW = 0.25
ALWAYS_DENSE_KEYS = 256
# One line of a table, with the copies that merging makes.
LINE_BYTES = 1024


class Run(NamedTuple):
    # Ascending, without repeats.
    keys: Array
    # A line for each key, as `Backend.sum_by_key` gives it.
    table: Array


class KeyedSums(NamedTuple):
    # Each is less than half as long as the one before, so that adding a short one copies little.
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, band: Band, keys: Sequence[Key], values: Array | None = None) -> "KeyedSums":
        """Keys and values are as `Backend.sum_by_key` takes them."""
        if prod(key.size for key in keys) <= max(ALWAYS_DENSE_KEYS, band.rows * MOST_KEYS_PER_ROW):
            table = band.backend.sum_by_key(keys, values)
            occurring = np.flatnonzero(table[:, COUNT])
            return cls((Run(occurring, table[occurring]),))
        occurring, lines = np.unique(joined_keys(keys, band.rows), return_inverse=True)
        table = band.backend.sum_by_key([Key(lines, len(occurring))], values)
        return cls((Run(occurring[occurring >= 0], table[occurring >= 0]),))

    def plus(self, other: "KeyedSums") -> "KeyedSums":
        runs = list(self.runs)
        for run in other.runs:
            while runs and len(runs[-1].keys) <= 2 * len(run.keys):
                run = _merged([runs.pop(), run])
            runs.append(run)
        return KeyedSums(tuple(runs))

    def rekeyed(self, new_key: Callable[[Array], Array]) -> "KeyedSums":
        """The sums of keys that get the same new key are added."""
        return KeyedSums((_merged([Run(new_key(run.keys), run.table) for run in self.runs]),))

    def whole(self) -> Run:
        return self.runs[0] if len(self.runs) == 1 else _merged(list(self.runs))

    def at(self, keys: Array) -> tuple[Array, Array]:
        """The counts and the float64 sums at these keys; 0 where a key never occurred."""
        own, table = self.whole()
        lines = np.zeros((len(keys), table.shape[1]), np.int64)
        _, here, there = np.intersect1d(keys, own, assume_unique=True, return_indices=True)
        lines[here] = table[there]
        return lines[:, COUNT], rounded_sums(lines)

    def total(self) -> float:
        """Over all keys."""
        return float(rounded_sums(self.whole().table.sum(axis=0, keepdims=True))[0])

    def to_json(self) -> Any:
        keys, table = self.whole()
        return {"keys": keys.tolist(), "width": table.shape[1], "table": table.ravel().tolist()}

    @classmethod
    def from_json(cls, stored: Any) -> "KeyedSums":
        table = np.array(stored["table"], np.int64).reshape(-1, stored["width"])
        return cls((Run(np.array(stored["keys"], np.int64), table),))


def _merged(runs: list[Run]) -> Run:
    keys = np.concatenate([run.keys for run in runs])
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    table = np.concatenate([run.table for run in runs])[order]
    return Run(keys[order][firsts], with_carries(np.add.reduceat(table, firsts) if len(keys) else table))


class SumsByName(dict[str, KeyedSums]):
    """Several of them, as the value of one statistic."""

    def plus(self, other: "SumsByName") -> "SumsByName":
        return SumsByName({name: sums.plus(other[name]) for name, sums in self.items()})

    def to_json(self) -> Any:
        return {name: sums.to_json() for name, sums in self.items()}

    @classmethod
    def from_json(cls, stored: Any) -> "SumsByName":
        return cls({name: KeyedSums.from_json(sums) for name, sums in stored.items()})


class Summing(Statistic[SumsByName]):
    """A statistic whose value is some sums by key."""

    # The keys and terms that are made for each row.
    row_bytes = 48

    def from_json(self, stored: Any) -> SumsByName:
        return SumsByName.from_json(stored)
