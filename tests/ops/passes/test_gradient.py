"""The head's gradient: a model's steps, files and patterns, rounding, and refusals."""

import json
from functools import partial

import numpy as np
import oracle
import pytest
import zarr
from conformance.test_head_gradient import BOTH, assert_sums, in_every_way, take  # noqa: F401
from model_folders import bert, bert_head, llama, random, save_model

import xentcli
from xentcli.backends.products.host import HostMultiplier
from xentcli.ops.logits import provider
from xentcli.ops.passes import head_gradient

CLASSES, FEATURES = 1030, 16
HIDDEN, HEAD, LABELS = random(12, FEATURES), random(CLASSES, FEATURES, spread=0.25), np.arange(12) * 80


def check(result, states, logits, labels=LABELS, slope=1.0, **options):
    expected = oracle.loss(logits, labels, **options)
    assert_sums(result, states, expected.backprop * slope, expected.backprop_scale * np.max(slope))


@pytest.mark.parametrize("kind", ["gemma2", "granite", "minicpm3"])
def test_it_goes_back_through_a_cap_or_a_scale(tmp_path, take, kind):  # noqa: F811
    members, bias = llama(CLASSES, FEATURES), random(CLASSES)
    config = {
        "final_logit_softcapping": 2.0,
        "logits_scaling": 4,
        "dim_model_base": 4,
        "hidden_size": FEATURES,
    }
    model = save_model(tmp_path / "model", members, model_type=kind, tie_word_embeddings=False, **config)
    run = partial(
        xentcli.loss, HIDDEN, LABELS, head=model, head_bias=bias, as_given=True, backprop=True, **BOTH
    )
    weight = oracle.exact(members["lm_head.weight"])
    # MiniCPM scales the states, so its bias has no part in that.
    states = oracle.exact(HIDDEN) / (4 if kind == "minicpm3" else 1)
    sums = states @ weight.T + bias
    logits = {"gemma2": 2 * np.tanh(sums / 2), "granite": sums / 4, "minicpm3": sums}[kind]
    slope = {"gemma2": np.cosh(sums / 2) ** -2, "granite": 0.25, "minicpm3": 1.0}[kind]
    back = (oracle.loss(logits, LABELS).backprop * slope) @ weight / (4 if kind == "minicpm3" else 1)
    for result in in_every_way(take, run):
        check(result, states, logits, slope=slope)
        np.testing.assert_allclose(result.backprop, np.float64(back), atol=1e-5)


def test_after_a_dense_layer_it_is_that_of_the_last_product(tmp_path, take):  # noqa: F811
    members = bert(CLASSES, FEATURES)
    model = save_model(tmp_path / "model", members, model_type="bert", architectures=["BertForMaskedLM"])
    for result in in_every_way(
        take, partial(xentcli.loss, HIDDEN, LABELS, head=model, as_given=True, **BOTH)
    ):
        check(result, *bert_head(members, HIDDEN))


def test_it_is_at_the_fitted_temperature_and_ignores_what_ignored_rows_hold(take):  # noqa: F811
    logits = oracle.exact(HIDDEN) @ HEAD.T
    labels = np.where(np.arange(12) == 5, -100, np.argsort(-logits)[range(12), np.arange(12) ** 2])
    hidden = np.where(labels[:, None] < 0, np.float32("nan"), HIDDEN)
    for result in in_every_way(
        take, partial(xentcli.loss, hidden, labels, head=HEAD, fit_temperature=True, **BOTH)
    ):
        check(result, HIDDEN, logits, labels, temperature=result.temperature)


@pytest.mark.parametrize("labels", [np.zeros(0, int), np.full(3, -100)])
def test_without_a_row_that_counts_it_is_zero(take, labels):  # noqa: F811
    run = partial(xentcli.loss, HIDDEN[: len(labels)], labels, head=HEAD, as_given=True, **BOTH)
    for result in in_every_way(take, run):
        assert result.head_backprop.shape == HEAD.shape
        assert not result.head_backprop.any() and not result.head_bias_backprop.any()


def test_a_pattern_with_chunked_outputs_has_one_gradient(tmp_path, monkeypatch, take):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    for name, rows in (("a", slice(5)), ("b", slice(5, None))):
        np.save(f"h_{name}.npy", HIDDEN[rows])
        np.save(f"y_{name}.npy", LABELS[rows])
    run = partial(xentcli.loss, "h_*.npy", "y_*.npy", head=HEAD, output="l_*.zarr", overwrite=True, **BOTH)
    for result in in_every_way(take, partial(run, reduction="mean")):
        check(result, HIDDEN, oracle.exact(HIDDEN) @ HEAD.T, reduction="mean")
    with pytest.raises(xentcli.XentError, match="a head has one gradient for all files"):
        run(head_backprop="g_*.npy")


def test_rows_that_are_absent_are_skipped(tmp_path, take):  # noqa: F811
    stored = zarr.create_array(tmp_path / "h.zarr", shape=HIDDEN.shape, chunks=(3, FEATURES), dtype="float32")
    stored[:3], stored[9:] = HIDDEN[:3], HIDDEN[9:]
    run = partial(xentcli.loss, tmp_path / "h.zarr", LABELS, head=HEAD, missing="skip", **BOTH)
    for result in in_every_way(take, run):
        check(result, HIDDEN, oracle.exact(HIDDEN) @ HEAD.T, mask=np.arange(12) % 9 < 3)


def test_a_config_file_takes_a_step_of_descent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"h": HIDDEN, "y": LABELS, "w": HEAD.T.copy()}.items():
        np.save(f"{name}.npy", array)
    loss = {"command": "loss", "logits": "h.npy", "labels": "y.npy", "head": "w.npy"}
    update = {"command": "update", "params": "w.npy", "update": "g.zarr", "op": "sub", "scale": 0.01}
    steps = [loss | {"head_backprop": "g.zarr"}, update | {"output": "v.npy"}, loss | {"head": "v.npy"}]
    (tmp_path / "step.yaml").write_text(json.dumps({"steps": steps}))
    before, _, after = xentcli.run("step.yaml").steps
    slope = (zarr.open_array("g.zarr")[...] ** 2).sum()
    assert before["loss_sum"] - after["loss_sum"] == pytest.approx(0.01 * slope, rel=0.02)


def test_a_dry_run_lists_it_and_writes_nothing(tmp_path):
    result = xentcli.loss(HIDDEN, LABELS, head=HEAD, head_bias_backprop=tmp_path / "b.npy", dry_run=True)
    assert [tuple(each["shape"]) for each in result.plan["tensors"]] == [(CLASSES,)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("most_small", [0, 1 << 20])
def test_what_float16_cannot_hold_is_told(monkeypatch, most_small):
    monkeypatch.setattr(head_gradient, "MOST_SMALL_ELEMENTS", most_small)
    result = xentcli.loss(HIDDEN * 1e5, LABELS, head=HEAD / 1e5, dtype="float16", head_backprop=True)
    (warning,) = result.warnings
    assert warning.startswith(f"{np.isinf(result.head_backprop).sum()} finite values overflowed")


def test_it_needs_the_candidates_head():
    with pytest.raises(xentcli.XentError, match=r"head_backprop needs head$"):
        xentcli.loss(HIDDEN, LABELS, head_backprop=True)
    with pytest.raises(xentcli.XentError, match="head_bias_backprop needs head or candidate_head"):
        xentcli.compare(HIDDEN, HIDDEN @ HEAD.T, reference_head=HEAD, head_bias_backprop=True)


def test_a_great_many_like_rows_meet_the_bound(monkeypatch):
    """Equal terms all round the same way."""
    monkeypatch.setattr(head_gradient, "MOST_SMALL_ELEMENTS", 0)
    monkeypatch.setattr(HostMultiplier, "summed_rows", 1 << 15)
    hidden, count = np.float32([np.linspace(0.1, 0.9, 8)]), 2_000_000
    labels = np.zeros(count, np.uint8)
    result = xentcli.loss(hidden.repeat(count, 0), labels, head=np.zeros((2, 8), np.float32), **BOTH)
    of_logits = np.array([[-0.5, 0.5]]) * count
    assert_sums(result, hidden, of_logits, of_logits)


def test_a_block_of_several_tiles_reads_a_chunked_reference_once(tmp_path, monkeypatch):
    monkeypatch.setattr(head_gradient, "MOST_SMALL_ELEMENTS", 0)
    head, teacher = random(9000, FEATURES, spread=0.25), random(12, 9000)
    zarr.create_array(tmp_path / "t.zarr", data=teacher, chunks=(5, 9000))
    run = partial(xentcli.compare, tmp_path / "t.zarr", HIDDEN, candidate_head=head, threads=1, **BOTH)
    shared, widths, get = run(), set(), provider._StoredTiles.load

    def noting(self, span, slot):
        widths.add(span[1] - span[0])
        return get(self, span, slot)

    monkeypatch.setattr(head_gradient.HeadGradientPass, "_try_sharing_sums", lambda *_: False)
    monkeypatch.setattr(provider._StoredTiles, "load", noting)
    oracle.assert_same_bits(run().head_backprop, shared.head_backprop)
    assert 2 * 960 in widths
    p, q = oracle.softmax(teacher), oracle.softmax(oracle.exact(HIDDEN) @ head.T)
    assert_sums(shared, HIDDEN, q - p, np.maximum(p, q))
