from itertools import cycle

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import LAYOUTS, TRANSFORMS, WIDTHS, each_dtype, each_real


def check(xent, given, a, b, axis=-1, **options):
    result = xent.compare(given(a, axis), given(b, axis), output=True, axis=axis, **options)
    oracle.assert_compare(result, oracle.compare(a, b, axis=axis, **options))
    assert result.output.dtype == (np.float64 if 8 in (a.itemsize, b.itemsize) else np.float32)
    return result


def disturbed(x, size=0.5, dtype=None):
    return oracle.stored(oracle.exact(x) + size * samples.logits(x.shape, seed=1, spread=1), dtype or x.dtype)


@each_dtype
def test_masked_and_non_finite_rows_stay_apart(xent, given, dtype):
    for shape, axis in LAYOUTS:
        clean, spoiled = samples.logits(shape, dtype), disturbed(samples.spoiled(shape, axis, dtype))
        assert check(xent, given, spoiled, clean, axis).nonfinite == 4
        assert check(xent, given, clean, spoiled, axis).nonfinite == 7
        assert check(xent, given, spoiled, disturbed(spoiled), axis).nonfinite == 4


def test_awkward_widths(xent, given):
    for width in WIDTHS:
        x = samples.logits((19 if width < 1000 else 2, width))
        check(xent, given, x, disturbed(x))


@each_dtype
def test_identical_rows_give_exactly_zero(xent, given, dtype):
    for shape, axis in LAYOUTS:
        x = samples.logits(shape, dtype)
        result = check(xent, given, x, x.copy(), axis, temperature=0.7)
        assert not result.output.any() and result.top1_agreement == 1


@each_real
def test_almost_equal_models(xent, given, dtype):
    for width in (10, 2003):
        x = samples.logits((14, width), dtype) - 80
        check(xent, given, x, disturbed(x, np.logspace(0.5, -6, 14)[:, None]))
        check(xent, given, x, disturbed(x + 123.4, np.logspace(0.5, -6, 14)[:, None]))


def test_distant_models(xent, given):
    for shape, axis in LAYOUTS:
        check(xent, given, samples.logits(shape, spread=60), samples.logits(shape, seed=1, spread=60), axis)


def test_temperature_softcap_and_probabilities(xent, given):
    for transform, (shape, axis) in zip(cycle(TRANSFORMS), LAYOUTS):
        x = samples.logits(shape)
        check(xent, given, x, disturbed(x, 0.01), axis, **transform)
        p, q = (oracle.stored(oracle.softmax(z, axis=axis), "float32") for z in (x, disturbed(x, 0.01)))
        check(xent, given, p, q, axis, from_probs=True)


def test_almost_equal_models_where_the_softcap_bites(xent, given):
    x = samples.logits((200, 13), spread=25) - 80
    for size, temperature in [(1e-2, 1.0), (1, 0.05)]:
        check(xent, given, x, disturbed(x, size), softcap=30.0, temperature=temperature)


def test_labels_mask_and_shift(xent, given):
    for shape, axis in LAYOUTS:
        x, labels = samples.logits(shape), samples.labels(shape, axis)
        mask = np.random.default_rng(0).random(labels.shape) < 0.8
        check(xent, given, x, disturbed(x), axis, labels=labels)
        check(xent, given, x, disturbed(x), axis, labels=labels, mask=mask, shift=True)
        check(xent, given, x, disturbed(x), axis, mask=mask)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_inputs_of_different_dtypes(xent, given, dtype):
    x = samples.logits((9, 150))
    assert check(xent, given, x, disturbed(x, 0.01, dtype)).warnings


def test_padded_vocabularies(xent, given):
    for axis, shape in [(-1, (9, 160)), (0, (160, 9))]:
        x = samples.logits(shape)
        check(xent, given, x, np.take(disturbed(x), range(150), axis), axis, classes=131)


def test_quantiles_and_the_worst_rows(xent, given):
    x = samples.logits((1001, 5))
    y = disturbed(x, 2)
    expected, result = oracle.compare(x, y), xent.compare(given(x), y, worst=4)
    quantiles = np.quantile(expected.output.astype(float), [0.5, 0.99])
    assert [result.kl_median, result.kl_p99] == pytest.approx(quantiles, rel=1e-2, abs=0)
    order = np.argsort(-expected.output)[:4]
    assert [row["index"] for row in result.worst] == order[:, None].tolist()
    assert [row["reference_top"] for row in result.worst] == expected.reference_top[order].tolist()
    assert [row["candidate_top"] for row in result.worst] == expected.candidate_top[order].tolist()
    oracle.assert_kl_close([row["kl"] for row in result.worst], expected.output[order])
