"""Small integer types, and rows that are skipped because their chunks are absent."""

import numpy as np
import oracle
import pytest
import zarr
from conformance.samples import on_one_instruction_set

from xentcli import XentError

pytestmark = on_one_instruction_set

SHAPE = (3, 9, 10, 21)
LABELS = np.random.default_rng(0).integers(0, 3, SHAPE[1:], np.uint8)


def sample(shape, dtype="float32", seed=0):
    return (3 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("top_k", [None, 2])
def test_probabilities_as_bytes_and_classes_in_small_types(xent, top_k):
    logits = sample((255, 7, 9), "float16")
    logits[3, 2, 1] = np.nan
    options = {"axis": 0, "top_k": top_k, "output": True, "indices": True}
    exact = xent.softmax(logits, dtype="float64", **options)
    for small in (np.uint8, "uint16"):
        found = xent.softmax(
            logits, dtype=np.uint8, indices_dtype=small, write={"predicted": True}, **options
        )
        assert (found.output.dtype, found.nonfinite, found.predicted[2, 1]) == (np.uint8, 1, -1)
        assert np.abs(found.output - 255 * np.nan_to_num(exact.output)).max() < 0.501
        oracle.assert_same_bits(found.indices, exact.indices.astype(small))
        assert (found.indices[..., 2, 1] == np.iinfo(small).max).all()
    with pytest.raises(XentError, match=r"256 classes .* uint8 holds 255"):
        xent.softmax(sample((2, 256)), indices=True, indices_dtype="uint8")


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_unsigned_probabilities_are_taken_over_their_sum(xent, dtype):
    ours, theirs = np.random.default_rng(1).integers(1, 256, (2, *SHAPE)).astype(dtype)
    options = {"axis": 0, "from_probs": True, "output": True, "strict": True}
    oracle.assert_close(xent.softmax(ours, **options).output, oracle.softmax(np.log(1.0 * ours), axis=0))
    expected = oracle.loss(np.log(1.0 * ours), LABELS, axis=0).output
    oracle.assert_close(xent.loss(ours, LABELS, **options).output, expected)
    p, q = (each / each.sum(0) for each in (ours, theirs))
    kl = xent.compare(ours, theirs, **options).output
    np.testing.assert_allclose(kl, (p * np.log(p / q)).sum(0), 1e-5)
    with pytest.raises(XentError, match="integers"):
        xent.loss(ours, LABELS, z_loss=0.1, **options)
    with pytest.raises(XentError, match="from_probs"):
        xent.softmax(ours, output=True)


def test_skipped_rows_count_as_masked_ones(xent, tmp_path):
    logits, stored = sample(SHAPE), np.zeros(SHAPE[1:], bool)
    array = zarr.create_array(
        name := tmp_path / "x", shape=SHAPE, chunks=(2, 4, 5, 6), dtype="f4", fill_value=np.nan
    )
    for region in (np.s_[4:8, :5, 6:18], np.s_[8:, 5:, 18:], np.s_[:4, 5:, 6:12]):
        array[:, *region], stored[region] = logits[:, *region], True
    common = {"axis": 0, "output": True, "backprop": True, "reduction": "mean"}
    found = xent.loss(name, LABELS, missing="skip", strict=True, write={"rank": True}, **common)
    expected = oracle.loss(logits, LABELS, axis=0, mask=stored, reduction="mean")
    oracle.assert_loss(found, expected)
    assert not found.rank[~stored].any()

    top = xent.softmax(name, axis=0, top_k=2, indices=np.ones((2, *stored.shape), "i4"), missing="skip")
    np.testing.assert_array_equal(top.indices, np.argsort(-logits, 0)[:2] * stored)

    other = zarr.create_array(tmp_path / "y", shape=SHAPE, chunks=(3, 3, 10, 10), dtype="f4")
    other[:, 3:] = sample(SHAPE, seed=1)[:, 3:]
    stored[:3] = False
    found = xent.compare(name, tmp_path / "y", missing="skip", strict=True, **common)
    masked = xent.compare(logits, other[...], mask=stored, **common)
    assert found.ignored == masked.ignored
    for key in ("output", "backprop", "kl_mean"):
        np.testing.assert_allclose(getattr(found, key), getattr(masked, key), 1e-4, 1e-8)
