"""The softmax of some of a row's classes, and how two of them merge. Arrays are `(rows, classes)`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xentcli.backends.protocol import RowMath
from xentcli.dtypes import FLOAT64, Array

# Stands for an infinite gap in the class sums: its exponential is 0 too, but 0 times it is not NaN.
LARGEST_GAP = 1e5

# Sums over all of a row's classes but the top one: "rest", which every row has, and `schema.CLASS_SUMS`. The
# first formula gives a class's term from its gap below the largest logit, in nats, and e = exp(-gap). The
# second corrects the sum when the largest logit grows by `rise`, with f = exp(-rise).
CLASS_SUMS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "rest": (lambda gap, e: e, lambda sums, rise, f: f * sums["rest"]),
    "gaps": (lambda gap, e: e * gap, lambda sums, rise, f: f * (sums["gaps"] + rise * sums["rest"])),
    "squared_gaps": (
        lambda gap, e: e * gap**2,
        lambda sums, rise, f: f * (sums["squared_gaps"] + rise * (2 * sums["gaps"] + rise * sums["rest"])),
    ),
    "squares": (lambda gap, e: e**2, lambda sums, rise, f: f**2 * sums["squares"]),
}


def times(weight: Array, value: Array) -> Array:
    """Multiplies, with 0 * inf = 0."""
    return np.where(weight == 0, 0, weight * value)


def logits_of(math: RowMath, stored: Array) -> Array:
    """Applies --from-probs and the softcap, but not the temperature."""
    x = np.log(stored) if math.from_probs else stored
    return np.where(np.isinf(x), x, math.softcap * np.tanh(x / math.softcap)) if math.softcap else x


def half_gap(high: Array, low: Array) -> Array:
    """(high - low) / 2, since the whole difference can overflow. A `low` of -inf gives inf."""
    return np.where(high == -np.inf, 0, high) / 2 - low / 2


def gap(math: RowMath, high: Array, low: Array) -> Array:
    """(high - low) / temperature, in nats."""
    return half_gap(high, low) / math.temperature * 2


@dataclass
class Distribution:
    """A softmax's sums for each row. They leave out the top class, so that small losses do not round away."""

    math: RowMath
    peak: Array  # the largest stored value; a softcap could make its logit tie with others
    top: Array  # its class
    shift: Array  # its logit
    sums: dict[str, Array]
    stored_label: Array
    stored_sum: Array

    @classmethod
    def of(
        cls, math: RowMath, stored: Array, start: int, labels: Array, all_sums: bool = False
    ) -> "Distribution":
        row, top = np.arange(len(stored)), stored.argmax(axis=1)
        z = logits_of(math, stored)
        gaps = np.minimum(gap(math, z[row, top, None], z), LARGEST_GAP)
        gaps[row, top] = LARGEST_GAP
        e = np.exp(-gaps)
        sums = {
            name: CLASS_SUMS[name][0](gaps, e).sum(axis=1) for name in (CLASS_SUMS if all_sums else ["rest"])
        }
        sums["rest"][np.isnan(z[row, top])] = np.nan
        at_label = stored[row, np.clip(labels - start, 0, stored.shape[1] - 1)]
        return cls(math, stored[row, top], start + top, z[row, top], sums, at_label, stored.sum(axis=1))

    def merged(self, later: "Distribution", has_label: Array) -> "Distribution":
        rises = later.peak > self.peak
        shift: Array = np.where(rises, later.shift, self.shift)
        lower = np.where(rises, self.shift, later.shift)

        def move(origin: Array) -> tuple[Array, Array]:
            # Over thousands of tiles, sums in float64 would drift past its accuracy bound.
            rise = np.minimum(gap(self.math, shift.astype(np.longdouble), origin), LARGEST_GAP)
            return rise, np.exp(-rise)

        ours, theirs, lower_peak = move(self.shift), move(later.shift), move(lower)
        sums = {
            name: moved(self.sums, *ours) + moved(later.sums, *theirs) + term(*lower_peak)
            for name, (term, moved) in CLASS_SUMS.items()
            if name in self.sums
        }
        peak, top = np.where(rises, later.peak, self.peak), np.where(rises, later.top, self.top)
        at_label = np.where(has_label, later.stored_label, self.stored_label)
        return Distribution(self.math, peak, top, shift, sums, at_label, self.stored_sum + later.stored_sum)

    def sum(self, name: str) -> Array:
        return self.sums[name].astype(FLOAT64, copy=False)

    @property
    def rest(self) -> Array:
        return self.sum("rest")

    @property
    def valid(self) -> Array:
        """False for a row that holds NaN, +inf, or nothing but -inf."""
        return np.isfinite(self.shift) & np.isfinite(self.rest)

    @property
    def log_sum(self) -> Array:
        return np.where(self.valid, np.log1p(self.rest), np.nan)

    @property
    def top_probability(self) -> Array:
        return np.where(self.valid, 1 / (1 + self.rest), np.nan)

    @property
    def logsumexp(self) -> Array:
        return self.shift / self.math.temperature + self.log_sum

    @property
    def argmax(self) -> Array:
        return np.where(self.valid, self.top, -1)

    @property
    def nll(self) -> Array:
        return -self.log_softmax(self.stored_label[:, None])[:, 0]

    def log_softmax(self, stored: Array) -> Array:
        return -gap(self.math, self.shift[:, None], logits_of(self.math, stored)) - self.log_sum[:, None]

    def log_share_of(self, some: "Distribution") -> Array:
        """The log of the probability that this distribution gives to the classes of `some`."""
        return np.log1p(some.rest) - self.log_sum - gap(self.math, self.shift, some.shift)
