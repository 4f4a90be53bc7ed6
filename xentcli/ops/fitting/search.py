"""L-BFGS as an immutable state, which each pass turns into the next, so that it can be journalled."""

from math import isfinite
from typing import NamedTuple

import numpy as np

from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType
from xentcli.ops.fitting.objective import Objective, Point

TOLERANCE = 1e-4
# The search aims a little closer, which leaves room for rounding the head.
AIM = 0.9 * TOLERANCE
# Limits on the remembered steps. The changes of the gradient take as many bytes again.
HISTORY_BYTES, MOST_STEPS, LEAST_FLOAT32_STEPS = 4 << 20, 30, 8
# For each dtype, the number of passes within which the bound on the gap to the minimum must halve.
PATIENCE = {FLOAT32: 200, FLOAT64: 2000}
SHORTEST_STEP = 1e-12


def remembered_steps(parameters: int, real: DType) -> int:
    least = LEAST_FLOAT32_STEPS * FLOAT32.itemsize // real.itemsize
    return max(least, min(MOST_STEPS, HISTORY_BYTES // (parameters * real.itemsize)))


class Search(NamedTuple):
    l2: float
    # The best point so far.
    point: Point
    in_float64: bool
    passes: int = 0
    # Recent steps, oldest first, each with the change of the gradient that it made and their dot product.
    history: tuple[tuple[Array, Array, float], ...] = ()
    # The share of the next step to try; below 1 once a longer one has failed.
    length: float = 1.0
    # The relative gap when it last halved, and the passes since.
    halved_to: float = np.inf
    idle: int = 0
    # True if rounding, or too slow progress, keeps the search from the minimum.
    is_stuck: bool = False

    @property
    def real(self) -> DType:
        return FLOAT64 if self.in_float64 else FLOAT32

    def least(self, objective: Objective) -> float:
        """Returns a lower bound on the minimum."""
        if self.point.slope is None:
            return -np.inf
        return objective.value(self.point, self.l2) - objective.gap(self.point, self.l2)

    def has_converged(self, objective: Objective) -> bool:
        return objective.value(self.point, self.l2) <= (1 + AIM) * self.least(objective)

    def again_in_float64(self) -> "Search":
        return Search(self.l2, Point(self.point.parameters), True, self.passes)

    def trial(self, objective: Objective) -> Array:
        """The parameters for the next pass."""
        if self.point.slope is None:
            return self.point.parameters
        direction, shares = objective.gradient(self.point, self.l2).astype(self.real), []
        for step, change, product in reversed(self.history):
            shares.append(float(np.vdot(step, direction)) / product)
            direction -= shares[-1] * change
        # The latest step tells by what factor the assumed Hessian is off.
        _, latest, product = self.history[-1] if self.history else (None, None, 0.0)
        newton, assumed = objective.newton_step(direction, self.l2, latest)
        direction = (newton * (product / assumed if product and assumed else 1)).astype(self.real)
        for (step, change, product), share in zip(self.history, reversed(shares), strict=True):
            direction += (share - float(np.vdot(change, direction)) / product) * step
        return self.point.parameters - self.length * direction

    def after(self, found: Point, objective: Objective) -> "Search":
        """Returns the next state, given what a pass found at the parameters from `trial`."""
        search = self._replace(passes=self.passes + 1, idle=self.idle + 1)
        if self.point.slope is None:
            return search._replace(point=found)
        step, value = found.parameters - self.point.parameters, objective.value(self.point, self.l2)
        gradients = [objective.gradient(point, self.l2) for point in (self.point, found)]
        start, end = (float(np.vdot(step, gradient)) for gradient in gradients)
        rise, rounding = objective.value(found, self.l2) - value, float(np.finfo(self.real).eps)
        # Near the minimum rounding hides the fall in value, but not that in slope.
        has_fallen = rise <= 1e-4 * start or (rise <= 10 * rounding * value and end <= -0.8 * start)
        if has_fallen and start < 0 and isfinite(rise + end):
            search = search._moved(found, step, gradients[1] - gradients[0], objective)
        else:
            # Shorten the step to the minimum of the parabola through both values and the first slope.
            share = -start / (2 * (rise - start)) if rise > start and isfinite(rise + start) else 0.0
            search = search._replace(length=self.length * min(0.5, max(0.1, share)))
        is_noise = -start <= (10 * rounding) ** 2 * value or search.length < SHORTEST_STEP
        return search._replace(is_stuck=is_noise or search.idle > PATIENCE[self.real])

    def _moved(self, point: Point, step: Array, change: Array, objective: Objective) -> "Search":
        search = self._replace(point=point, length=1.0)
        pair = step.astype(self.real), change.astype(self.real)
        if 0 < (product := float(np.vdot(pair[0].astype(FLOAT64), pair[1]))) < np.inf:
            history = (*self.history, (*pair, product))
            search = search._replace(history=history[-remembered_steps(step.size, self.real) :])
        gap = objective.gap(point, self.l2) / (objective.value(point, self.l2) or 1)
        return search._replace(halved_to=gap, idle=0) if gap <= self.halved_to / 2 else search
