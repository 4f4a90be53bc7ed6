"""With a head, files, patterns and options work as they do on the logits that it gives."""

import numpy as np
import oracle
import pytest
import zarr

import xentcli

CLASSES, FEATURES = 1100, 6
RANDOM = np.random.default_rng(0)
# Multiples of 1/8, so that the logits are exact.
HIDDEN, HEAD = (np.float32(RANDOM.integers(-12, 13, (*rows, FEATURES)) / 8) for rows in [(4, 10), (CLASSES,)])
LOGITS = HIDDEN @ HEAD.T
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(-1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_figures(result, stored, *keys):
    for key in keys:
        np.testing.assert_allclose(
            getattr(result, key), getattr(stored, key), rtol=1e-4, atol=1e-7, err_msg=key
        )


def test_statistics_columns_and_a_fitted_temperature():
    write = dict.fromkeys(["rank", "logsumexp", "predicted", "sequence_sum"], True)
    options = {"write": write, "top_k": 5, "per_class": True, "fit_temperature": True, "mask": LABELS % 3}
    result, stored = (
        xentcli.loss(HIDDEN, LABELS, head=HEAD, **options),
        xentcli.loss(LOGITS, LABELS, **options),
    )
    assert_same_figures(result, stored, *write, "top_k_accuracy", "recall_mean", "temperature", "loss_mean")


def test_with_a_top_k_reference_the_head_is_the_candidate_s():
    top = xentcli.softmax(LOGITS[::-1], top_k=8, log=True, output=True, indices=True)
    options = {"reference_indices": top.indices, "output": True, "backprop": True}
    result = xentcli.compare(top.output, HIDDEN, head=HEAD, **options)
    stored = xentcli.compare(top.output, LOGITS, **options)
    assert_same_figures(result, stored, "output", "covered_mass")
    np.testing.assert_allclose(result.backprop, stored.backprop @ HEAD, atol=1e-5)


def test_heads_whose_products_differ_in_width():
    """Wide hidden states get narrower tiles."""
    wide, wide_head = (
        np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 2100)]) for array in (HIDDEN[::-1], HEAD)
    )
    result = xentcli.compare(
        wide, HIDDEN, reference_head=wide_head, candidate_head=HEAD, output=True, backprop=True
    )
    oracle.assert_compare(result, oracle.compare(LOGITS[::-1], LOGITS))
    expected = (oracle.softmax(LOGITS) - oracle.softmax(LOGITS[::-1])) @ HEAD
    np.testing.assert_allclose(result.backprop, np.float64(expected), atol=1e-5)


def test_batches_of_different_lengths():
    for number, length in enumerate([10, 7]):
        np.save(f"h_{number}.npy", HIDDEN[:, :length])
        np.save(f"y_{number}.npy", LABELS[:, :length])
    xentcli.loss("h_*.npy", "y_*.npy", head=HEAD, shift=True, backprop="g_*.npy")
    alone = xentcli.loss(HIDDEN[:, :7], LABELS[:, :7], head=HEAD, shift=True, backprop=True)
    np.testing.assert_allclose(np.load("g_1.npy"), alone.backprop, atol=1e-6)
    np.save("h_1.npy", HIDDEN[..., 1:])
    with pytest.raises(xentcli.XentError, match=r"h_0\.npy has width 6 but h_1\.npy has 5"):
        xentcli.softmax("h_*.npy", head=HEAD, indices="top_*.npy")


@pytest.mark.parametrize("chunks", [None, (3, 4, 300)])
def test_zarr_hidden_states_and_outputs(chunks):
    zarr.create_array("h.zarr", data=HIDDEN, chunks=(2, 5, 4))
    xentcli.softmax("h.zarr", head=HEAD, output="p.zarr", chunks=chunks)
    oracle.assert_same_bits(
        zarr.open_array("p.zarr")[...], xentcli.softmax(HIDDEN, head=HEAD, output=True).output
    )
    xentcli.loss("h.zarr", LABELS, head=HEAD, backprop="g.zarr", chunks=chunks)
    expected = xentcli.loss(HIDDEN, LABELS, head=HEAD, backprop=True).backprop
    oracle.assert_same_bits(zarr.open_array("g.zarr")[...], expected)


def test_probabilities_do_not_take_the_tall_chunks_of_hidden_states():
    zarr.create_array("h.zarr", shape=(1 << 16, FEATURES), chunks=(1 << 16, FEATURES), dtype="float32")
    result = xentcli.softmax("h.zarr", head=HEAD, output="p.zarr", dry_run=True)
    (planned,) = result.plan["tensors"]
    assert tuple(planned["shape"]) == (1 << 16, CLASSES)
    assert np.prod(planned["chunks"]) <= 1 << 20
    assert result.heads == {"head": "head"}


def test_a_chunked_head_is_counted_once_and_its_holes_are_said():
    holed = np.where(np.arange(CLASSES)[:, None] < 100, 0, HEAD)
    zarr.create_array("w.zarr", data=holed, chunks=(100, FEATURES))
    result = xentcli.loss(HIDDEN, LABELS, head="w.zarr", output=True, backprop=True, missing="fill")
    oracle.assert_same_bits(result.output, xentcli.loss(HIDDEN, LABELS, head=holed, output=True).output)
    assert result.bytes_read == HIDDEN.nbytes + LABELS.nbytes + HEAD.nbytes
    assert (result.missing_chunks, result.warnings) == (1, [])


def test_a_mean_s_gradient_that_float16_loses_is_said():
    hidden, head = HIDDEN.astype(np.float16), HEAD * 1e-7
    (said,) = xentcli.loss(hidden, LABELS, head=head, backprop=True, reduction="mean").warnings
    assert "rounds to 0 in float16" in said


def test_no_rows():
    result = xentcli.loss(HIDDEN[:0], LABELS[:0], head=HEAD, backprop=True)
    assert (result.rows, result.backprop.shape) == (0, (0, 10, FEATURES))


def test_a_file_named_as_hidden_states_is_refused_without_a_head():
    np.save("hidden_0.npy", HIDDEN)
    with pytest.raises(xentcli.XentError, match="named like hidden states"):
        xentcli.softmax("hidden_*.npy", indices=True)
