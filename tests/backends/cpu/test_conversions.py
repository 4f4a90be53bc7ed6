"""Loads, stores and counts of rounding, which each instruction set does its own way."""

from itertools import product

import numpy as np
import oracle
import pytest
from backends.cpu.calls import DTYPES, WIDTHS, Guarded, random_labels, random_logits, run

from xentcli.backends.numpy import NumpyBackend
from xentcli.backends.terms import Terms

each_short_type = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
each_real = pytest.mark.parametrize("real", ["float32", "float64"])


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(oracle.FLOATS[dtype])


def assigned(core, values, dtype, real):
    output = np.empty(len(values), oracle.FLOATS[dtype])
    core.update(Terms(np.dtype(real), [values], [1.0]), output)
    return output


@each_real
@each_short_type
def test_every_short_value_is_read_exactly(core, dtype, real):
    values = every_value(dtype)
    oracle.assert_same_bits(assigned(core, values, real, real), oracle.stored(values, real))


@each_real
@each_short_type
def test_values_at_and_beside_every_tie_are_rounded_once(core, dtype, real):
    values = oracle.exact(every_value(dtype))
    with np.errstate(all="ignore"):
        ties = (values[1:] + np.diff(values) / 2).astype(real)
        values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    oracle.assert_same_bits(assigned(core, values, dtype, real), oracle.stored(values, dtype))


@pytest.mark.parametrize("op", ["assign", "add", "sub", "lerp"])
def test_updates_of_every_mix_of_types(core, op):
    random = np.random.default_rng(0)
    for case, types in enumerate(product(DTYPES, repeat=3)):
        count = [*WIDTHS, 5000][case % (len(WIDTHS) + 1)]
        values = random.standard_normal((2, count)) * 10.0 ** random.integers(-9, 6, (2, count))
        params, given = map(oracle.stored, values, types)
        real, memory = np.dtype("float64" if "float64" in types else "float32"), Guarded()
        output = memory.empty(count, oracle.FLOATS[types[2]])
        weight, base = -0.3 if op == "sub" else 0.3, None if op == "assign" else params
        terms = Terms(real, [given], [weight], base, relative=op == "lerp")
        totals = core.update(terms, output)
        oracle.assert_same_bits(output, oracle.update(params, given, op, scale=0.3, dtype=types[2]))
        expected = NumpyBackend().update(terms, np.empty_like(output))
        assert (totals.overflowed, totals.nans) == (expected.overflowed, expected.nans)
        assert totals == pytest.approx(expected, rel=1e-5)  # the sizes of the changes are rough sums
        memory.assert_intact()


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_update_may_overwrite_its_params(core, dtype):
    params, given = (random_logits((3001,), dtype, seed) for seed in (0, 1))
    expected = oracle.update(params, given, "lerp", scale=0.25)
    real = np.dtype("float64" if dtype == "float64" else "float32")
    core.update(Terms(real, [given], [0.25], params, relative=True), params)
    oracle.assert_same_bits(params, expected)


@pytest.mark.parametrize("tile", [0, 4, 150])
@pytest.mark.parametrize("shape", [(21, 10, 1), (21, 301, 1), (3, 10, 7)])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_float16_gradient_counts_only_its_own_values(core, shape, tile, scale):
    x, labels = random_logits(shape, "float16"), random_labels(shape)
    found, expected = (
        run(backend, "loss", x, labels=labels, gradient_scale=scale, z_loss=0.1, tile=tile).totals
        for backend in (core, NumpyBackend())
    )
    assert found.overflowed + found.rounded_away > 0
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("tile", [0, 4])
@pytest.mark.parametrize("shape", [(21, 10, 1), (21, 301, 1), (3, 10, 7)])
def test_a_log_softmax_counts_its_overflows(core, shape, tile):
    found = run(core, "softmax", random_logits(shape, spread=3e4), log=True, dtype="float16", tile=tile)
    assert found.totals.overflowed == np.isinf(found.output).sum() > 0
