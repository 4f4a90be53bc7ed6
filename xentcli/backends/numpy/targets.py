"""What the model's rows are scored against: for each kind of target, its value and its gradient."""

from dataclasses import dataclass

import numpy as np

from xentcli.backends.numpy.distribution import Distribution, half_gap, logits_of, times
from xentcli.backends.numpy.divergences import FORMULAS, Pairs, RowSums
from xentcli.backends.protocol import RowMath, Rows
from xentcli.backends.schema import DIVERGENCES
from xentcli.dtypes import FLOAT64, Array

# A top k's bucket that would make the divergence infinite counts as rounding error if it is below this.
SMALL_TAIL = 0.01


@dataclass(slots=True)
class TileRows:
    """A tile's values, as `(rows, width)` in float64."""

    start: int
    stored: Array
    other: Array | None

    @property
    def class_indices(self) -> Array:
        return np.arange(self.start, self.start + self.stored.shape[1])


class NoTarget:
    def __init__(self, math: RowMath, per_row: Rows, labels: Array) -> None:
        self.math, self.per_row, self.labels = math, per_row, labels

    def add(self, tile: TileRows, before: Distribution, own: Distribution, after: Distribution) -> None:
        """Adds a tile, given the model's distribution over the earlier classes, this tile's, and both."""

    def compare(self, model: Distribution, tile: TileRows) -> None:
        """Visits a tile again, given the model's distribution over all classes."""
        raise NotImplementedError

    def value(self, model: Distribution) -> Array:
        """Each row's loss or divergence, before its sample weight."""
        return np.zeros(len(self.labels))

    def gradient(self, model: Distribution, tile: TileRows) -> Array:
        """The value's gradient with respect to z = logit / temperature."""
        raise NotImplementedError

    def top(self) -> Array:
        """The class that the model's argmax should be, or -1."""
        return self.labels


class Labels(NoTarget):
    """Cross-entropy against sparse or dense labels: sum_c t_c * (lse - z_c) + z_loss * lse^2."""

    def __init__(self, math: RowMath, per_row: Rows, labels: Array) -> None:
        super().__init__(math, per_row, labels)
        # Sums over classes of t, t * (shift - logit) / 2, abs(y) and w * y; see `_targets`.
        self.mass, self.half_gap, self.label_sum, self.label_weight = np.zeros(
            (4, len(labels)), np.longdouble
        )

    def _targets(self, tile: TileRows) -> tuple[Array, Array, Array]:
        """Returns the dense labels y, the class weights w, and the weighted, smoothed targets t."""
        math = self.math
        y = (tile.class_indices == self.labels[:, None]).astype(FLOAT64) if tile.other is None else tile.other
        w = 1.0 if math.class_weights is None else math.class_weights[tile.class_indices]
        return y, w, w * ((1 - math.smoothing) * y + math.smoothing / math.classes)

    def add(self, tile: TileRows, before: Distribution, own: Distribution, after: Distribution) -> None:
        y, w, t = self._targets(tile)
        self.half_gap += times(
            self.mass, np.where(before.shift == -np.inf, 0, half_gap(after.shift, before.shift))
        )
        self.half_gap += times(t, half_gap(after.shift[:, None], logits_of(self.math, tile.stored))).sum(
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

    def gradient(self, model: Distribution, tile: TileRows) -> Array:
        """p * (mass + z_term) - t. At the top class p - 1 is -rest / (1 + rest), which does not cancel."""
        z_term = times(np.float64(2 * self.math.z_loss), model.logsumexp)[:, None]
        p, t = np.exp(model.log_softmax(tile.stored)), self._targets(tile)[2]
        mass = self.mass.astype(FLOAT64)[:, None]
        at_top = (mass - t + z_term - t * model.rest[:, None]) * p
        return np.where(tile.class_indices == model.top[:, None], at_top, p * (mass + z_term) - t)


class ReferenceLogits(NoTarget):
    """A divergence between the reference's softmax and the model's."""

    reference: Distribution

    def __init__(self, math: RowMath, per_row: Rows, labels: Array) -> None:
        super().__init__(math, per_row, labels)
        self.formulas, self.chain = FORMULAS[math.divergence], DIVERGENCES[math.divergence].chain
        self.sums = np.zeros((len(labels), 3))

    def add(self, tile: TileRows, before: Distribution, own: Distribution, after: Distribution) -> None:
        assert tile.other is not None
        its_own = Distribution.of(self.math, tile.other, tile.start, self.labels)
        earlier = self.reference if tile.start else its_own
        self.reference = earlier.merged(its_own, self.labels >= tile.start) if tile.start else its_own
        if not self.chain:
            return

        def chained(reference: Distribution, model: Distribution, within: Array) -> Array:
            """The chain rule: a group of classes adds its term as one class, plus its weighted `within`."""
            # Masked classes have no share. The formula would give NaN while the row has no others.
            log_p, log_q = (
                np.where(side.shift == -np.inf, -np.inf, row.log_share_of(side))
                for row, side in ((self.reference, reference), (after, model))
            )
            c = Pairs(log_p, log_q)
            within = np.where(within == np.inf, within, (c.p if self.chain == "p" else c.q) * within)
            return self.formulas.terms(c, self.math) + np.where(reference.valid & model.valid, within, 0)

        value = self.formulas.terms(self._pairs(its_own, own, tile), self.math).sum(axis=1)
        self.sums[:, 0] = (
            chained(earlier, before, self.sums[:, 0]) + chained(its_own, own, value) if tile.start else value
        )

    @staticmethod
    def _pairs(reference: Distribution, model: Distribution, tile: TileRows) -> Pairs:
        is_top = tile.class_indices == model.top[:, None]
        return Pairs(reference.log_softmax(tile.other), model.log_softmax(tile.stored), is_top)

    def compare(self, model: Distribution, tile: TileRows) -> None:
        self.sums += self.formulas.sums(self._pairs(self.reference, model, tile), self.math)

    def value(self, model: Distribution) -> Array:
        return np.where(self.reference.valid, self.sums[:, 0], np.nan)

    def gradient(self, model: Distribution, tile: TileRows) -> Array:
        reference = self.reference
        its_rest = np.where(reference.top == model.top, reference.rest, np.nan)
        row = RowSums(*(each[:, None] for each in (*self.sums.T, np.zeros(1), model.rest, its_rest)))
        return self.formulas.gradient(self._pairs(reference, model, tile), row, self.math)

    def top(self) -> Array:
        return self.reference.argmax


class Listed(NoTarget):
    """A divergence from a reference's top k, over its listed classes and one bucket for all the others."""

    unlisted: Distribution

    def __init__(self, math: RowMath, per_row: Rows, labels: Array) -> None:
        super().__init__(math, per_row, labels)
        self.class_indices: Array = per_row.listed_classes
        self.p: Array = per_row.listed_probabilities
        self.absent = 0.0 if math.from_probs else -np.inf  # the stored value of a class with no probability
        self.stored = np.full((len(labels), math.listed), self.absent)
        self.formulas = FORMULAS[math.divergence]

    def _within(self, tile: TileRows) -> tuple[Array, Array, Array]:
        """Finds the listed classes in this tile: each one's row, place in the list and place in the tile."""
        row, entry = np.nonzero(
            (self.class_indices >= tile.start) & (self.class_indices <= tile.class_indices[-1])
        )
        return row, entry, self.class_indices[row, entry] - tile.start

    def add(self, tile: TileRows, before: Distribution, own: Distribution, after: Distribution) -> None:
        row, entry, place = self._within(tile)
        self.stored[row, entry] = tile.stored[row, place]
        others = tile.stored.copy()
        others[row, place] = self.absent
        added = Distribution.of(self.math, others, tile.start, self.labels)
        self.unlisted = self.unlisted.merged(added, self.labels >= tile.start) if tile.start else added

    def _compared(self, model: Distribution) -> tuple[Pairs, Pairs, RowSums]:
        """Returns the pairs of the listed classes, the pair of the bucket, and the sums over both."""
        formulas, math, tail = self.formulas, self.math, np.asarray(self.per_row.tail)[:, None]
        listed = Pairs(
            np.log(self.p), model.log_softmax(self.stored), self.class_indices == model.top[:, None]
        )
        given = Pairs(np.log(tail), model.log_share_of(self.unlisted)[:, None])
        is_rounding = (formulas.terms(given, math) == np.inf) & (given.p + given.q < SMALL_TAIL)
        bucket = Pairs(np.where(is_rounding, given.log_q, given.log_p), given.log_q)
        surplus = np.maximum(self.p.sum(axis=1, keepdims=True) - 1, 0) + np.where(
            is_rounding, given.q - tail, 0
        )
        value, top_pull, other_pulls = np.hsplit(formulas.sums(listed, math) + formulas.sums(bucket, math), 3)
        row = RowSums(value, top_pull, other_pulls, surplus, model.rest[:, None], np.full((1, 1), np.nan))
        return listed, bucket, row

    def value(self, model: Distribution) -> Array:
        row = self._compared(model)[2]
        # The KL against a top k is defined without the q - p of its terms, which here need not sum to 0.
        return (row.value + row.surplus if self.math.divergence == "kl" else row.value)[:, 0]

    def gradient(self, model: Distribution, tile: TileRows) -> Array:
        (listed, bucket, sums), (row, entry, place) = self._compared(model), self._within(tile)
        # The bucket's gradient is shared among its classes in proportion to the model's probabilities.
        shares = np.where(self.unlisted.valid[:, None], np.exp(self.unlisted.log_softmax(tile.stored)), 0)
        gradient = shares * self.formulas.gradient(bucket, sums, self.math)
        gradient[row, place] = self.formulas.gradient(listed, sums, self.math)[row, entry]
        return gradient

    def top(self) -> Array:
        return self.per_row.reference_top


TARGETS = {"none": NoTarget, "sparse": Labels, "dense": Labels, "reference": ReferenceLogits, "top_k": Listed}
