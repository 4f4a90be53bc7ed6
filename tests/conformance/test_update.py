from itertools import product

import numpy as np
import oracle
import pytest
from conformance.samples import each_dtype, on_one_instruction_set

from xentcli import XentError

pytestmark = on_one_instruction_set

OPS = ["assign", "add", "sub", "lerp"]
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]


def check(xent, params, update, op, as_given=False, **options):
    result = xent.update(params, update, op=op, output=True, as_given=as_given, **options)
    oracle.assert_same_bits(result.output, oracle.update(params, update, op, **options))
    assert (result.tensors, result.elements) == (1, params.size)
    return result


def floats(dtype, count=1031, seed=0):
    random = np.random.default_rng(seed)
    return oracle.stored(random.standard_normal(count) * 10.0 ** random.integers(-8, 5, count), dtype)


def extremes(dtype):
    """Zeros, subnormals, the largest values and those that are not finite, in every pairing."""
    least, most = {"float16": (6e-8, 65504), "float64": (5e-324, 1.7e308)}.get(dtype, (1e-40, 3.3e38))
    values = [0, least, 3 * least, 1, most, np.inf, np.nan]
    return oracle.stored(
        np.array(list(product(values + [-float(v) for v in values], repeat=2))).T.copy(), dtype
    )


@each_dtype
def test_each_op_gives_the_bits_of_numpy(xent, dtype):
    for op, (params, update) in product(OPS, [(floats(dtype), floats(dtype, seed=1)), extremes(dtype)]):
        check(xent, params, update, op, as_given=True, scale=0.3)
        if op != "lerp":
            check(xent, params, update, op, as_given=True)


@each_dtype
def test_every_mix_of_floats_is_rounded_once(xent, dtype):
    for case, (other, output) in enumerate(product(oracle.FLOATS, repeat=2)):
        op = OPS[(case + case // 4) % 4]
        check(xent, floats(dtype), floats(other, seed=1), op, as_given=True, scale=-1.7, dtype=output)


def test_awkward_sizes(xent):
    for count in (0, 1, 3, 15, 16, 17, 511, 513, 70_001):
        check(xent, floats("float16", count), floats("float32", count, 1), "add", as_given=True)
    check(xent, np.array(1.5, np.float32), np.array(0.25, np.float32), "sub")


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_and_wrap_only_as_given(xent, dtype):
    limits = np.iinfo(dtype)
    params, update = np.random.default_rng(0).integers(
        limits.min, limits.max, (2, 7, 37), dtype, endpoint=True
    )
    for op in OPS[:3]:
        check(xent, params, update, op, as_given=True)
    check(xent, params, update.astype(np.uint8), "add", as_given=True)
    ends, steps = np.array([limits.min, limits.max], dtype), np.array([1, -1], np.int8)
    check(xent, ends, steps, "add")
    check(xent, ends, ends[::-1].copy(), "assign")
    beyond = np.array([0, -1 if limits.min == 0 else limits.max + 1], "i8" if limits.min == 0 else "u8")
    for op, update, count in (("sub", steps, 2), ("add", np.abs(steps), 1), ("assign", beyond, 1)):
        with pytest.raises(XentError, match=f"{count} finite values? would overflow {ends.dtype}"):
            xent.update(ends, update, op=op, output=True, as_given=False)


def test_bool_is_assigned(xent):
    params, update = np.random.default_rng(0).random((2, 67)) < 0.5
    check(xent, params, update, "assign")


def test_integers_are_added_to_floats(xent):
    check(xent, floats("float32"), np.arange(-500, 531, dtype=np.int16), "add", scale=0.1)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_values(xent, dtype):
    params, update = (
        (floats("float64", 67, i) + 1j * floats("float64", 67, i + 2)).astype(dtype) for i in (0, 1)
    )
    for op in OPS:
        check(xent, params, update, op, scale=0.3)
    check(xent, params, update.astype(np.complex64), "add")
    check(xent, params, floats("float32", 67), "sub")


def test_steps_that_round_away_warn_and_those_that_lose_values_are_refused(xent):
    ones = np.ones(100, np.float16)
    assert check(xent, ones, ones, "add", scale=0.01).warnings == []
    assert check(xent, ones, 0 * ones, "add").warnings == []
    assert check(xent, np.inf * ones, 0 * ones, "add").warnings == []
    assert any("round" in warning for warning in check(xent, ones, ones, "add", scale=1e-5).warnings)
    assert check(xent, ones, -np.inf * ones, "add").warnings == []
    for params, update, cause in (
        (ones, 6e4 * ones, "100 finite values would overflow float16"),
        (ones, np.nan * ones, "update holds NaN"),
        (np.inf * ones, -np.inf * ones, "an infinity meets"),
    ):
        with pytest.raises(XentError, match=cause):
            xent.update(params, update, op="add", scale=2, output=True, as_given=False)
