"""A model's own logits from its folder, and what is refused. tests/peers has every family."""

import re
from pathlib import Path

import model_folders as models
import numpy as np
import oracle
import pytest
from command import xent
from model_folders import random

import xentcli
from xentcli.ops.logits.heads.families import FAMILIES

CLASSES, FEATURES = 11, 64
LLAMA, BERT = models.llama(CLASSES, FEATURES), models.bert(CLASSES, FEATURES)
EMBEDDINGS, MATRIX, WEIGHT = LLAMA.values()
TIED = {key: value for key, value in LLAMA.items() if key != "lm_head.weight"}
BEFORE_NORM = random(2, 9, FEATURES, spread=20)
STATES = np.float32(models.normalised(BEFORE_NORM, WEIGHT))
PRODUCT, BIAS = oracle.exact(STATES) @ MATRIX.T, random(CLASSES)
LABELS = np.arange(18).reshape(2, 9) % CLASSES


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda members, name="m", **config: models.save_model(Path(name), members, **config)


def assert_gives(logits, states=STATES, **options):
    result = xentcli.softmax(states, output=True, **options)
    np.testing.assert_allclose(result.output, np.float64(oracle.softmax(logits)), rtol=1e-4)
    assert result.warnings == []
    return result


def refused(message, states=STATES, **options):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.loss(states, LABELS, output="out.npy", **options)
    assert not list(Path().glob("*out*"))


def capped(logits, cap):
    return cap * np.tanh(logits / cap)


@pytest.mark.parametrize(
    ("config", "logits", "steps"),
    [
        ({"model_type": "llama", "logit_scale": 0.5, "final_logit_softcapping": 1}, PRODUCT, "product"),
        ({"model_type": "granite", "logits_scaling": 8}, PRODUCT / 8, "product scale"),
        ({"model_type": "granite"}, PRODUCT, "product"),
        ({"model_type": "hyperclovax", "logits_scaling": 2}, PRODUCT * 2, "product scale"),
        ({"model_type": "minicpm3", "hidden_size": 64, "dim_model_base": 16}, PRODUCT / 4, "scale product"),
        ({"model_type": "beam"}, capped(PRODUCT, 30), "product cap"),
        ({"model_type": "beam", "final_logit_softcapping": None}, PRODUCT, "product"),
        (
            {"model_type": "inkling_text", "unpadded_vocab_size": 9},
            PRODUCT[..., :9] / 24,
            "scale product cut",
        ),
        (
            {"model_type": "llava", "text_config": {"model_type": "granite", "logits_scaling": 8}},
            PRODUCT,
            "product",
        ),
        ({"model_type": "llava", "text_config": {"model_type": "of_next_year"}}, PRODUCT, "product"),
        ({"logits_scaling": 8}, PRODUCT, "product"),
    ],
)
def test_the_type_says_which_keys_count_and_what_their_absence_means(model, config, logits, steps):
    folder = model(LLAMA, **config)
    assert assert_gives(logits, head=folder).head_steps == {"head": steps.split()}
    assert assert_gives(PRODUCT, head=folder, plain_head=True).head_steps == {"head": ["product"]}


@pytest.mark.parametrize(
    "name", ["m", "m/", "m/lm_head.weight", *(f"m/model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))]
)
def test_any_shard_and_the_head_s_member_stand_for_the_model(model, name):
    model(LLAMA, shards=3, model_type="granite", logits_scaling=8)
    assert_gives(PRODUCT / 8, head=name)


def test_a_shard_whose_fellows_are_absent_serves_if_it_has_all_that_is_needed(model):
    model(LLAMA, shards=3, model_type="granite", logits_scaling=8)
    Path("m/model-00003-of-00003.safetensors").unlink()
    assert_gives(PRODUCT / 8, head="m/model-00002-of-00003.safetensors")
    refused(
        r"needs model\.norm\.weight, from m/model-00003",
        head="m/model-00002-of-00003.safetensors",
        final_norm=True,
    )
    refused(r"needs lm_head\.weight, from m/model-00002", head="m/model-00001-of-00003.safetensors")


def test_embeddings_are_the_head_only_if_they_are_tied(model):
    logits, config = oracle.exact(STATES) @ EMBEDDINGS.T, {"model_type": "granite", "logits_scaling": 8}
    model(TIED, "tied", tie_word_embeddings=True, **config)
    for name in ("tied", "tied/model.safetensors", "tied/model.embed_tokens.weight"):
        assert_gives(logits / 8, head=name)
    assert_gives(logits, head=model(LLAMA, **config) + "/model.embed_tokens.weight")
    refused(r"no lm_head\.weight, and its embeddings are not tied", head=model(TIED, "base", **config))


def test_each_input_of_compare_has_its_own_steps(model):
    heads = {
        f"{role}_head": model(LLAMA, role, model_type="granite", logits_scaling=divisor)
        for role, divisor in (("reference", 2), ("candidate", 0.5))
    }
    result = xentcli.compare(STATES, STATES, output=True, temperature=3, **heads)
    oracle.assert_compare(result, oracle.compare(PRODUCT / 2, PRODUCT * 2, temperature=3))
    assert result.head_steps == {option: ["product", "scale"] for option in heads}


def test_the_job_s_options_come_after_the_model_s_steps_or_replace_them(model):
    config = {"output_multiplier": 0.25, "final_logit_softcapping": 0.5}
    folder = model(LLAMA, model_type="muse_glimmer", text_config=config)
    assert_gives(capped(PRODUCT / 4, 0.5) / 2, head=folder, temperature=2)
    assert_gives(capped(PRODUCT / 4, 3), head=folder, softcap=3)
    refused("divides its logits by 4.*drop it, or add plain_head", head=folder, temperature=4)
    assert_gives(capped(PRODUCT / 4, 0.5) / 4, head=folder, temperature=4, as_given=True)
    assert_gives(PRODUCT / 4, head=folder, temperature=4, plain_head=True)


def test_t5_scales_its_states_and_not_a_bias(model):
    members = {"shared.weight": MATRIX, "decoder.final_layer_norm.weight": WEIGHT}
    folder = model(members, model_type="t5", d_model=FEATURES)
    assert_gives(PRODUCT / 8 + BIAS, head=folder, head_bias=BIAS)
    later = model(members | {"lm_head.weight": MATRIX}, "later", model_type="t5", tie_word_embeddings=False)
    assert_gives(PRODUCT, head=later)


def test_biases_under_other_names(model):
    folder = model({"model.shared.weight": MATRIX, "final_logits_bias": BIAS[None]}, model_type="bart")
    assert_gives(PRODUCT + BIAS, head=folder)
    assert_gives(PRODUCT - BIAS, head=folder, head_bias=-BIAS)
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): BERT[key] for key in BERT
    }
    assert_gives(models.bert_head(BERT, STATES)[1], head=model(old, "old", model_type="bert"))


@pytest.mark.parametrize(
    ("members", "config", "message"),
    [
        (LLAMA, {"model_type": "of_next_year"}, "of_next_year, which xent does not know; add plain_head"),
        (LLAMA, {"model_type": "chameleon"}, "a mask of the image tokens.*plain_head"),
        (LLAMA, {"model_type": "xlm", "asm": True}, "adaptive softmax"),
        (
            LLAMA,
            {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]},
            "not a language",
        ),
        (LLAMA | {"model.lm_head.weight": EMBEDDINGS}, {"model_type": "llama"}, "holds both"),
    ],
)
def test_a_head_that_is_not_known_is_never_guessed(model, members, config, message):
    folder = model(members | {"classifier.weight": MATRIX[:3]}, vocab_size=CLASSES, **config)
    for name in ("", "/model.safetensors", "/lm_head.weight", "/model.embed_tokens.weight"):
        refused(message, head=folder + name, as_given=True)
    assert_gives(PRODUCT, head=folder, plain_head=True)
    assert_gives(PRODUCT[..., :3], head=f"{folder}/classifier.weight")


@pytest.mark.parametrize(
    ("members", "config", "options", "message"),
    [
        (
            dict(list(BERT.items())[:1]),
            {"model_type": "bert"},
            {},
            r"no cls\.predictions\.transform\.LayerNorm",
        ),
        (BERT, {"model_type": "bert", "hidden_act": "mish"}, {}, "hidden_act mish.*plain_head"),
        (BERT, {"model_type": "bert"}, {"backprop": True}, "does not go through the dense layer"),
        (BERT, {"model_type": "bert"}, {"final_norm": True}, "no final norm"),
        (LLAMA, {"model_type": "llama"}, {"final_norm": True, "backprop": True}, "through the final norm"),
        (LLAMA, {}, {"final_norm": True}, "plain head, which has no final norm"),
        (LLAMA, {"model_type": "llama"}, {"final_norm": True, "plain_head": True}, "excludes"),
        (
            LLAMA,
            {"model_type": "granite", "logits_scaling": "8"},
            {},
            "logits_scaling '8', which is no positive",
        ),
        (LLAMA, {"model_type": "inkling_text", "unpadded_vocab_size": 9}, {"classes": 10}, "has 9; lower it"),
        (TIED | {"lm_head.qweight": np.ones((1, 11), np.int32)}, {"model_type": "gemma"}, {}, "quantised"),
    ],
)
def test_what_cannot_be_done_is_named(model, members, config, options, message):
    refused(message, head=model(members, **config), **options)


def test_an_adapter_is_refused(model):
    folder = Path(model({"base_model.model.lm_head.lora_A.weight": MATRIX, "base_layer.weight": EMBEDDINGS}))
    (folder / "config.json").rename(folder / "adapter_config.json")
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    for name in ("m", "m/adapter_model.safetensors", "m/base_model.model.lm_head.lora_A.weight"):
        refused("merge the adapter", head=name)


@pytest.mark.parametrize("factor", [1, 1e-3, 0.06])
def test_states_from_before_the_final_norm_need_it(model, factor):
    """They may be larger than what the norm gives, or smaller, or of the same size on average."""
    folder, states = model(LLAMA, model_type="llama"), BEFORE_NORM * np.float32(factor)
    refused("cannot have come out of the final norm.*final_norm.*plain_head", states, head=folder)
    assert_gives(models.normalised(states, WEIGHT) @ MATRIX.T, states, head=folder, final_norm=True)
    for option in ("as_given", "plain_head"):
        assert xentcli.loss(states, LABELS, head=folder, **{option: True}).head_steps == {"head": ["product"]}


def test_one_wrong_file_of_a_pattern_is_refused(model):
    for number, states in enumerate([STATES[0], STATES[1], BEFORE_NORM[0], STATES[0]]):
        np.save(f"states_{number}.npy", states)
    with pytest.raises(xentcli.XentError, match="cannot have come out"):
        xentcli.softmax("states_*.npy", head=model(LLAMA, model_type="llama"), output=True)


def test_states_that_have_been_through_a_norm_do_not_go_through_it_again(model):
    refused(
        "final norm of m already.*drop final_norm", head=model(LLAMA, model_type="llama"), final_norm=True
    )
    given, logits = models.bert_head(BERT, STATES)
    folder, given = model(BERT, "bert", model_type="bert"), np.float32(given)
    refused("norm in the head of bert already; add plain_head", oracle.stored(given, "bfloat16"), head=folder)
    assert_gives(logits, given, head=folder, plain_head=True)


def test_an_untrained_model_whose_norms_are_all_alike_is_not_doubted(model):
    ones, zeros = np.ones(FEATURES, np.float32), np.zeros(FEATURES, np.float32)
    members = BERT | {
        f"{layer}.LayerNorm.{part}": values
        for layer in ("cls.predictions.transform", "bert.encoder.layer.0.output")
        for part, values in (("weight", ones), ("bias", zeros))
    }
    states = np.float32(models.normalised(BEFORE_NORM, ones, zeros))
    assert xentcli.loss(states, LABELS, head=model(members, model_type="bert")).rows == LABELS.size


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_the_check_passes_rounded_states_outliers_dead_weights_and_padding(model, model_type, dtype):
    before, weight, bias = BEFORE_NORM.copy(), WEIGHT.copy(), random(FEATURES, seed=7)
    before[..., :2], before[1, 0], weight[:4] = (
        [9000, -4000],
        random(FEATURES, spread=0.005),
        [1e-4, 17, 0, -1],
    )
    members = (
        LLAMA | {"model.norm.weight": weight} | ({} if model_type == "llama" else {"model.norm.bias": bias})
    )
    states = models.normalised(before, weight, members.get("model.norm.bias"), 1e-5)
    folder, mask = model(members, model_type=model_type, rms_norm_eps=1e-5), np.ones((2, 9), bool)
    states[0, 6], states[0, 7:], mask[0, 7:] = 0, 1000, False
    assert xentcli.loss(oracle.stored(states, dtype), LABELS, head=folder, label_mask=mask).ignored == 2
    refused("cannot have come out", oracle.stored(states, dtype), head=folder)


def test_the_table_shows_steps_beyond_the_product(model):
    def shown_for(states, option):
        np.save("states.npy", states)
        return xent("softmax", "states.npy", "--head", "m", option, "--indices", f"{option[2:]}.npy").stdout

    model(LLAMA, model_type="beam")
    shown = shown_for(BEFORE_NORM, "--final-norm")
    assert re.search("head steps +final norm, product, cap\n", shown)
    assert "steps" not in shown_for(STATES, "--plain-head")


def test_the_docs_list_the_families_of_the_table():
    page = (Path(xentcli.__file__).parents[1] / "docs" / "heads.md").read_text()
    known, refused = page.partition("## Families")[2].split("### Refused")
    for text, is_refused in ((known, False), (refused.partition("\n## ")[0], True)):
        cells = re.findall(r"^\| (`(?!model_type).*?) \|", text, re.MULTILINE)
        listed = sorted(re.findall(r"`([^`]+)`", " ".join(cells)))
        assert listed == sorted(name for name, row in FAMILIES.items() if isinstance(row, str) == is_refused)
