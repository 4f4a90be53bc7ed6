"""Each of `schema.DIVERGENCES`, between the reference's p and the model's q. Arrays are `(rows, classes)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xentcli.backends.numpy.distribution import times
from xentcli.backends.protocol import RowMath
from xentcli.dtypes import Array


class Pairs:
    """The reference's p and the model's q for each class, or for a group of classes that counts as one."""

    def __init__(self, log_p: Array, log_q: Array, is_top: Array | bool = False) -> None:
        """`is_top` marks the model's top class."""
        self.log_p, self.log_q, self.is_top = log_p, log_q, is_top
        self.p, self.q, self.u = np.exp(log_p), np.exp(log_q), log_p - log_q

    @property
    def p_minus_q(self) -> Array:
        return np.where(np.abs(self.u) < 1, self.q * np.expm1(self.u), self.p - self.q)


@dataclass(slots=True)
class RowSums:
    """The sums over a whole row that a gradient needs. Each is `(rows, 1)`."""

    value: Array
    # A pull is a term's derivative with respect to log q. The model's top class has its pull kept apart.
    top_pull: Array
    other_pulls: Array
    # The sum of p - q, which is 0 unless the reference is a top k.
    surplus: Array
    # Each side's `Distribution.rest`. The reference's is NaN unless both have the same top class.
    rest: Array
    reference_rest: Array


def kl_terms(c: Pairs, math: RowMath) -> Array:
    """p * u - p + q, where -p and q sum to 0 over a row."""
    terms = np.where(np.abs(c.u) < 1, c.p * (np.expm1(-c.u) + c.u), c.p * c.u - c.p + c.q)
    return np.where(c.log_p == -np.inf, c.q, np.where(c.log_q == -np.inf, np.inf, terms))


def kl_gradient(c: Pairs, row: RowSums) -> Array:
    """q - p. At the top class that would cancel, so there it is computed from the other classes' sums."""
    mass, has_same_top = 1 + row.surplus, ~np.isnan(row.reference_rest)
    at_top = np.where(has_same_top, (row.reference_rest - row.rest) * c.p, mass - c.p - c.p * row.rest)
    return np.where(c.is_top, at_top * c.q, c.q * mass - c.p)


def reverse_kl_terms(c: Pairs, math: RowMath) -> Array:
    return kl_terms(Pairs(c.log_q, c.log_p), math)


def reverse_kl_gradient(c: Pairs, row: RowSums) -> Array:
    """q * (log(q / p) - value). An infinite value has no gradient."""
    return -times(c.q, c.u) - c.q * np.where(np.isfinite(row.value), row.value - row.surplus, np.nan)


def _log_mixture_over(weight: float, u: Array) -> Array:
    """log(1 - weight + weight * exp(u)), which is log(m / q) if p has that weight in m."""
    far = np.logaddexp(np.log1p(-weight), np.log(weight) + u)
    return np.where(np.abs(u) < 1, np.log1p(weight * np.expm1(u)), far)


def js_terms(c: Pairs, math: RowMath) -> Array:
    """The weighted sum of each side's KL from the mixture m, written so that no term is negative."""

    def from_mixture(p: Array, to_mixture: Array) -> Array:
        # Where p is far below m, exp(to_mixture) would overflow.
        direct = math.beta * c.p + (1 - math.beta) * c.q - p - times(p, to_mixture)
        return np.where(np.abs(to_mixture) < 1, p * (np.expm1(to_mixture) - to_mixture), direct)

    of_p = from_mixture(c.p, _log_mixture_over(1 - math.beta, -c.u))
    return math.beta * of_p + (1 - math.beta) * from_mixture(c.q, _log_mixture_over(math.beta, c.u))


def js_pulls(c: Pairs, math: RowMath) -> Array:
    return times((math.beta - 1) * c.q, _log_mixture_over(math.beta, c.u))


def tv_terms(c: Pairs, math: RowMath) -> Array:
    return np.abs(c.p_minus_q) / 2


def tv_pulls(c: Pairs, math: RowMath) -> Array:
    return -c.q * np.sign(c.p_minus_q) / 2


class Formulas(NamedTuple):
    """A divergence has either pulls, from which its gradient follows, or a chain rule and a gradient."""

    terms: Callable[[Pairs, RowMath], Array]
    pulls: Callable[[Pairs, RowMath], Array] | None = None
    own_gradient: Callable[[Pairs, RowSums], Array] | None = None

    def sums(self, c: Pairs, math: RowMath) -> Array:
        """Returns the value, top pull and other pulls of `RowSums`, as `(rows, 3)`."""
        terms = self.terms(c, math)
        pulls = self.pulls(c, math) if self.pulls else np.zeros_like(terms[:, :1])
        at_top = np.where(c.is_top, pulls, 0)
        return np.stack([each.sum(axis=1) for each in (terms, at_top, pulls - at_top)], axis=1)

    def gradient(self, c: Pairs, row: RowSums, math: RowMath) -> Array:
        """pull - q * (the sum of all pulls). At the top class 1 - q is rest * q, which does not cancel."""
        if self.own_gradient:
            return self.own_gradient(c, row)
        assert self.pulls
        pulls = self.pulls(c, math)
        at_top = c.q * (pulls * row.rest - row.other_pulls)
        return np.where(c.is_top, at_top, pulls - c.q * (row.top_pull + row.other_pulls))


FORMULAS = {
    "kl": Formulas(kl_terms, own_gradient=kl_gradient),
    "reverse-kl": Formulas(reverse_kl_terms, own_gradient=reverse_kl_gradient),
    "js": Formulas(js_terms, js_pulls),
    "tv": Formulas(tv_terms, tv_pulls),
}
