"""What the model's rows are scored against: for each kind of target, its value and its gradient."""

from dataclasses import dataclass

import numpy as np

from xentcli.backends.numpy.distribution import Distribution, half_gap, logits_of, times
from xentcli.backends.protocol import RowMath, Rows
from xentcli.dtypes import FLOAT64, Array

# Where the model has no class left for it, a top k's tail below this is put down to rounding.
SMALL_TAIL = 0.01


@dataclass(slots=True)
class Part:
    """A tile's values, as `(rows, width)` in float64."""

    start: int
    stored: Array
    other: Array | None

    @property
    def classes(self) -> Array:
        return np.arange(self.start, self.start + self.stored.shape[1])


class NoTarget:
    def __init__(self, math: RowMath, rows: Rows, labels: Array) -> None:
        self.math, self.rows, self.labels = math, rows, labels

    def add(self, part: Part, before: Distribution, tile: Distribution, after: Distribution) -> None:
        """Take in a tile, given the model on the classes before it, on its own, and on both."""

    def value(self, model: Distribution) -> Array:
        """Before the sample weight."""
        return np.zeros(len(self.labels))

    def gradient(self, model: Distribution, part: Part) -> Array:
        """Of the value, by z."""
        raise NotImplementedError

    def top(self) -> Array:
        """The class that the model's argmax should be, or -1."""
        return self.labels


def _pulled(model: Distribution, part: Part, mass: Array, t: Array, z_term: Array) -> Array:
    """p * (mass + z_term) - t. At the top class p - 1 is -rest / (1 + rest), which does not cancel."""
    p, mass, z_term = np.exp(model.log_softmax(part.stored)), mass[:, None], z_term[:, None]
    at_top = (mass - t + z_term - t * model.rest[:, None]) * p
    return np.where(part.classes == model.top[:, None], at_top, p * (mass + z_term) - t)


class Labels(NoTarget):
    """Sparse or dense: sum_c t_c * (lse - z_c) + z_loss * lse^2."""

    def __init__(self, math: RowMath, rows: Rows, labels: Array) -> None:
        super().__init__(math, rows, labels)
        # Sums over classes of t, t * (shift - logit) / 2, y and w * y.
        self.mass, self.half_gap, self.label_sum, self.label_weight = np.zeros(
            (4, len(labels)), np.longdouble
        )

    def _targets(self, part: Part) -> tuple[Array, Array, Array]:
        """y, w and t."""
        math = self.math
        y = (part.classes == self.labels[:, None]).astype(FLOAT64) if part.other is None else part.other
        w = 1.0 if math.class_weights is None else math.class_weights[part.classes]
        return y, w, w * ((1 - math.smoothing) * y + math.smoothing / math.classes)

    def add(self, part: Part, before: Distribution, tile: Distribution, after: Distribution) -> None:
        y, w, t = self._targets(part)
        self.half_gap += times(
            self.mass, np.where(before.shift == -np.inf, 0, half_gap(after.shift, before.shift))
        )
        self.half_gap += times(t, half_gap(after.shift[:, None], logits_of(self.math, part.stored))).sum(
            axis=1
        )
        self.mass += t.sum(axis=1)
        self.label_sum += np.abs(y).sum(axis=1)
        self.label_weight += (w * y).sum(axis=1)

    def value(self, model: Distribution) -> Array:
        z_term = times(np.float64(self.math.z_loss), model.logsumexp**2)
        return (self.mass * model.log_sum + self.half_gap / self.math.temperature * 2 + z_term).astype(
            FLOAT64
        )

    def gradient(self, model: Distribution, part: Part) -> Array:
        z_term = times(np.float64(2 * self.math.z_loss), model.logsumexp)
        return _pulled(model, part, self.mass.astype(FLOAT64), self._targets(part)[2], z_term)


def kl_terms(log_p: Array, log_q: Array) -> Array:
    """p * u - p + q with u = log(p / q): these sum to the KL, and none is negative."""
    p, q, u = np.exp(log_p), np.exp(log_q), log_p - log_q
    terms = np.where(np.abs(u) < 1, p * (np.expm1(-u) + u), p * u - p + q)
    return np.where(log_p == -np.inf, q, np.where(log_q == -np.inf, np.inf, terms))


class Reference(NoTarget):
    """sum_c p_c * log(p_c / q_c), where p is the reference's softmax and q the model's."""

    reference: Distribution
    kl: Array

    def add(self, part: Part, before: Distribution, tile: Distribution, after: Distribution) -> None:
        assert part.other is not None
        own = Distribution.of(self.math, part.other, part.start, self.labels)
        kl = kl_terms(own.log_softmax(part.other), tile.log_softmax(part.stored)).sum(axis=1)
        if not part.start:
            self.reference, self.kl = own, kl
            return
        whole = self.reference.merged(own, self.labels >= part.start)

        def chained(reference: Distribution, model: Distribution, kl: Array) -> Array:
            """Some classes add a term as if they were one, and their own KL times their probability."""
            # Without a class, a part has no share; that matters here only until the row has one.
            log_p, log_q = (
                np.where(side.shift == -np.inf, -np.inf, row.log_share_of(side))
                for row, side in ((whole, reference), (after, model))
            )
            within = np.where(kl == np.inf, kl, np.exp(log_p) * kl)
            return kl_terms(log_p, log_q) + np.where(reference.valid & model.valid, within, 0)

        self.reference, self.kl = whole, chained(self.reference, before, self.kl) + chained(own, tile, kl)

    def value(self, model: Distribution) -> Array:
        return np.where(self.reference.valid, self.kl, np.nan)

    def gradient(self, model: Distribution, part: Part) -> Array:
        reference = self.reference
        p, q = np.exp(reference.log_softmax(part.other)), np.exp(model.log_softmax(part.stored))
        both_top = (part.classes == model.top[:, None]) & (reference.top == model.top)[:, None]
        return np.where(both_top, (reference.rest - model.rest)[:, None] * p * q, q - p)

    def top(self) -> Array:
        return self.reference.argmax


class Listed(NoTarget):
    """A reference's top k: sum_k p_k * log(p_k / q_k) + P * log(P / Q), where P and Q are what is left."""

    unlisted: Distribution

    def __init__(self, math: RowMath, rows: Rows, labels: Array) -> None:
        super().__init__(math, rows, labels)
        assert rows.listed_probabilities is not None
        self.classes: Array = rows.listed_classes
        self.p: Array = rows.listed_probabilities
        self.absent = 0.0 if math.from_probs else -np.inf  # the stored value of a class with no probability
        self.stored = np.full(self.p.shape, self.absent)

    def _within(self, part: Part) -> tuple[Array, Array, Array]:
        """The row, the place in the list and the place in the tile of each class that both hold."""
        row, entry = np.nonzero((self.classes >= part.start) & (self.classes <= part.classes[-1]))
        return row, entry, self.classes[row, entry] - part.start

    def add(self, part: Part, before: Distribution, tile: Distribution, after: Distribution) -> None:
        row, entry, column = self._within(part)
        self.stored[row, entry] = part.stored[row, column]
        others = part.stored.copy()
        others[row, column] = self.absent
        own = Distribution.of(self.math, others, part.start, self.labels)
        self.unlisted = self.unlisted.merged(own, self.labels >= part.start) if part.start else own

    def _tail(self) -> Array:
        tail: Array = self.rows.tail
        return np.where((self.unlisted.shift == -np.inf) & (tail < SMALL_TAIL), 0, tail)

    def value(self, model: Distribution) -> Array:
        tail = self._tail()
        terms = kl_terms(np.log(self.p), model.log_softmax(self.stored)).sum(axis=1)
        terms += kl_terms(np.log(tail), model.log_share_of(self.unlisted))
        # The terms hold q - p, whose sum is 0 unless the reference sums past 1 or its tail is dropped.
        return terms + np.maximum(self.p.sum(axis=1) - 1, 0) - (self.rows.tail - tail)

    def gradient(self, model: Distribution, part: Part) -> Array:
        tail, (row, entry, column) = self._tail(), self._within(part)
        # Among the unlisted classes, the tail is shared out as the model's probabilities are.
        t = np.where(
            self.unlisted.valid[:, None], tail[:, None] * np.exp(self.unlisted.log_softmax(part.stored)), 0
        )
        t[row, column] = self.p[row, entry]
        return _pulled(model, part, self.p.sum(axis=1) + tail, t, np.zeros(len(t)))

    def top(self) -> Array:
        return self.rows.reference_top


TARGETS = {"none": NoTarget, "sparse": Labels, "dense": Labels, "reference": Reference, "top_k": Listed}
