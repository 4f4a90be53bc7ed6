import doctest
import inspect

import ml_dtypes
import numpy as np
import oracle
import pytest

import xentcli

random = np.random.default_rng(0)
LOGITS = random.normal(size=(300, 11)).astype(np.float32)
LABELS = random.integers(0, 11, 300)


def test_public_names():
    assert sorted(xentcli.__all__) == ["XentError", "compare", "loss", "run", "softmax", "update"]
    assert all(inspect.getdoc(getattr(xentcli, name)) for name in xentcli.__all__)


def test_examples_in_docstrings():
    outcome = doctest.testmod(xentcli)
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("order", ["C", "F"])
def test_paths_and_arrays_mix(tmp_path, order):
    np.save(tmp_path / "logits.npy", LOGITS)
    buffer = np.empty(LOGITS.shape, np.float32, order)
    result = xentcli.loss(
        tmp_path / "logits.npy", LABELS.tolist(), output=tmp_path / "l.npy", backprop=buffer
    )
    expected = oracle.loss(LOGITS, LABELS)
    assert result.backprop is buffer
    assert result.outputs == {"output": result.output}
    oracle.assert_loss(result, expected)
    oracle.assert_close(np.load(result.output), expected.output)


def test_strided_swapped_and_bfloat16_arrays():
    for logits in (LOGITS[::-2, ::2], LOGITS.astype(">f4"), LOGITS.astype(ml_dtypes.bfloat16)):
        output = xentcli.softmax(logits, output=True).output
        assert output.dtype == logits.dtype.newbyteorder("=")
        oracle.assert_close(output, oracle.softmax(logits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backprop": np.empty((300, 11))}, "must be float32 of shape"),
        ({"backprop": np.empty((11, 300), np.float32)}, "must be float32 of shape"),
        ({"backprop": np.broadcast_to(np.float32(0), (300, 11))}, "read-only"),
        ({"backprop": LOGITS}, "shares memory"),
        ({"output": True, "scheduler": "127.0.0.1:1"}, "must be a path"),
        ({"label_smothing": 0.1}, "did you mean label_smoothing"),
        ({"mask": {"a": 1}}, "path or an array"),
        ({"fail_if": "accuracy<0.9"}, "accuracy<0.9"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.loss(LOGITS, LABELS, **options)


def test_an_array_updated_in_place_is_wholly_old_or_wholly_new():
    params = LOGITS.copy()
    with pytest.raises(xentcli.XentError, match="overflowed"):
        xentcli.update(params, LOGITS * 1e30, op="add", scale=1e30, in_place=True, strict=True)
    np.testing.assert_array_equal(params, LOGITS)
    assert xentcli.update(params, LOGITS, op="add", in_place=True).output is params
    np.testing.assert_array_equal(params, 2 * LOGITS)
