"""transformers is the oracle for every family of heads: the logits are its own, or the model is refused."""

from itertools import product

import pytest
import torch
import transformers
from peers.tiny_models import model_classes, save_tiny
from peers.verdicts import verdict

from xentcli.ops.logits.heads.families import FAMILIES

# These need timm, inputs of their own kind, or sizes that depend on each other.
UNSHRINKABLE = {
    *("apertus1p5", "dia", "dots3_note", "fun_asr_nano", "gemma3n", "granite4_vision", "idefics"),
    *("inkling_mm_model", "instructblipvideo", "moonshine_streaming", "muse_spark", "musicgen"),
    *("musicgen_melody", "perception_lm", "qwen4_exp"),
}
OFFERED = model_classes()
KNOWN = [(kind, name) for kind, name in OFFERED if kind in FAMILIES and kind not in UNSHRINKABLE]


@pytest.fixture(autouse=True, scope="module")
def quietly_on_one_thread():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("varied", [False, True], ids=["defaults", "varied and sharded"])
@pytest.mark.parametrize(("model_type", "name"), KNOWN)
def test_a_tiny_model_gives_its_own_logits(model_type, name, varied, tmp_path):
    save_tiny(model_type, name, tmp_path, varied)
    if isinstance(reason := FAMILIES[model_type], str):
        assert reason in verdict(tmp_path)
        return
    assert verdict(tmp_path) == "right"
    if (tmp_path / "before_norm.npy").exists():
        assert verdict(tmp_path, "before_norm", final_norm=True) == "right"
        # The varied epsilon is so large that smaller states could have come out of the norm.
        assert varied or "cannot have come out" in verdict(tmp_path, "before_norm")


def test_nine_in_ten_are_right():
    """Of the types in the table. One that a later transformers adds must not fail the tests."""
    right = [model_type for model_type, _ in KNOWN if not isinstance(FAMILIES[model_type], str)]
    assert len(right) >= 0.9 * len(KNOWN) > 270


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in OFFERED} - set(FAMILIES)))
def test_any_other_type_is_refused(model_type, tmp_path):
    save_tiny("llama", "LlamaForCausalLM", tmp_path, varied=False)
    (tmp_path / "model" / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    assert f"{model_type}, which xent does not know" in verdict(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "inner"),
    [*product(["llava", "llava_next"], ["gemma2", "granite", "cohere"]), ("paligemma", "gemma2")],
)
def test_a_wrapper_around_another_language_model(model_type, inner, tmp_path):
    save_tiny(model_type, dict(KNOWN)[model_type], tmp_path, varied=inner != "gemma2", inner=inner)
    assert verdict(tmp_path) == verdict(tmp_path, "before_norm", final_norm=True) == "right"
