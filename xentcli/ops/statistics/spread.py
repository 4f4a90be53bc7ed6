"""How the rows' values are distributed: a histogram from which quantiles come."""

from typing import NamedTuple

import numpy as np

from xentcli.dtypes import Array
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.statistic import Statistic

# In the histogram, a float32's top 16 bits name its bin, which is under 0.8 % wide.
BIN_SHIFT = 16


def add_by_key(*tables: Array) -> Array:
    """Merges tables of `(key, amounts...)` lines, adding those whose small integer keys are equal."""
    table = np.vstack(tables)
    keys = table[:, 0].astype(np.intp)
    present = np.flatnonzero(np.bincount(keys))
    return np.column_stack([present, *(np.bincount(keys, column)[present] for column in table.T[1:])])


class Spread(NamedTuple):
    rows: int
    peak: float
    # Lines of (bin, count).
    bins: Array

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Array) -> "Spread":
        # Negative values and NaN go to the first bin. The first shift drops the sign of a negative zero.
        counts = np.bincount(np.fmax(values.astype(np.float32), 0).view(np.uint32) << 1 >> BIN_SHIFT + 1)
        present = np.flatnonzero(counts)
        bins = np.column_stack([present, counts[present]]).astype(np.float64)
        return cls(len(values), float(values.max()), bins)

    def plus(self, other: "Spread") -> "Spread":
        peak, bins = float(np.maximum(self.peak, other.peak)), add_by_key(self.bins, other.bins)
        return Spread(self.rows + other.rows, peak, bins)

    @property
    def centres(self) -> Array:
        """The value that stands for each bin."""
        bits = self.bins[:, 0].astype(np.uint32) << BIN_SHIFT
        edge = bits.view(np.float32)
        centre = (bits | 1 << BIN_SHIFT - 1).view(np.float32)
        return np.fmin(np.where((edge == 0) | np.isinf(edge), edge, centre).astype(np.float64), self.peak)

    def quantile(self, share: float) -> float:
        """Interpolates between the two nearest rows, as NumPy does by default."""
        if np.isnan(self.peak):
            return self.peak
        rank, fraction = divmod(share * (self.rows - 1), 1)
        ranks = [rank, min(rank + 1, self.rows - 1)]
        low, high = self.centres[np.searchsorted(self.bins[:, 1].cumsum(), ranks, "right")].tolist()
        return float(low + fraction * (high - low) if fraction and high != low else low)


class ValueSpread(Statistic[Spread]):
    """A histogram of the rows that count, for a divergence's quantiles and for --plot."""

    name = "spread"
    columns = ("value",)

    def of(self, band: Band) -> Spread | None:
        return Spread.of(band.live_column("value")) if band.live_rows else None
