"""Published models give their own losses with no option but the head."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import xentcli

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in "
    "his book. In forty years he had missed one night, when the sea came in through the kitchen door."
)


def loaded(name, auto_class):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return folder, auto_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False), ids


def assert_loss(states, labels, expected, **options):
    result = xentcli.loss(states.numpy(), labels.numpy(), strict=True, **options)
    assert result.loss_mean == pytest.approx(expected.item(), rel=1e-5)
    return result


@pytest.mark.parametrize(
    ("name", "norm"), [("distilbert/distilgpt2", "ln_f"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "norm")]
)
def test_a_decoder(name, norm):
    folder, model, ids = loaded(name, transformers.AutoModelForCausalLM)
    before = []
    getattr(model.base_model, norm).register_forward_pre_hook(lambda _, given: before.append(given[0]))
    own, states = model(ids, labels=ids), model.base_model(ids).last_hidden_state
    assert_loss(states, ids, own.loss, head=folder, shift=True)
    assert_loss(before[0], ids, own.loss, head=folder, shift=True, final_norm=True)
    stored = assert_loss(own.logits, ids, own.loss, shift=True)
    assert stored.perplexity == pytest.approx(own.loss.exp().item(), rel=1e-4)
    with pytest.raises(xentcli.XentError, match="cannot have come out of the final norm"):
        xentcli.loss(before[0].numpy(), ids.numpy(), head=folder, shift=True)
    with pytest.raises(xentcli.XentError, match="through the final norm"):
        xentcli.loss(states.numpy(), ids.numpy(), head=folder, shift=True, final_norm=True)

    # Both have outlying features, and norms with weights near 0.
    narrow = model.bfloat16().base_model(ids).last_hidden_state
    result = xentcli.loss(narrow, ids, head=folder, shift=True)
    assert result.loss_mean == pytest.approx(own.loss.item(), rel=0.02)


def test_t5():
    folder, model, ids = loaded("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    own = model(ids[:, :20], labels=ids, output_hidden_states=True)
    assert_loss(own.decoder_hidden_states[-1], ids, own.loss, head=folder)


def test_distilbert():
    folder, model, ids = loaded("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM)
    is_masked = torch.from_numpy(np.arange(ids.shape[1]) % 4 == 2)
    labels, ids = torch.where(is_masked, ids, -100), torch.where(is_masked, 103, ids)
    own, states = model(ids, labels=labels), model.base_model(ids).last_hidden_state
    assert_loss(states, labels, own.loss, head=folder)
    given = model.vocab_layer_norm(model.activation(model.vocab_transform(states)))
    with pytest.raises(xentcli.XentError, match="through the norm in the head"):
        xentcli.loss(given.bfloat16(), labels, head=folder)
    assert_loss(given, labels, own.loss, head=folder, plain_head=True)
