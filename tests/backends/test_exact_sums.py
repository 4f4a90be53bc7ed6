"""Sums by key against rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from xentcli.backends import open_backend
from xentcli.backends.exact_sums import COUNT, Key, rounded_sums, with_carries


@pytest.fixture(params=["numpy", "cpu"])
def sum_by_key(request):
    return open_backend(request.param).sum_by_key


@pytest.mark.parametrize("key_dtype", ["uint8", "int16", "int32", "uint64", "int64"])
@pytest.mark.parametrize(("dtype", "largest"), [("float32", 38), ("float64", 306)])
def test_sums_are_exact_though_they_cancel(sum_by_key, dtype, largest, key_dtype):
    random = np.random.default_rng(0)
    huge = random.normal(size=1000) * 10 ** random.uniform(-20, largest - 1, 1000)
    values = np.concatenate([huge, -huge, random.normal(size=1000) * 1e-20]).astype(dtype)
    first = np.tile(random.integers(-1, 5, 1000), 3).astype(key_dtype)
    second = np.tile(random.integers(-1, 2, 1000), 3).astype(np.int32)
    table = sum_by_key([Key(first, 4), Key(second, 2)], values)
    for line, (count, total) in enumerate(zip(table[:, COUNT], rounded_sums(table), strict=True)):
        chosen = values[(first == line // 2) & (second == line % 2)]
        assert count == len(chosen)
        assert total == pytest.approx(float(sum(map(Fraction, chosen.tolist()))), rel=5e-16, abs=0)
    np.testing.assert_array_equal(sum_by_key([Key(first, 4), Key(second, 2)], None)[:, 0], table[:, COUNT])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_have_the_same_bits_in_any_order_and_on_either_backend(sum_by_key, dtype):
    random = np.random.default_rng(1)
    values = (random.normal(size=5000) * 10 ** random.uniform(-60, 3, 5000)).astype(dtype)
    parts = [sum_by_key((), part) for part in np.array_split(random.permutation(values), 7)]
    assert rounded_sums(with_carries(sum(parts))) == rounded_sums(
        open_backend("numpy").sum_by_key((), values)
    )


def test_infinities_and_nan(sum_by_key):
    values = np.float32([np.inf, 1, -np.inf, 1, np.nan, 1, np.inf, -np.inf, 3e38, 3e38])
    sums = rounded_sums(sum_by_key([Key(np.arange(10) // 2, 6)], values))
    np.testing.assert_array_equal(sums, [np.inf, -np.inf, np.nan, np.nan, 2 * float(values[-1]), 0])


def test_many_rows_with_few_keys(sum_by_key):
    """The core takes another way where rows far outnumber keys. Key 0 fills a bin to the brim."""
    random = np.random.default_rng(2)
    any_bits = random.integers(1 << 32, size=6000, dtype=np.uint32).view(np.float32)
    finite = any_bits[np.isfinite(any_bits)]
    odd = np.float32([np.inf, -np.inf, np.inf, np.nan, 1e-45, -0.0])
    largest = np.full((1 << 20) + 5, np.finfo(np.float32).max)
    values = np.concatenate([largest, finite, odd])
    keys = np.concatenate([[0] * len(largest), random.choice([-1, 1, 2], len(finite)), [3, 4, 5, 5, 6, 6]])
    table = sum_by_key([Key(keys, 7)], values)
    mixed = [float(sum(map(Fraction, values[keys == key].tolist()))) for key in (1, 2)]
    expected = [len(largest) * float(largest[0]), *mixed, np.inf, -np.inf, np.nan, 2.0**-149]
    np.testing.assert_allclose(rounded_sums(table), expected, rtol=5e-16)
    np.testing.assert_array_equal(table[:, COUNT], np.bincount(keys[keys >= 0]))
