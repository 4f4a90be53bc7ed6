"""The oracle's checks can fail."""

import numpy as np
import oracle
import pytest

import xentcli

LOGITS, LABELS = np.float32([[1, 2, 4]]), [1]


def test_an_output_that_is_missing():
    with pytest.raises(AssertionError, match="backprop was asked for"):
        oracle.assert_loss(xentcli.loss(LOGITS, LABELS, output=True), oracle.loss(LOGITS, LABELS))
    with pytest.raises(AssertionError, match="output was asked for"):
        oracle.assert_compare(xentcli.compare(LOGITS, LOGITS), oracle.compare(LOGITS, LOGITS))


def test_an_output_that_is_slightly_wrong():
    result = xentcli.loss(LOGITS, LABELS, output=True, backprop=True)
    result.backprop *= 1.0001
    with pytest.raises(AssertionError, match="out of bounds"):
        oracle.assert_loss(result, oracle.loss(LOGITS, LABELS))
