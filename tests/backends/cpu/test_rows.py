"""Each instruction set's row kernels against the oracle, at the shapes where their loops change."""

from itertools import product

import numpy as np
import oracle
import pytest
from backends.cpu.calls import DTYPES, WIDTHS, random_labels, random_logits, run

# Contiguous rows, planes wider and narrower than a vector, and a lone row.
SHAPES = [
    *((37, width, 1) for width in WIDTHS),
    *((2, width, 35) for width in (1, 4, 70, 140)),
    (13, 5, 3),
    (1, 3, 1),
    (1, 4099, 1),
]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def tile_widths(shape):
    """Whole rows, and three tiles."""
    return 0, -(-shape[1] // 3)


def spoiled(shape, dtype, seed=0):
    """Random logits whose first rows are masked in part, or not finite."""
    x = oracle.exact(random_logits(shape, dtype, seed))
    if shape[0] > 10:
        x[1, -1], x[2, 0], x[3], x[4, : shape[1] // 2], x[5, 1::2] = np.nan, np.inf, *[-np.inf] * 3
        x[6], x[6, 0], x[7] = -np.inf, np.nan, 1
    return oracle.stored(x, dtype)


def check_loss(found, expected):
    oracle.assert_close(found.values, expected.output, expected.output_scale)
    if found.output is not None:
        oracle.assert_close(found.output, expected.backprop, expected.backprop_scale)
    np.testing.assert_array_equal(found.predicted, np.where(expected.live, expected.predicted, -1))
    assert (found.totals.ignored, found.totals.nonfinite) == (expected.ignored, expected.nonfinite)
    np.testing.assert_allclose(found.totals.value_sum, found.values.sum(dtype=float), rtol=1e-12)


@each_dtype
@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
def test_softmax(core, dtype, log):
    for shape in SHAPES:
        x = spoiled(shape, dtype)
        expected, top = oracle.softmax(x, axis=1, log=log), oracle.argmax(x, axis=1)
        for tile in tile_widths(shape):
            found = run(core, "softmax", x, log=log, tile=tile)
            oracle.assert_close(found.output, expected)
            np.testing.assert_array_equal(found.predicted, top)
            assert found.totals.nonfinite == (top < 0).sum()


@each_dtype
def test_sparse_loss(core, dtype):
    for shape in SHAPES:
        x, labels = spoiled(shape, dtype), random_labels(shape)
        expected = oracle.loss(x, labels, axis=1)
        for emit, tile in product((False, True), tile_widths(shape)):
            found = run(core, "loss", x, labels=labels, emit=emit, tile=tile)
            check_loss(found, expected)
            assert found.totals.matches == (expected.live & (expected.predicted == labels)).sum()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_loss_with_every_option(core, dtype, dense):
    for shape in SHAPES[1::2]:
        random = np.random.default_rng(shape)
        x, labels = spoiled(shape, dtype), random_labels(shape)
        y = random.random(shape, np.float32) * (random.random(shape) < 0.7) if dense else labels
        weights = random.integers(0, 4, labels.shape) / 2
        options = {"temperature": 0.7, "softcap": 9.0, "z_loss": 0.01}
        options["class_weights"] = random.random(shape[1], np.float32)
        given = {"other": y} if dense else {"labels": y}
        expected = oracle.loss(x, y, axis=1, sample_weights=weights, label_smoothing=0.1, **options)
        for tile in tile_widths(shape):
            found = run(core, "loss", x, weights=weights, smoothing=0.1, tile=tile, **given, **options)
            check_loss(found, expected)
            assert found.totals.dense_weight_sum == pytest.approx(
                float(expected.weight_sum) * dense, rel=1e-6
            )


@each_dtype
def test_compare(core, dtype):
    for shape in SHAPES:
        x = spoiled(shape, dtype)
        noise = np.random.default_rng(0).standard_normal(shape) * np.logspace(1, -5, shape[0])[:, None, None]
        y = oracle.stored(oracle.exact(x) + noise, "float32")
        expected = oracle.compare(x, y, axis=1)
        for tile in tile_widths(shape):
            found = run(core, "compare", x, y, tile=tile)
            oracle.assert_kl_close(found.values, expected.output)
            assert found.totals.matches == round(expected.top1_agreement * expected.rows)


@each_dtype
def test_top_k(core, dtype):
    for shape in SHAPES:
        x = oracle.stored(np.round(oracle.exact(spoiled(shape, dtype))), dtype)
        values, indices = oracle.top_k(x, min(300, shape[1]), axis=1)
        for k, tile in product({min(k, shape[1]) for k in (1, 5, 70, 129, 300)}, tile_widths(shape)):
            found = run(core, "softmax", x, top_k=k, tile=tile)
            np.testing.assert_array_equal(found.top_indices, indices[:, :k])
            oracle.assert_close(found.output, values[:, :k])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_does_not_compound_over_tiles(core, dtype):
    x = np.stack([np.linspace(0, rise, 5000, dtype=dtype) for rise in (0, 0.01, 1, 30)])[..., None]
    x[0, 0] = 0.3
    y = np.full_like(x, 1 / 5000)
    check_loss(run(core, "loss", x, y, tile=1, emit_tile=0), oracle.loss(x, y, axis=1))
