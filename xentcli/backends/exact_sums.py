"""Sums of floats that do not depend on their order, because they are kept as long whole numbers.

A table has a line of int64 for each key: its count of rows; with values, two numbers that are above 0 if it
has +inf and if it has -inf, where a NaN counts as both; and then the digits of its sum, lowest first. A
digit has 32 bits and room for carries. What a value holds below the lowest digit, 2^-160, is dropped.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT32, FLOAT64, Array

COUNT, PLUS_INFINITIES, MINUS_INFINITIES, FIRST_DIGIT = range(4)
DIGIT_BITS, LOWEST_EXPONENT = 32, -160
# These digits hold the sum of 2^32 of the largest values.
DIGITS = {FLOAT32: 10, FLOAT64: 39}


class Key(NamedTuple):
    # An integer for each row. A row is left out unless that is from 0 to `size - 1`.
    array: Array
    size: int


def new_table(keys: Sequence[Key], values: Array | None) -> Array:
    width = 1 if values is None else FIRST_DIGIT + DIGITS[values.dtype]
    return np.zeros((prod(key.size for key in keys), width), np.int64)


def joined_keys(keys: Sequence[Key], rows: int) -> Array:
    """Returns each row's line in the table, or -1 if the row is left out."""
    lines, kept = np.zeros(rows, np.int64), np.ones(rows, bool)
    for array, size in keys:
        array = to_host(array).astype(np.int64)
        lines, kept = lines * size + array, kept & (array >= 0) & (array < size)
    return np.where(kept, lines, -1)


@np.errstate(all="ignore")
def sum_by_key(keys: Sequence[Key], values: Array | None) -> Array:
    """`Backend.sum_by_key` in NumPy."""
    lines = joined_keys(keys, len(keys[0].array if values is None else values))
    table, kept = new_table(keys, values), lines >= 0
    count, lines = len(table), lines[kept]
    table[:, COUNT] = np.bincount(lines, minlength=count)
    if values is None:
        return table
    values = to_host(values)[kept].astype(FLOAT64)
    table[:, PLUS_INFINITIES] = np.bincount(lines[~(values < np.inf)], minlength=count)
    table[:, MINUS_INFINITIES] = np.bincount(lines[~(values > -np.inf)], minlength=count)
    rest = np.where(np.isfinite(values), values, 0)
    digit = np.maximum(0, (np.frexp(rest)[1] - 1 - LOWEST_EXPONENT) // DIGIT_BITS)
    # The 53 bits of a float64 touch at most three digits.
    for _ in range(3):
        exponent = LOWEST_EXPONENT + DIGIT_BITS * digit
        amount = np.trunc(np.ldexp(rest, -exponent))
        np.add.at(table, (lines, FIRST_DIGIT + digit), amount.astype(np.int64))
        rest, digit = rest - np.ldexp(amount, exponent), np.maximum(0, digit - 1)
    return table


def with_carries(table: Array) -> Array:
    """Moves each digit's excess into the next, in place, so that adding tables never overflows."""
    digits = table[:, FIRST_DIGIT:]
    carries = digits[:, :-1] >> DIGIT_BITS
    digits[:, :-1] -= carries << DIGIT_BITS
    digits[:, 1:] += carries
    return table


@np.errstate(all="ignore")
def rounded_sums(table: Array) -> Array:
    """Rounds each line's sum to float64, within two units in the last place. Without values it is 0."""
    if table.shape[1] <= FIRST_DIGIT:
        return np.zeros(len(table))
    digits = _carried_through(table[:, FIRST_DIGIT:].T.copy())
    signs = np.where(digits[-1] < 0, -1, 1)
    sums = np.zeros(len(table))
    for place, digit in enumerate(_carried_through(digits * signs)):
        sums += np.ldexp(digit.astype(FLOAT64), LOWEST_EXPONENT + DIGIT_BITS * place)
    above, below = (np.where(table[:, each], np.inf, 0) for each in (PLUS_INFINITIES, MINUS_INFINITIES))
    return sums * signs + above - below


def _carried_through(digits: Array) -> Array:
    """Propagates all carries in place, so that only the highest digit may be negative."""
    for place in range(len(digits) - 1):
        digits[place + 1] += digits[place] >> DIGIT_BITS
        digits[place] &= (1 << DIGIT_BITS) - 1
    return digits
