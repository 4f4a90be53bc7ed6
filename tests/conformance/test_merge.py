"""merge against exact rational sums."""

from fractions import Fraction
from functools import cache

import numpy as np
import oracle
import pytest
from conformance.samples import each_dtype, on_one_instruction_set

from xentcli import XentError

pytestmark = on_one_instruction_set

# Significant bits, and the exponents of the smallest and the largest value.
FORMATS = {
    "float16": (11, -24, 15),
    "bfloat16": (8, -133, 127),
    "float32": (24, -149, 127),
    "float64": (53, -1074, 1023),
}


def rational(array):
    return np.array([Fraction(float(value)) for value in oracle.exact(array)])


def last_place(value, dtype):
    bits, least, _ = FORMATS[dtype]
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    return Fraction(2) ** (max(least, exponent + 1 - bits) if value else least)


@cache
def case(dtype, count, weighted, based):
    """Inputs that cancel and that do not, over the dtype's range; and the sums with their bounds."""
    random, (_, least, most) = np.random.default_rng(count), FORMATS[dtype]
    exponents = [*random.integers(least, most - 8, 24), least + 3, least + 20, most - 8]
    values = np.ldexp(random.uniform(0.5, 2, (count + 1, 27)), exponents)
    values[:, :16] *= random.choice([-1, 1], (count + 1, 16))
    values[-1, :8] = -values[1, :8]
    base, *inputs = oracle.stored(values, dtype)
    weights = random.uniform(0.01, 1, count).round(3).tolist() if weighted else None
    start = rational(base) * based
    terms = [
        Fraction(w) * (rational(x) - start)
        for w, x in zip(weights or [Fraction(1, count)] * count, inputs, strict=True)
    ]
    sums = start + sum(terms)
    largest = np.abs([start, sums, *terms]).max(axis=0)
    return (
        inputs,
        {"weights": weights, "base": base if based else None},
        sums,
        [last_place(each, dtype) for each in largest],
    )


@each_dtype
def test_sums_are_within_one_unit_in_the_last_place(xent, dtype):
    for settings in [(3, False, False), (20, False, True), (9, True, False), (5, True, True)]:
        inputs, options, sums, bounds = case(dtype, *settings)
        result = xent.merge(inputs, output=True, **options)
        assert result.output.dtype.itemsize == inputs[0].itemsize
        assert all(np.abs(rational(result.output) - sums) <= bounds)


def test_a_thousand_float64_inputs_lose_nothing(xent):
    inputs = np.random.default_rng(0).uniform(1, 2, (1000, 3))
    inputs[[0, 999], 0] = 2.0**30, -(2.0**30)
    expected = [float(sum(rational(column)) / 1000) for column in inputs.T]
    assert xent.merge(list(inputs), output=True).output.tolist() == expected


@each_dtype
def test_a_value_that_is_equal_in_all_comes_out_unchanged(xent, dtype):
    bits, least, most = FORMATS[dtype]
    sizes = [0.0, 2.0**least, 3 * 2.0**least, 0.1, 1 / 3, 2.0**most * (2 - 2.0 ** (1 - bits)), np.inf]
    same = oracle.stored(np.array(sizes + [-size for size in sizes]), dtype)
    for count in (1, 3, 7, 19):
        for options in ({}, {"base": same}, {"base": same, "weights": np.linspace(-2, 3, count)}):
            result = xent.merge([same] * count, output=True, strict=True, **options)
            oracle.assert_same_bits(result.output, same)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_infinities_overflow_and_nan(xent, dtype):
    first, second = oracle.stored(np.array([[np.inf, 1, 1], [1, -np.inf, 3]]), dtype)
    result = xent.merge([first, second], output=True, strict=True, as_given=False)
    assert oracle.exact(result.output).tolist() == [np.inf, -np.inf, 2]
    oracle.assert_same_bits(xent.merge([first, second], weights=[0, 1], output=True).output, second)
    oracle.assert_same_bits(xent.merge([second], base=first, output=True).output, second)
    nans, large = oracle.stored(np.array([[1, np.nan, np.nan], [2.0 ** FORMATS[dtype][2], 1, 1]]), dtype)
    for inputs, weights, cause in (
        ([first, first], [1, -1], "NaN, the first because an infinity"),
        ([first] * 9 + [nans], None, r"NaN, the first because inputs\[9\] holds NaN"),
        ([large, large], [1, 1], "1 finite value would overflow"),
    ):
        with pytest.raises(XentError, match=cause):
            xent.merge(inputs, weights=weights, output=True, as_given=False)
    assert "2 NaNs" in xent.merge([nans, nans], output=True, as_given=False).warnings[0]


def test_mixed_dtypes_and_complex_values(xent):
    inputs = [oracle.stored(np.array([1.5, -2.0]), dtype) for dtype in oracle.FLOATS] + [np.array([4, 3])]
    result = xent.merge(inputs, output=True, dtype="float32")
    oracle.assert_same_bits(result.output, np.array([2, -1], np.float32))
    result = xent.merge(
        [np.array([1 + 2j], np.complex64), np.array([3.0]), np.array([5 + 7j])] * 3, output=True
    )
    oracle.assert_same_bits(result.output, np.array([3 + 3j], np.complex64))


@each_dtype
def test_the_ends_of_a_lerp_and_equal_values_are_exact(xent, dtype):
    params, update = oracle.stored(
        np.array([[6e4, -np.inf, 1, -0.0, -np.inf], [1e-3, 2, np.inf, -0.0, -np.inf]]), dtype
    )
    for scale, expected in ((0, params), (1, update)):
        result = xent.update(params, update, op="lerp", scale=scale, output=True, strict=True)
        oracle.assert_same_bits(result.output, expected)
    result = xent.update(params[3:], update[3:], op="lerp", scale=0.3, output=True, strict=True)
    oracle.assert_same_bits(result.output, params[3:])
