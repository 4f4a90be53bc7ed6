"""--fit-temperature: the temperature of least mean loss.

The loss is convex in b = 1 / temperature, so its slope rises with b and has at most one zero. Each
pass over the logits gives the slope and the curvature at one b.
"""

from collections.abc import Callable
from itertools import count
from math import exp, inf, isfinite, log, log1p, sqrt
from typing import NamedTuple

from xentcli.engine.job import Passes
from xentcli.errors import BadInputError
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing

LOWEST, HIGHEST = 1e-3, 1e3
# With the main pass, the logits are read at most ten times.
MOST_PASSES = 9
# Newton's method squares the error, so after a relative step this small it is far below 1e-3.
LAST_STEP = 4e-3
# The longest Newton step, as a share of the bracket's width in log b.
LONGEST_STEP = 0.7
SIGNIFICANT_DIGITS = 6


class Probe(NamedTuple):
    inverse: float
    slope: float
    curvature: float


class _Derivatives(Summing):
    name = "derivatives"
    columns = ("slope", "curvature")

    def of(self, band: Band) -> dict[str, KeyedSums]:
        return {name: KeyedSums.of(band, (), band.columns[name]) for name in self.columns}


def fit_temperature(main: RowPass) -> Passes[float]:
    numbers = count(1)

    def probe(inverse: float) -> Passes[Probe]:
        trial = main.without_outputs(f"fitting the temperature, pass {next(numbers)}", [_Derivatives()])
        trial.math = main.math._replace(temperature=1 / inverse)
        sums = ((yield trial) or {}).get(_Derivatives.name)
        return Probe(inverse, *(sums[name].total() if sums else 0.0 for name in _Derivatives.columns))

    inverse = yield from find_zero(probe, main.pieces[0].logits.source.name)
    return float(f"{1 / inverse:.{SIGNIFICANT_DIGITS}g}")


def find_zero(probe: Callable[[float], Passes[Probe]], name: str) -> Passes[float]:
    """The inverse temperature at which the slope is 0. `name` is that of the logits."""
    failure = f"no temperature from {LOWEST:g} to {HIGHEST:g} fits {name}"
    low = yield from probe(1 / HIGHEST)
    high = yield from probe(1 / LOWEST)
    if reason := _why_no_zero(low, high):
        raise BadInputError(f"{failure}: {reason}")
    # The slope levels off at both ends, where Newton's method would leap far away. Its log-odds between
    # those two levels are close to a straight line in log b.
    bottom, top = low.slope - low.inverse * low.curvature, high.slope + high.inverse * high.curvature / 2
    goal = _straightened(-bottom / top)[0]

    def newton(at: Probe) -> float:
        """The step in log b, or infinity where the slope is as level as rounding can tell."""
        above, below = at.slope - bottom, top - at.slope
        if above <= 0 or below <= 1e-5 * top or at.curvature <= 0:
            return inf
        height, gain = _straightened(above / below)
        return (goal - height) / (gain * at.inverse * at.curvature * (1 / above + 1 / below))

    for _ in range(MOST_PASSES - 2):
        # A step that nearly crosses the bracket has overshot before, and halving does better.
        longest = LONGEST_STEP * log(high.inverse / low.inverse)
        steps = [(newton(low), low), (newton(high), high)]
        guesses = sorted((abs(step), end.inverse * exp(step)) for step, end in steps if abs(step) < longest)
        found = yield from probe(guesses[0][1] if guesses else sqrt(low.inverse * high.inverse))
        if abs(found.slope) <= LAST_STEP * found.inverse * found.curvature:
            return found.inverse - (found.slope and found.slope / found.curvature)
        low, high = (found, high) if found.slope < 0 else (low, found)
    raise BadInputError(
        f"{failure}: the least loss lies between {1 / high.inverse:.4g} and {1 / low.inverse:.4g}, but "
        f"{MOST_PASSES} passes did not settle it; give one of those as --temperature"
    )


def _straightened(odds: float) -> tuple[float, float]:
    """Log-odds, flattened where confident rows make them grow exponentially; and the flattening's slope."""
    height = log(odds)
    return (height, 1.0) if height < 0 else (log1p(height), 1 / (1 + height))


def _why_no_zero(low: Probe, high: Probe) -> str | None:
    if not all(map(isfinite, (*low, *high))):
        return "the loss is not finite; look for NaN, infinities and labels of probability 0"
    if low.slope == high.slope == 0:
        return "the loss does not depend on it; check the labels, mask and weights"
    if high.slope <= 0:
        return (
            "the loss falls all the way to the lowest, as when every prediction is right; fit on rows that "
            "the model was not trained on"
        )
    if low.slope >= 0:
        return (
            "the loss falls all the way to the highest, so the logits do no better than a guess; check that "
            "the labels belong to them, and --shift"
        )
    return None
