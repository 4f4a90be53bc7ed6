"""Which tensors `--head` stands for, and what is said when that is unclear or wrong."""

import json

import numpy as np
import oracle
import pytest
from safetensors.numpy import save_file

import xentcli

CLASSES, FEATURES = 11, 4
RANDOM = np.random.default_rng(0)
HIDDEN, HEAD, OTHER = (RANDOM.normal(size=(rows, FEATURES)) for rows in (3, CLASSES, CLASSES))
BIAS, LAYER = RANDOM.normal(size=CLASSES), RANDOM.normal(size=(FEATURES, FEATURES))
LABELS = np.array([0, 10, 5])
TIED = {"wte.weight": HEAD, "wpe.weight": OTHER[:7], "layer.weight": LAYER, "layer.bias": LAYER[0]}
UNTIED = {"embed.weight": OTHER, "lm_head.weight": HEAD}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tmp_path):
    def save(members, **config):
        (tmp_path / "m").mkdir()
        save_file(members, "m/model.safetensors")
        (tmp_path / "m/config.json").write_text(json.dumps({"vocab_size": CLASSES} | config))
        return "m"

    return save


@pytest.mark.parametrize(
    ("members", "suffix", "weight", "bias"),
    [
        (TIED, "", "wte.weight", None),
        (TIED, "/model.safetensors", "wte.weight", None),
        (TIED | {"lm_head.bias": BIAS}, "/", "wte.weight", "lm_head.bias"),
        (UNTIED, "", "lm_head.weight", None),
        (UNTIED | {"lm_head.bias": BIAS}, "", "lm_head.weight", "lm_head.bias"),
        ({"in.weight": OTHER, "out.weight": HEAD, "out.bias": BIAS}, "/out.weight", "out.weight", "out.bias"),
    ],
)
def test_a_checkpoint_stands_for_its_head(model, members, suffix, weight, bias):
    result = xentcli.softmax(HIDDEN, head=model(members) + suffix, output=True)
    oracle.assert_close(result.output, oracle.softmax(HIDDEN @ HEAD.T + (BIAS if bias else 0)))
    used = {"head": weight} | ({"head_bias": bias} if bias else {})
    assert result.heads == {option: f"m/model.safetensors/{key}" for option, key in used.items()}
    assert result.warnings == []


def test_a_given_bias_replaces_the_checkpoint_s(model):
    folder = model(UNTIED | {"lm_head.bias": BIAS})
    result = xentcli.softmax(HIDDEN, head=folder, head_bias=-BIAS, output=True)
    oracle.assert_close(result.output, oracle.softmax(HIDDEN @ HEAD.T - BIAS))


def test_a_layer_s_state_and_a_head_in_parts():
    np.savez("layer.npz", weight=HEAD, bias=BIAS)
    for number, part in enumerate(np.array_split(HEAD, 3)):
        np.save(f"part_{number}.npy", part)
    for options in ({"head": "layer.npz"}, {"head": "part_*.npy", "head_bias": "layer.npz/bias"}):
        result = xentcli.softmax(HIDDEN, output=True, **options)
        oracle.assert_close(result.output, oracle.softmax(HIDDEN @ HEAD.T + BIAS))


@pytest.mark.parametrize(
    ("members", "config", "message"),
    [
        (
            {"in.weight": OTHER, "out.weight": HEAD},
            {},
            r"no single member fits.*in\.weight.*out\.weight.*m/in",
        ),
        (TIED, {"tie_word_embeddings": False}, r"not tied.*wte\.weight \(11, 4\)"),
        (TIED, {"text_config": {"tie_word_embeddings": False}}, "not tied"),
        (TIED, {"vocab_size": 10}, r"no single member fits; its head could be wte\.weight"),
        (
            {"wte.weight": HEAD[:, :3].copy(), "x": BIAS},
            {},
            r"shape \(11, 3\).*needs a head of shape \(classes, 4\)",
        ),
        ({"lm_head.weight": OTHER.T[:, :9].copy(), "x": BIAS}, {}, "if it holds logits drop head"),
        ({"x": BIAS, "y": BIAS}, {}, "no matrix"),
        (UNTIED | {"lm_head.weight": HEAD.astype(np.int8)}, {}, "int8, so it is a quantised head; save the"),
        (UNTIED | {"lm_head.weight_scale": BIAS}, {}, "weight_scale, so its head is quantised"),
        (TIED | {"lm_head.qweight": np.ones((1, 11), np.int32)}, {}, "qweight, so its head is quantised"),
        (UNTIED | {"lm_head.bias": BIAS[1:]}, {}, r"shape \(10,\), but the bias of .* is 11 floats"),
    ],
)
def test_a_head_that_is_unclear_or_wrong_is_refused(model, tmp_path, members, config, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.loss(HIDDEN, LABELS, head=model(members, **config), output="out.npy")
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_logits_are_not_taken_for_the_states_of_a_transposed_head():
    head = RANDOM.normal(size=(32_000, FEATURES))
    with pytest.raises(xentcli.XentError, match="if it holds logits drop head"):
        xentcli.softmax(HIDDEN @ head.T, head=head, indices=True)
    assert xentcli.softmax(HIDDEN @ head.T, head=head, indices=True, as_given=True).classes == FEATURES


def test_a_damaged_config_is_refused(model, tmp_path):
    folder = model(TIED)
    (tmp_path / "m/config.json").write_text("[1")
    with pytest.raises(xentcli.XentError, match=r"m/config\.json is damaged"):
        xentcli.loss(HIDDEN, LABELS, head=folder)


def test_hidden_states_without_a_head_are_told_of_it(tmp_path):
    with pytest.raises(xentcli.XentError, match=r"hidden states.*head"):
        xentcli.loss(HIDDEN, LABELS, output="out.npy")
    with pytest.raises(xentcli.XentError, match=r"hidden states.*head"):
        xentcli.compare(HIDDEN @ HEAD.T, HIDDEN, output="out.npy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": HEAD, "from_probs": True}, "excludes"),
        ({"head_bias": BIAS}, "head_bias needs head"),
        ({"head": HEAD, "candidate_head": HEAD}, "excludes"),
        ({"head": HEAD, "axis": 0}, "last axis"),
        ({"head": HEAD, "classes": 12}, "11"),
    ],
)
def test_options_that_do_not_go_with_a_head(options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.compare(HIDDEN, HIDDEN, **options)
