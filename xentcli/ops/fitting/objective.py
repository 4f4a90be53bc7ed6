"""What a fit minimises, how far above the minimum a point can be, and the scale of a step from it.

*Parameters* are `(classes, features + 1)`, for the classes that have weight. Their last column is the bias
of the centred features, which depends on the matrix far less than the stored bias does.
"""

from typing import NamedTuple

import numpy as np

from xentcli.backends.products.protocol import Span
from xentcli.dtypes import FLOAT64, Array, DType
from xentcli.errors import BadInputError
from xentcli.ops.fitting.dataset import Dataset, Layer
from xentcli.ops.fitting.moments import Moments, MomentSums, feature_groups
from xentcli.ops.passes.head_sums import HeadSums
from xentcli.ops.statistics.statistic import Tally

# Near the minimum most rows are confident, so the loss curves about this much less than at the start.
FLATTENING = 0.2
# A mean of this many standard deviations leaves float32 logits too few digits.
LARGEST_MEAN = 1000
# This share of each feature's sum of squares is added to its variance, to outweigh rounding errors.
RIDGE = 1e-12


class Point(NamedTuple):
    """Parameters, and what a pass has found there. None of it depends on the penalty."""

    parameters: Array
    loss: float = np.inf
    # The loss's gradient with respect to the parameters. None until a pass has computed it.
    slope: Array | None = None
    accuracy: float = 0.0


class Objective:
    def __init__(self, data: Dataset, first_pass: Tally) -> None:
        """`first_pass` was made under a head of zeros."""
        options, moments = data.options, first_pass.get(MomentSums.name)
        self.classes, self.has_bias = data.classes, not options.no_bias
        smoothing, targets = options.label_smoothing, np.zeros(data.classes)
        if moments:
            class_weights = 1.0 if data.class_weights is None else data.class_weights
            smoothed = (1 - smoothing) * moments.labels + smoothing * moments.weight / data.classes
            targets = class_weights * smoothed
            self.weight_sum = float((class_weights * moments.labels).sum())
        if not moments or np.count_nonzero(targets) < 2 or not self.weight_sum:
            raise BadInputError(
                f"fewer than two classes have weight in {data.labels_name}, so there is "
                "nothing to tell apart; check the labels, masks and weights"
            )
        if not (np.isfinite(moments.squares).all() and np.isfinite(first_pass[HeadSums.name].weight).all()):
            raise BadInputError(f"sums of the values of {data.name} overflow; scale them down")
        self.absent = np.flatnonzero(targets == 0)
        # Without a bias of -inf, an absent class must be fitted too.
        self.fitted = np.flatnonzero((targets > 0) | options.no_bias)
        self.targets, self.mass = targets[self.fitted], float(moments.mass[0])
        self.mean = moments.first / self.mass * self.has_bias
        spreads = (moments.squares - self.mass * self.mean**2).clip(0)
        deviations = np.sqrt((spreads + min(options.l2)) / self.mass)
        self.needs_float64 = bool((abs(self.mean) > LARGEST_MEAN * deviations).any())
        # Under equal probabilities centred features cancel, which leaves minus their sums by label.
        self.label_sums = -self._slope(first_pass)[:, :-1]
        self._curvatures = FLATTENING * self.targets / self.mass * (1 - self.targets / self.mass)
        self._find_axes(moments, spreads, min(options.l2))

    def start(self) -> Point:
        """The best head that ignores the features."""
        parameters = np.zeros((len(self.fitted), len(self.mean) + 1))
        if self.has_bias:
            parameters[:, -1] = np.log(self.targets) - np.log(self.targets).mean()
        return Point(parameters)

    def head(self, parameters: Array, dtype: DType) -> Layer:
        weight, bias = np.zeros((self.classes, len(self.mean)), dtype), np.full(self.classes, -np.inf, dtype)
        weight[self.fitted] = parameters[:, :-1]
        bias[self.fitted] = parameters[:, -1] - weight[self.fitted] @ self.mean
        return Layer(weight, bias)

    def point(self, head: Layer, tally: Tally) -> Point:
        """Returns the point of the rounded `head`, given the tally of a pass with that head."""
        weight, totals = head.weight[self.fitted].astype(FLOAT64), tally["totals"]
        bias = weight @ self.mean + head.bias[self.fitted]
        accuracy = totals.matches / tally["rows"]
        return Point(np.column_stack([weight, bias]), totals.value_sum, self._slope(tally), accuracy)

    def _slope(self, tally: Tally) -> Array:
        by_weight, by_bias = (part[self.fitted] for part in tally[HeadSums.name])
        return np.column_stack([by_weight - np.outer(by_bias, self.mean), by_bias * self.has_bias])

    def value(self, point: Point, l2: float) -> float:
        return point.loss + l2 / 2 * float(np.square(point.parameters[:, :-1]).sum())

    def reported(self, point: Point, l2: float) -> float:
        return self.value(point, l2) / self.weight_sum

    def gradient(self, point: Point, l2: float) -> Array:
        assert point.slope is not None
        gradient = point.slope.copy()
        gradient[:, :-1] += l2 * point.parameters[:, :-1]
        return gradient

    def gap(self, point: Point, l2: float) -> float:
        """A bound on how far the value lies above the minimum, from duality. docs/fit.md derives it.

        Any probabilities whose sums by class are those of the labels give a lower bound of the minimum.
        The point's probabilities get those sums once each class gives its excess, a share of each row's,
        to the classes that fall short. With no excess the bound is that of strong convexity.
        """
        if point.slope is None:
            return np.inf
        weight, bias, by_bias = point.parameters[:, :-1], point.parameters[:, -1], point.slope[:, -1]
        excess, shortfall = by_bias.clip(0), (-by_bias).clip(0)
        expected = (self.targets + excess).clip(1e-300 * self.mass)
        given = (excess / expected)[:, None] * (point.slope[:, :-1] + self.label_sums)
        moved = np.outer(shortfall / (shortfall.sum() or 1), given.sum(axis=0)) - given
        lost_entropy = excess @ (1 + np.log(self.mass / expected))
        by_convexity = np.square(self.gradient(point, l2)[:, :-1] + moved).sum() / (2 * l2)
        return float(by_convexity - np.vdot(weight, moved) + by_bias @ bias + lost_entropy)

    def _find_axes(self, moments: Moments, spreads: Array, l2: float) -> None:
        """Finds axes in which the covariances and the penalty are both diagonal, and both diagonals.

        The covariances' own eigenvectors would do, but rounding spoils them if the features' scales differ.
        """
        typical = float(self._curvatures.mean())
        self._axes: dict[Span, Array] = {}
        self._variances, self._penalties = np.full(len(spreads) + 1, self.mass), np.zeros(len(spreads) + 1)
        for start, stop in feature_groups(len(spreads)):
            group, mean = slice(start, stop), self.mean[start:stop]
            matrix = moments.products[group, : stop - start] - np.outer(self.mass * mean, mean)
            # The sample may have missed the few rows in which a feature is not 0.
            diagonal = np.maximum(matrix.diagonal(), spreads[group]) + RIDGE * moments.squares[group]
            np.fill_diagonal(matrix, diagonal := diagonal + l2 / typical)
            scales = diagonal**-0.5
            matrix *= np.outer(scales, scales)
            matrix = np.linalg.inv(np.linalg.cholesky(matrix)) * scales
            penalties, turn = np.linalg.eigh(matrix @ matrix.T)
            self._axes[start, stop], self._penalties[group] = matrix.T @ turn, penalties.clip(0)
            self._variances[group] = (1 - penalties * (l2 / typical)).clip(1e-15)

    def newton_step(self, gradient: Array, l2: float, change: Array | None) -> tuple[Array, float]:
        """Returns gradient / H, where H is the Hessian that rows with equal probabilities would have.

        Also returns `change . change / H`, which is cheap while the axes are in the cache.
        """
        both = np.stack([gradient] if change is None else [gradient, change], dtype=FLOAT64)
        # Adding one vector to every class changes no probability, so the penalty keeps their mean at 0.
        both -= both.mean(axis=1, keepdims=True)
        lines = both.reshape(-1, both.shape[-1])
        for span, axes in self._axes.items():
            lines[:, slice(*span)] = lines[:, slice(*span)] @ axes
        curvatures = (np.outer(self._curvatures, self._variances) + l2 * self._penalties).clip(1e-300)
        step = both[0] / curvatures
        for span, axes in self._axes.items():
            step[:, slice(*span)] = step[:, slice(*span)] @ axes.T
        return step - step.mean(axis=0), float(np.vdot(both[-1], both[-1] / curvatures))
