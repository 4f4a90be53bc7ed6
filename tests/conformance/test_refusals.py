"""The doubts that rest on what the kernels count."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set

from xentcli import XentError

pytestmark = on_one_instruction_set

X = samples.logits((5, 131), spread=1)
P = oracle.softmax(X).astype(np.float32)


@pytest.mark.parametrize("row", [1.1 * P[3], np.eye(131)[0] * 2 - np.eye(131)[130]], ids=["sum", "negative"])
def test_dense_labels_that_are_no_distribution(xent, given, row):
    labels = P * np.float32([[1], [1.03], [0], [1], [1]])
    assert xent.loss(given(X), labels, as_given=False).warnings == []
    labels[3] = row
    with pytest.raises(XentError, match="negative values or whose sum is not 1"):
        xent.loss(given(X), labels, as_given=False)


def test_probabilities_and_logits_are_not_taken_for_each_other(xent, given):
    assert xent.compare(given(P), 1.03 * P, from_probs=True, as_given=False).kl_max < 1e-9
    for inputs, options, message in [
        ([P, X], {}, "looks like probabilities"),
        ([1.1 * P, P], {"from_probs": True}, "whose sum is not 1"),
        ([np.log(P), P], {"from_probs": True}, "negative values"),
    ]:
        with pytest.raises(XentError, match=message):
            xent.compare(given(inputs[0]), inputs[1], as_given=False, **options)
