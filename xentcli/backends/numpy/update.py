"""Sums of weighted terms, as backends/terms.py defines them."""

import numpy as np

from xentcli.backends.terms import LEADING_MASK, MAGNIFIED, SHRUNK, TINY, Terms, UpdateCounts, sums_per_value
from xentcli.dtypes import Array, is_float, narrow, widen

# Values summed at a time, so that temporaries stay in cache.
STRIP = 1 << 15


@np.errstate(all="ignore")
def sum_terms(terms: Terms, output: Array) -> UpdateCounts:
    if not is_float(output.dtype):
        if terms.base is None:
            output[...] = terms.values[0]
        else:
            (np.add if terms.weights[0] > 0 else np.subtract)(terms.base, terms.values[0], out=output)
        return UpdateCounts()
    count, rows = len(terms.values[0]), sums_per_value(terms.compensated)
    add_terms, finish = (_add_compensated, _finish_compensated) if terms.compensated else (_add, _finish)
    counts = UpdateCounts()
    for start in range(0, count, STRIP):
        span = slice(start, start + STRIP)
        strip = terms._replace(
            values=[widen(value[span], terms.real) for value in terms.values],
            base=None if terms.base is None else widen(terms.base[span], terms.real),
            earlier=None if terms.earlier is None else terms.earlier.reshape(rows, count)[:, span],
        )
        sums = add_terms(strip)
        if terms.last:
            counts = counts.plus(finish(strip, sums, output[span]))
        else:
            output.reshape(rows, count)[:, span] = sums
    return counts


def _same_bits(first: Array, second: Array) -> Array:
    return first.view(f"u{first.itemsize}") == second.view(f"u{second.itemsize}")


def _add(terms: Terms) -> Array:
    total = None if terms.earlier is None else terms.earlier[0]
    for value, (weight, _) in zip(terms.values, terms.split_weights(), strict=True):
        step = terms.real.type(weight) * (value - terms.base if terms.relative else value)
        if terms.relative:
            # Adding -0.0 changes nothing, not even the sign of a zero.
            step[_same_bits(value, terms.base)] = -0.0
        total = step if total is None else total + step
    return total


def _finish(terms: Terms, total: Array, output: Array) -> UpdateCounts:
    base = terms.real.type(-0.0) if terms.base is None else terms.base
    total = total if terms.divisor == 1 else total / terms.divisor
    rounded = narrow(base + total, output.dtype)
    stored = widen(rounded, terms.real)
    sizes = np.where(finite := np.isfinite(stored), np.abs(total), 0)
    counts = UpdateCounts(change=float(sizes.sum()), lost_change=float(sizes[stored == base].sum()))
    if not finite.all():
        overflowed = np.isinf(stored) & np.isfinite(base)
        # A lone term may overflow before it is added. Several are summed in a wider dtype, and cannot.
        lone = len(terms.values) == 1 and terms.earlier is None
        overflowed &= np.isfinite(terms.values[0] if lone else total)
        counts = counts._replace(overflowed=_count(overflowed), nans=_count(np.isnan(stored)))
    # Write last, since the output may be the base.
    output[...] = rounded
    return counts


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _two_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """Returns the rounded sum and its exact rounding error."""
    total = first + second
    share = total - first
    return total, (first - (total - share)) + (second - share)


def _add_compensated(terms: Terms) -> Array:
    base = np.full(len(terms.values[0]), -0.0) if terms.base is None else terms.base
    if terms.earlier is None:
        scale = np.where(np.abs(base) < TINY, MAGNIFIED, SHRUNK)
        total, error = base * scale, np.zeros_like(base)
    else:
        total, error, scale = terms.earlier
    for value, (leading_weight, rest_of_weight) in zip(terms.values, terms.split_weights(), strict=True):
        change = np.where((scale == SHRUNK) | (np.abs(value) < TINY), 1, SHRUNK / MAGNIFIED)
        total, error, scale = total * change, error * change, scale * change
        factor, lost = _two_sum(value * scale, -base * scale) if terms.relative else (value * scale, 0.0)
        leading = (factor.view(np.uint64) & np.uint64(LEADING_MASK)).view(np.float64)
        exact = leading_weight * leading
        rest = leading_weight * ((factor - leading) + lost) + rest_of_weight * factor
        if terms.relative:
            same = _same_bits(value, base)
            exact[same], rest[same] = -0.0, 0.0
        total, lost = _two_sum(total, exact)
        error = error + (lost + rest)
    return np.stack([total, error, scale])


def _finish_compensated(terms: Terms, sums: Array, output: Array) -> UpdateCounts:
    total, error, scale = sums
    finite = np.isfinite(total)
    # Beside an infinity the error is NaN, and an error of 0 would turn -0.0 into 0.0.
    output[...] = narrow(np.where(finite & (error != 0), total + error, total) / scale, output.dtype)
    stored = widen(output, terms.real)
    return UpdateCounts(overflowed=_count(finite & np.isinf(stored)), nans=_count(np.isnan(stored)))
