"""Every backend sums weighted terms to the same bits, however the terms are spread over calls."""

from itertools import product

import numpy as np
import oracle
import pytest
from conformance.conftest import backend  # noqa: F401

from xentcli.backends import open_backend
from xentcli.backends.numpy import NumpyBackend
from xentcli.backends.terms import MOST_TERMS, Terms, sums_per_value
from xentcli.dtypes import FLOAT32, FLOAT64

SPECIAL = [0.0, -0.0, 5e-324, 1e-310, 1e-130, 1e-40, 6e-8, 65504, 3.3e38, 1.7e308, np.inf, -np.inf, np.nan]


@pytest.fixture
def kernels(backend):  # noqa: F811
    return open_backend(backend.name, 0)


def samples(random, dtypes, length):
    """Arrays that hold special values in places, and agree with each other in others."""
    values = random.standard_normal((len(dtypes), length)) * 10.0 ** random.integers(-8, 5, length)
    values = np.where(random.random(values.shape) < 0.05, random.choice(SPECIAL, values.shape), values)
    values[:, ::5] = values[0, ::5]
    return [oracle.stored(row, dtype) for row, dtype in zip(values, dtypes, strict=True)]


def summed(kernels, terms, dtype, at_once):
    length = len(terms.values[0])
    output = np.empty(length, oracle.FLOATS[dtype])
    sums = np.empty(length * sums_per_value(terms.compensated), terms.real)
    for start in range(0, len(terms.values), at_once):
        span, last = slice(start, start + at_once), start + at_once >= len(terms.values)
        some = terms._replace(values=terms.values[span], weights=terms.weights[span], last=last)
        counts = kernels.update(some._replace(earlier=sums if start else None), output if last else sums)
    return output, counts


@pytest.mark.parametrize("compensated", [False, True])
def test_many_terms(kernels, compensated):
    random = np.random.default_rng(0)
    for (with_base, dtype), length in zip(
        product([False, True], oracle.FLOATS), [1, 7, 255, 257, 1031, 16, 8200, 2049], strict=True
    ):
        base, *values = samples(random, random.choice(list(oracle.FLOATS)[: 3 + compensated], 12), length)
        weights = random.standard_normal(len(values)).tolist()
        terms = Terms(FLOAT64, values, weights, base if with_base else None, with_base, 3, compensated)
        expected, counts = summed(NumpyBackend(), terms, dtype, len(values))
        for at_once in (MOST_TERMS, 1):
            found = summed(kernels, terms, dtype, at_once)
            oracle.assert_same_bits(found[0], expected)
            assert found[1][:2] == counts[:2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_one_term_in_arrays_long_enough_for_the_fastest_loops(kernels, dtype, monkeypatch):
    if device := getattr(kernels, "_device", None):
        monkeypatch.setattr(device, "specialises", True)
    base, value = samples(np.random.default_rng(1), [dtype] * 2, 20_011)
    for start, (given, relative) in product([0, 1], [(None, False), (base, False), (base, True)]):
        terms = Terms(FLOAT32, [value[start:]], [1.7], None if given is None else given[start:], relative)
        (found, counts), expected = (summed(each, terms, dtype, 1) for each in (kernels, NumpyBackend()))
        oracle.assert_same_bits(found, expected[0])
        assert counts[:2] == expected[1][:2]
        assert min(counts.overflowed, counts.nans) > 0


@pytest.mark.parametrize("specialised", [False, True])
def test_the_change_that_rounds_away_is_summed_by_size(kernels, specialised, monkeypatch):
    if device := getattr(kernels, "_device", None):
        monkeypatch.setattr(device, "specialises", specialised)
    steps = np.resize([2.0**-12, -(2.0**-11), 0.25, 0, -np.inf, np.nan], 6 * 1500)
    base, value = (oracle.stored(each, "bfloat16") for each in (np.ones_like(steps), steps))
    _, counts = summed(kernels, Terms(FLOAT32, [value], [1.0], base), "bfloat16", 1)
    lost = 1500 * 3 * 2.0**-12
    assert counts == pytest.approx((0, 1500, 1500 * 0.25 + lost, lost), rel=1e-4)


@pytest.mark.parametrize("count", [2, 3, 6, 8])
def test_a_mean_of_bfloat16_is_rounded_as_in_float64(kernels, count):
    """The core sums these in float32 wherever that is exact, so some lie on either side of that limit."""
    random, shape = np.random.default_rng(count), (count, 600, 32)
    spans = random.integers(1, 16, (shape[1], 1))
    exponents = random.choice([-133, -100, -12, 0, 110], (shape[1], 1)) + random.integers(0, spans, shape)
    values = np.ldexp(random.choice([-1, 0, 1, 1], shape) * random.uniform(1, 2, shape), exponents)
    arrays = [oracle.stored(row.ravel(), "bfloat16") for row in values]
    for inputs in (arrays, samples(random, ["bfloat16"] * count, 1031)):
        terms = Terms(FLOAT64, inputs, [1.0] * count, divisor=count)
        (found, counts), expected = (
            summed(each, terms, "bfloat16", count) for each in (kernels, NumpyBackend())
        )
        oracle.assert_same_bits(found, expected[0])
        assert counts[:2] == expected[1][:2]
