from itertools import cycle

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import LAYOUTS, TRANSFORMS, WIDTHS, each_dtype, each_real


def check(xent, given, x, axis=-1, dtype=None, **transform):
    """Softmax, log-softmax and the argmax."""
    source, top = given(x, axis), oracle.argmax(x, axis=axis, **transform)
    for log in (False, True):
        result = xent.softmax(source, output=True, indices=True, axis=axis, log=log, dtype=dtype, **transform)
        expected = oracle.softmax(x, axis=axis, log=log, **transform)
        wanted = oracle.FLOATS.get(dtype, x.dtype)
        assert (result.output.dtype.kind, result.output.itemsize) == (wanted.kind, wanted.itemsize)
        oracle.assert_close(result.output, expected, slack=oracle.slack(x, axis=axis, **transform))
        oracle.assert_same_bits(result.indices, top.astype(np.int32))
        assert (result.rows, result.classes, result.nonfinite) == (top.size, x.shape[axis], (top < 0).sum())


@each_dtype
def test_masked_and_non_finite_rows_stay_apart(xent, given, dtype):
    for shape, axis in LAYOUTS:
        check(xent, given, samples.spoiled(shape, axis, dtype), axis)


def test_awkward_widths(xent, given):
    for width in WIDTHS:
        check(xent, given, samples.logits((19 if width < 1000 else 2, width)))


def test_every_axis(xent, given):
    for axis in (0, 1, 2, 3, -2):
        check(xent, given, samples.logits((5, 3, 17, 4)), axis)
    check(xent, given, samples.logits((9,)))
    check(xent, given, samples.logits((300, 2)), 0)


@each_real
def test_temperature_and_softcap(xent, given, dtype):
    for transform, (shape, axis) in zip(cycle(TRANSFORMS), LAYOUTS):
        check(xent, given, samples.spoiled(shape, axis, dtype), axis, **transform)


@each_real
def test_values_are_accurate_down_to_the_least_that_is_promised(xent, given, dtype):
    for width in (12, 600):
        x = np.random.default_rng(0).uniform(-75, 0, (6, width))
        x[:, 0] = 0
        check(xent, given, (x + np.array([0, 0.37, 37.3, -150, 1e4, -1e6])[:, None]).astype(dtype))


@each_dtype
def test_the_output_may_have_any_dtype(xent, dtype):
    for stored, (shape, axis) in zip(cycle(oracle.FLOATS), LAYOUTS):
        check(xent, lambda x, _: x, samples.logits(shape, stored), axis, dtype)


@each_dtype
def test_from_probs(xent, given, dtype):
    for shape, axis in LAYOUTS:
        check(xent, given, samples.soft_labels(shape, axis, dtype), axis, from_probs=True, temperature=2.0)


def test_probabilities_that_are_subnormal_negative_or_all_zero(xent, given):
    x = np.float32([[1e-42, 1, 0], [1e-40, 3e-40, 0], [0.5, -0.1, 0.6], [0, 0, 0]])
    check(xent, given, x, from_probs=True, temperature=4.0)


def test_the_argmax_alone_breaks_ties_to_the_lower_class(xent, given):
    for shape, axis in LAYOUTS:
        x = np.round(samples.logits(shape, spread=0.7))
        np.testing.assert_array_equal(
            xent.softmax(given(x, axis), indices=True, axis=axis).indices, x.argmax(axis)
        )


def test_softcap_does_not_tie_large_logits(xent, given):
    result = xent.softmax(given(np.float32([[500, 900, 700]])), indices=True, softcap=5.0)
    assert result.indices.tolist() == [1]


def test_a_log_softmax_that_overflows_its_dtype_warns(xent, given):
    x = np.float32([[0, -1e5, -np.inf]])
    assert xent.softmax(given(x), output=True, log=True).warnings == []
    result = xent.softmax(given(x), output=True, log=True, dtype="float16")
    assert result.output.tolist() == [[0, -np.inf, -np.inf]]
    assert any("overflow" in warning for warning in result.warnings)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5)])
def test_no_rows_give_empty_outputs(xent, shape):
    result = xent.softmax(np.zeros(shape, np.float32), output=True, indices=True)
    assert (result.output.shape, result.indices.shape, result.rows) == (shape, shape[:-1], 0)
