"""The weighted terms that a backend sums for update and merge.

    output = base + sum_i weight_i * (value_i - base)      if `relative`
    output = base + sum_i weight_i * value_i               otherwise, where the base may be absent

Terms are added in order, with no fused multiply-add and no flush of subnormals, and the result is
rounded once. So every backend gives the same bits, however the terms are spread over calls.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from xentcli.dtypes import Array, DType

# The most terms in one call. More are summed in several calls, which hand on running sums.
MOST_TERMS = 8

# A compensated sum is scaled by a power of two, so that it neither overflows nor loses bits among the
# subnormals: by MAGNIFIED while all its values are under TINY, and by SHRUNK from then on. That leaves room
# for a thousand weights whose magnitudes lie between 1e-30 and 1e30.
TINY, MAGNIFIED, SHRUNK = 2.0**-400, 2.0**600, 2.0**-128
# The product of two float64 values that have no more than this many significant bits is exact.
LEADING_BITS = 26
LEADING_MASK = (1 << 64) - (1 << (53 - LEADING_BITS))


class Terms(NamedTuple):
    """The terms of one call: flat arrays of one length, each of any float dtype.

    Integers and bools must share one dtype, and have one term with a weight of 1 or -1. Their sums wrap.
    """

    # The dtype of the arithmetic: float32 or float64.
    real: DType
    values: Sequence[Array]
    weights: Sequence[float]
    base: Array | None = None
    # If set, a value with the same bits as the base adds nothing, even if it is infinite.
    relative: bool = False
    # Divides the terms' sum, since no float weight is 1 / 3. It needs float64.
    divisor: int = 1
    # Rounding errors are summed too, and added at the end. Needs float64.
    compensated: bool = False
    # The running sums from the call for the earlier terms.
    earlier: Array | None = None
    # If False, the output gets running sums: `sums_per_value(compensated)` rows of `real`, flattened.
    last: bool = True

    def split_weights(self) -> list[tuple[float, float]]:
        """Splits each weight into its leading bits and the rest. A compensated sum's are divided first."""
        if not self.compensated:
            return [(weight, 0.0) for weight in self.weights]
        weights = []
        for weight in self.weights:
            fraction, exponent = math.frexp(weight / self.divisor)
            leading = math.ldexp(math.trunc(math.ldexp(fraction, LEADING_BITS)), exponent - LEADING_BITS)
            weights.append((leading, (weight - leading * self.divisor) / self.divisor))
        return weights


def sums_per_value(compensated: bool) -> int:
    """A compensated sum carries its error and its power of two with it."""
    return 3 if compensated else 1


class UpdateCounts(NamedTuple):
    """What became of the values of a float output. All are 0 until the last terms."""

    # The values for which finite inputs gave an infinity.
    overflowed: int = 0
    nans: int = 0
    # The sum of abs(value - base) over finite values, with a base of 0 if there is none. It is rough, since
    # it serves only a warning. Compensated sums give neither this nor the next.
    change: float = 0
    # The part of `change` in values that rounded back to the base.
    lost_change: float = 0

    def plus(self, other: "UpdateCounts") -> "UpdateCounts":
        return UpdateCounts(*map(operator.add, self, other))
