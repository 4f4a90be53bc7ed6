"""What blocks contribute to a summary. Its size does not grow with the number of rows."""

from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.dtypes import Array

# A float32's top 16 bits name its bin, which is under 0.8 % wide.
BIN_SHIFT = 16


def _sum_by_key(table: Array) -> Array:
    """Rows of `(key, amounts...)`, with those of one small whole key added up."""
    keys = table[:, 0].astype(np.intp)
    present = np.flatnonzero(np.bincount(keys))
    return np.column_stack([present, *(np.bincount(keys, column)[present] for column in table.T[1:])])


class Spread(NamedTuple):
    """The distribution of the values of the rows that count."""

    rows: int
    mean: float
    squares: float  # about the mean
    peak: float
    # Rows of (bin, count).
    bins: Array

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Array) -> "Spread":
        wide = values.astype(np.float64)
        mean = wide.mean()
        wide -= mean
        counts = np.bincount(np.fmax(values.astype(np.float32), 0).view(np.uint32) << 1 >> BIN_SHIFT + 1)
        present = np.flatnonzero(counts)
        bins = np.column_stack([present, counts[present]]).astype(np.float64)
        return cls(
            len(values), float(mean), float(np.square(wide, out=wide).sum()), float(values.max()), bins
        )

    def plus(self, other: "Spread") -> "Spread":
        rows, gap = self.rows + other.rows, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.rows * other.rows / rows
        peak, bins = float(np.maximum(self.peak, other.peak)), _sum_by_key(np.vstack([self.bins, other.bins]))
        return Spread(rows, self.mean + gap * other.rows / rows, squares, peak, bins)

    @property
    def centres(self) -> Array:
        bits = self.bins[:, 0].astype(np.uint32) << BIN_SHIFT
        edge = bits.view(np.float32)
        centre = (bits | 1 << BIN_SHIFT - 1).view(np.float32)
        return np.fmin(np.where((edge == 0) | np.isinf(edge), edge, centre).astype(np.float64), self.peak)

    def quantile(self, share: float) -> float:
        """Between the two nearest rows, as NumPy's default is."""
        if np.isnan(self.peak):
            return self.peak
        rank, fraction = divmod(share * (self.rows - 1), 1)
        ranks = [rank, min(rank + 1, self.rows - 1)]
        low, high = self.centres[np.searchsorted(self.bins[:, 1].cumsum(), ranks, "right")].tolist()
        return float(low + fraction * (high - low) if fraction and high != low else low)


def highest(values: Array, count: int) -> Array:
    """Where the highest are, in no order. NaN is highest of all, and ties go to the earlier."""
    if len(values) <= count:
        return np.arange(len(values))
    threshold = np.partition(values, -count)[-count]
    if np.isnan(threshold):
        return np.flatnonzero(np.isnan(values))[:count]
    above = np.flatnonzero(~(values <= threshold))
    return np.concatenate([above, np.flatnonzero(values == threshold)[: count - len(above)]])


class Worst(NamedTuple):
    most: int
    # Rows of (value, piece, flat position in the piece, first class, second class).
    table: Array

    def plus(self, other: "Worst") -> "Worst":
        return Worst(self.most, np.vstack([self.table, other.table])).ranked()

    def ranked(self) -> "Worst":
        value, piece, position = self.table.T[:3]
        return Worst(
            self.most, self.table[np.lexsort((position, piece, -value, ~np.isnan(value)))[: self.most]]
        )


def _stored_totals(stored: dict[str, float]) -> Totals:
    """In older journals of compare, `nll_sum` is the reference's and `other_nll_sum` the candidate's."""
    stored = dict(stored)
    if candidate := stored.pop("other_nll_sum", 0):
        stored |= {"nll_sum": candidate, "reference_nll_sum": stored["nll_sum"]}
    return Totals(**stored)


class Tally(NamedTuple):
    totals: Totals = Totals()
    # With sparse labels, where class or sample weights make it other than the count of rows.
    weight_sum: float = 0.0
    # A bit for each input that looks like probabilities.
    like_probabilities: int = 0
    spread: Spread | None = None
    worst: Worst | None = None
    # Rows of (position, sum, count).
    positions: Array | None = None

    def plus(self, other: "Tally") -> "Tally":
        def merged(first: Any, second: Any, merge: Any) -> Any:
            return second if first is None else first if second is None else merge(first, second)

        return Tally(
            self.totals.plus(other.totals),
            self.weight_sum + other.weight_sum,
            self.like_probabilities | other.like_probabilities,
            merged(self.spread, other.spread, Spread.plus),
            merged(self.worst, other.worst, Worst.plus),
            merged(self.positions, other.positions, lambda *tables: _sum_by_key(np.vstack(tables))),
        )

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "totals": self.totals._asdict(),
            "spread": self.spread and [*self.spread[:-1], self.spread.bins.tolist()],
            "worst": self.worst and [self.worst.most, self.worst.table.tolist()],
            "positions": None if self.positions is None else self.positions.tolist(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tally":
        spread, worst, positions = stored["spread"], stored["worst"], stored["positions"]
        return cls(**stored)._replace(
            totals=_stored_totals(stored["totals"]),
            spread=spread and Spread._make([*spread[:-1], np.array(spread[-1])]),
            worst=worst and Worst(worst[0], np.array(worst[1])),
            positions=positions and np.array(positions),
        )
