import os

import numpy as np
import pytest

import xentcli

random = np.random.default_rng(0)
LOGITS = random.normal(size=(40, 6)).astype(np.float32)
LABELS = random.integers(0, 6, 40)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)

CASES = {
    "non-finite": (xentcli.softmax, [np.where(LOGITS > 2, np.inf, LOGITS)], {}),
    "overflowed": (xentcli.softmax, [LOGITS * 1e5], {"log": True, "dtype": "float16"}),
    "overflowed the": (xentcli.loss, [LOGITS * 1e5, LABELS], {"dtype": "float16"}),
    "is float16": (xentcli.compare, [LOGITS, LOGITS.astype(np.float16)], {}),
    "sum to 0": (xentcli.loss, [LOGITS, LABELS], {"mask": np.zeros(40)}),
    "round away": (xentcli.update, [LOGITS, LOGITS], {"op": "add", "scale": 1e-9}),
}


@pytest.mark.parametrize("message", CASES)
def test_a_warning_is_an_error_under_strict_and_nothing_is_published(tmp_path, message):
    job, inputs, options = CASES[message]
    (warning,) = job(*inputs, output=True, **options).warnings
    assert message in warning
    with pytest.raises(xentcli.XentError, match=message):
        job(*inputs, output=tmp_path / "new" / "out.npy", strict=True, **options)
    assert os.listdir(tmp_path) == []


def test_a_float16_mean_gradient_that_rounds_away():
    logits, labels = np.zeros((8000, 5000), np.float16), np.zeros(8000, int)
    (warning,) = xentcli.loss(logits, labels, backprop=True, reduction="mean").warnings
    assert "rounds to 0" in warning


def test_ordinary_inputs_raise_none():
    for job, inputs, options in [
        (xentcli.loss, [LOGITS, (PROBABILITIES * 1.02).astype(np.float16)], {}),
        (xentcli.loss, [PROBABILITIES, LABELS], {"from_probs": True}),
        (xentcli.loss, [np.log(PROBABILITIES), LABELS], {}),
        (xentcli.loss, [random.random((40, 6)), LABELS], {}),
        # As in a head's gradient, most steps round away, but they are next to none of the update.
        (xentcli.update, [LOGITS, np.where(LOGITS > 2, LOGITS, 1e-12 * LOGITS)], {"op": "sub"}),
        (xentcli.loss, [LOGITS[:0], LABELS[:0]], {}),
        (xentcli.softmax, [np.where(LOGITS < -1.5, -np.inf, LOGITS)], {"log": True}),
    ]:
        assert job(*inputs, output=True, strict=True, **options).warnings == []
