"""Each of `schema.COLUMNS`, and what a row adds to each total."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xentcli.backends.numpy.distribution import Distribution
from xentcli.backends.numpy.targets import Labels, NoTarget, ReferenceLogits
from xentcli.backends.schema import SUM_TOLERANCE
from xentcli.dtypes import FLOAT64, Array


@dataclass(slots=True)
class Columns:
    """Computes the columns of rows whose tiles have all been reduced."""

    model: Distribution
    target: NoTarget
    labels: Array
    weights: Array
    classes_before_label: Array

    @property
    def loss(self) -> Labels:
        assert isinstance(self.target, Labels)
        return self.target

    @property
    def reference(self) -> Distribution:
        assert isinstance(self.target, ReferenceLogits)
        return self.target.reference

    def mean(self, class_sum: str) -> Array:
        """Turns a class sum into a mean under the softmax. The top class's term must be 0."""
        return self.model.sum(class_sum) * self.model.top_probability

    def value(self) -> Array:
        return np.where(self.model.valid, self.weights * self.target.value(self.model), np.nan)

    def predicted(self) -> Array:
        return self.model.argmax

    def logsumexp(self) -> Array:
        return self.model.logsumexp

    def confidence(self) -> Array:
        return self.model.top_probability

    def entropy(self) -> Array:
        """The mean of -log p = log_sum + gap. Neither part is negative, so nothing cancels."""
        return self.model.log_sum + self.mean("gaps")

    def nll(self) -> Array:
        return self.model.nll

    def rank(self) -> Array:
        return np.where(self.model.valid, self.classes_before_label, -1)

    def match(self) -> Array:
        return self.model.valid & (self.model.top == self.target.top())

    def dense_weight(self) -> Array:
        return self.weights * self.loss.label_weight.astype(FLOAT64)

    def brier(self) -> Array:
        """Where the label is the top class, 1 - p is taken as rest / (1 + rest), which does not cancel."""
        model, squares = self.model, self.model.sum("squares")
        right = (squares + model.rest**2) * model.top_probability**2
        wrong = (squares + 1) * model.top_probability**2 + 1 - 2 * np.exp(-model.nll)
        return np.where(self.labels == model.top, right, wrong)

    def slope(self) -> Array:
        mean_gap = self.mean("gaps") * self.model.math.temperature
        return self.weights * (2 * self.loss.half_gap - self.loss.mass * mean_gap)

    def curvature(self) -> Array:
        variance = np.maximum(self.mean("squared_gaps") - self.mean("gaps") ** 2, 0)
        return self.weights * self.loss.mass * variance * self.model.math.temperature**2

    def reference_predicted(self) -> Array:
        return self.target.top()

    def reference_nll(self) -> Array:
        return self.reference.nll

    def delta_p(self) -> Array:
        return np.exp(-self.model.nll) - np.exp(-self.reference.nll)


def _misses_one(sums: Array) -> Array:
    return np.abs(sums - 1) > SUM_TOLERANCE


def _unweighted_loss(found: Columns) -> Array:
    return found.target.value(found.model) if found.model.math.target == "dense" else found.nll()


# What each live row adds to the sums over its segment.
SEGMENT_TERMS: dict[str, Callable[[Columns], Array]] = {
    "unweighted_loss": _unweighted_loss,
    "divergence": Columns.value,
    "agreement": Columns.match,
    "nll_gap": lambda found: found.nll() - found.reference_nll(),
}
# What each live row adds to the totals.
TERMS: dict[str, Callable[[Columns], Array]] = {
    "value_sum": Columns.value,
    "dense_weight_sum": Columns.dense_weight,
    "nll_sum": Columns.nll,
    "reference_nll_sum": Columns.reference_nll,
    "matches": Columns.match,
    "nonfinite": lambda found: ~np.isfinite(found.value().astype(found.model.math.real)),
    "unnormalised": lambda found: (found.loss.label_sum != 0) & _misses_one(found.loss.label_sum),
    "improper": lambda found: found.model.valid & _misses_one(found.model.stored_sum),
    "reference_improper": lambda found: found.reference.valid & _misses_one(found.reference.stored_sum),
}
