"""Small inputs that established libraries get wrong, with answers that do not come from the oracle."""

import numpy as np
import oracle
import pytest
from conformance import samples

from xentcli import XentError

INF = np.inf


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=0)


def scored(xent, logits, labels, **options):
    return xent.loss(logits, np.array(labels), output=True, backprop=True, **options)


@pytest.mark.parametrize("label", [0, np.float32([1, 0])], ids=["sparse", "one-hot"])
def test_a_tiny_loss_and_its_gradient_are_not_zero(xent, given, label):
    result = scored(xent, given(np.float32([20, 0])), label)
    assert result.output == close(2.0611536e-9)
    assert result.backprop.tolist() == close([-2.0611536e-9, 2.0611536e-9])


def test_a_bfloat16_gradient_is_rounded_once(xent, given):
    result = scored(xent, given(oracle.stored([7, 0], "bfloat16")), 0)
    oracle.assert_same_bits(result.backprop, oracle.stored([-9.1105e-4, 9.1105e-4], "bfloat16"))


@pytest.mark.parametrize(
    ("dtype", "classes", "expected"), [("bfloat16", 100, 4.6051702), ("float16", 70_000, 11.156251)]
)
def test_sums_are_not_taken_in_16_bits(xent, given, dtype, classes, expected):
    result = scored(xent, given(np.zeros((2, classes), oracle.FLOATS[dtype])), [0, classes - 1])
    assert result.output.dtype == np.float32
    assert result.output.tolist() == close([expected] * 2)


def test_one_class_among_masked_ones_has_no_loss(xent, given):
    x = np.full(100_000, -INF, np.float32)
    x[50_000] = 10
    result = scored(xent, given(x), 50_000)
    assert (result.output, result.nonfinite) == (0, 0)
    assert not result.backprop.any()


def test_no_target_on_a_masked_class_adds_nothing(xent, given):
    result = scored(xent, given(np.float32([-INF, 0])), [0.0, 1.0])
    assert (result.output, result.backprop.tolist()) == (0, [0, 0])


def test_a_target_on_a_masked_class_has_infinite_loss_and_finite_gradient(xent, given):
    result = scored(xent, given(np.float32([[-INF, 0]])), [0])
    assert (result.output.tolist(), result.backprop.tolist(), result.nonfinite) == ([INF], [[-1, 1]], 1)


def test_labels_of_all_zeros_have_no_gradient(xent, given):
    result = scored(xent, given(np.float32([0, 0])), [0.0, 0.0])
    assert result.backprop.tolist() == [0, 0]


@pytest.mark.parametrize("label", [100, 2, -1, 2**32, 0.5])
def test_a_label_that_is_no_class_is_an_error(xent, given, label):
    with pytest.raises(XentError, match=str(label)):
        scored(xent, given(np.float32([[0, 1]])), [label])


@pytest.mark.parametrize("labels", [[1, 2], np.eye(3)[1:]], ids=["sparse", "one-hot"])
def test_a_weighted_mean_does_not_depend_on_the_form_of_labels(xent, given, labels):
    x = np.float32([[2.3, 2.1, 4.5], [4.2, 3.2, 5.1]])
    result = scored(xent, given(x), labels, class_weights=np.array([25, 25, 100]), reduction="mean")
    assert (result.loss_mean, result.weight_sum) == close((0.8704835, 125))


def test_the_mean_of_no_rows_is_null(xent, given):
    result = scored(xent, given(np.float32([[1, 2, 3]])), [-100], reduction="mean")
    assert (result.loss_sum, result.loss_mean, result.backprop.tolist()) == (0, None, [[0, 0, 0]])
    assert result.warnings


@pytest.mark.parametrize("gap", [20, 200, 1e30])
def test_small_probabilities_are_not_floored(xent, given, gap):
    assert scored(xent, given(np.float32([0, -gap])), 1).output == close(gap)


def test_left_padding_does_not_change_the_perplexity(xent, given):
    x, tokens = samples.logits((3, 6, 11)), np.random.default_rng(0).integers(0, 11, (3, 6))
    mask = np.arange(6) >= np.array([[0], [2], [4]])
    unpadded = [oracle.loss(x[i, 2 * i : -1], tokens[i, 2 * i + 1 :]).output for i in range(3)]
    result = xent.loss(given(x), tokens, mask=mask, shift=True)
    assert result.perplexity == close(float(np.exp(np.concatenate(unpadded).mean())))
    assert result.ignored == 9
