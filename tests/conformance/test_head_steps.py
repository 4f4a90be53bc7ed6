"""The steps of a model's own head, before and after the product."""

import re

import model_folders as models
import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set

import xentcli
from xentcli.backends import open_backend
from xentcli.backends.row_steps import Norm
from xentcli.dtypes import BFLOAT16

CLASSES = 23

pytestmark = on_one_instruction_set


def applied(backend, step, values):
    opened = open_backend(backend.name, 0)
    out = opened.empty(values.shape, np.dtype("float32"))
    stored = values.view(BFLOAT16) if values.dtype.kind == "V" else values
    opened.apply_step(step, stored, np.arange(len(values)), out)
    return np.asarray(out)


def assert_logits(xent, states, expected, sizes, **options):
    """Within 1e-5 of the sums of their terms' sizes."""
    result = xent.softmax(
        states, log=True, output=True, write={"logsumexp": True}, dtype="float32", **options
    )
    logits = oracle.exact(result.output) + result.logsumexp[..., None]
    assert (np.abs(logits - expected) <= 1e-5 * sizes).all()
    return result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_meets_its_bound(backend, centred, dtype):
    """Rows that are ordinary, far from 0, tiny beside the epsilon, and ruled by one feature."""
    states = models.random(4, 1001) * [[1], [1], [1e-4], [1]] + [[0], [200], [0], [0]]
    states[3, 7] = 6e4
    states, weight, bias = (
        oracle.stored(states, dtype),
        models.random(1001),
        models.random(1001, seed=1) * centred,
    )
    found = applied(backend, Norm(centred, 1e-5, np.float64(weight), np.float64(bias)), states)
    expected = models.normalised(states, weight, bias if centred else None, 1e-5)
    assert (np.abs(found - expected) <= 1e-7 * (np.abs(expected - bias) + np.abs(bias)) + 1e-12).all()


@pytest.mark.parametrize("name", models.ACTIVATIONS)
def test_an_activation_meets_its_bound(backend, name):
    values = np.float32([[*np.linspace(-12, 12, 997), -1e30, 1e30, 1e-20, -50, 50]])
    found = applied(backend, name.replace("new", "tanh"), values)
    assert (np.abs(found - models.ACTIVATIONS[name](oracle.exact(values))) <= 1e-7 * np.abs(values)).all()


@pytest.mark.parametrize(("dtype", "features"), [("float32", 1100), ("bfloat16", 24), ("float64", 24)])
def test_a_dense_layer_an_activation_and_a_norm(xent, tmp_path, dtype, features):
    members, states = models.bert(CLASSES, features), oracle.stored(models.random(2, 3, features), dtype)
    given, expected = models.bert_head(members, states)
    sizes = np.abs(given) @ np.abs(members["bert.embeddings.word_embeddings.weight"]).T
    folder = models.save_model(tmp_path / "m", members, model_type="bert")
    result = assert_logits(xent, states, expected, sizes, head=folder)
    assert result.head_steps == {"head": ["dense", "gelu", "norm", "product", "bias"]}


def test_a_final_norm_a_scale_and_a_cap(xent, tmp_path):
    members, states = models.llama(CLASSES, 40), models.random(5, 40, spread=30)
    config = {"output_multiplier": 3.0, "final_logit_softcapping": 2.0}
    folder = models.save_model(tmp_path / "m", members, model_type="muse_glimmer", text_config=config)
    given, matrix = (
        models.normalised(states, members["model.norm.weight"], epsilon=1e-5),
        members["lm_head.weight"],
    )
    expected, sizes = 2 * np.tanh(given @ matrix.T * 3 / 2), 3 * np.abs(given) @ np.abs(matrix).T
    result = assert_logits(xent, states, expected, sizes, head=folder, final_norm=True)
    assert result.head_steps == {"head": ["final_norm", "product", "scale", "cap"]}

    states, labels = np.float32(given), np.arange(5)
    gradient = xent.loss(states, labels, head=folder, backprop=True).backprop
    of_logits = oracle.loss(3 * oracle.exact(states) @ matrix.T, labels, softcap=2.0).backprop
    np.testing.assert_allclose(gradient, np.float64(3 * of_logits @ matrix), rtol=1e-4, atol=1e-5)


def test_a_row_s_bits_depend_on_no_budget_no_other_row_and_no_place(xent, backend, chunked, tmp_path):
    folder = models.save_model(tmp_path / "m", models.bert(CLASSES, 37), model_type="bert")
    states, labels = models.random(3, 300, 37), np.abs(samples.labels((3, 300, CLASSES))) % CLASSES
    whole = xent.loss(states, labels, head=folder, output=True, threads=1)

    stored = chunked(states, (2, 25, 16))
    with pytest.raises(xentcli.XentError, match="too small") as refusal:
        xent.loss(stored, labels, head=folder, output=True, memory="1KiB")
    least = re.search(r"use memory='(\w+)'", str(refusal.value))[1]
    cut = xent.loss(stored, labels, head=folder, output=True, memory=least)
    assert cut.blocks > whole.blocks

    mask, place = labels % 3 == 0, open_backend(backend.name, 0).place
    states[~mask], losses = np.nan, place(np.empty_like(whole.output))
    masked = xent.loss(place(states), labels, head=folder, mask=mask, output=losses, as_given=False)
    assert masked.nonfinite == 0
    for actual, expected in ((cut.output, whole.output), (np.asarray(losses)[mask], whole.output[mask])):
        if backend.name == "cuda":  # cuBLAS may sum otherwise in a product of another shape
            oracle.assert_close(actual, oracle.exact(expected))
        else:
            oracle.assert_same_bits(actual, expected)
