"""The head's gradient against PyTorch's autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import xentcli

BOTH = {"head_backprop": True, "head_bias_backprop": True}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_gradients(result, total, logits, layer, states):
    """Within 1e-4 of the sum of each value's terms. The layer makes `logits` of `states`."""
    of_logits, weight, bias = torch.autograd.grad(total, [logits, layer.weight, layer.bias])
    sizes, states = of_logits.abs().flatten(0, -2), states.detach().abs().flatten(0, -2)
    assert ((torch.from_numpy(result.head_backprop) - weight).abs() <= 1e-4 * sizes.T @ states).all()
    assert ((torch.from_numpy(result.head_bias_backprop) - bias).abs() <= 1e-4 * sizes.sum(0)).all()


def linear(classes, features):
    layer = torch.nn.Linear(features, classes)
    layer.weight.data, layer.bias.data = normal(classes, features) * features**-0.5, normal(classes)
    return {"head_bias": layer.bias.detach(), **BOTH}, layer.weight.detach(), layer.double()


# A small head, a large one, and a large one whose gradient does not fit.
SIZES = pytest.mark.parametrize(
    ("classes", "features", "memory"), [(10, 64, "512MiB"), (9000, 128, "512MiB"), (9000, 128, "13MiB")]
)


@SIZES
def test_cross_entropy(classes, features, memory):
    (options, head, layer), states = linear(classes, features), normal(700, features)
    labels = torch.where(torch.arange(700) % 9 == 0, -100, torch.arange(700) * 37 % classes)
    weights = normal(classes).abs()
    result = xentcli.loss(
        states, labels, head=head, class_weights=weights, reduction="mean", memory=memory, **options
    )
    logits = layer(states.double())
    assert_gradients(
        result, F.cross_entropy(logits, labels, weights.double()), logits, layer, states.double()
    )


@SIZES
def test_kl_to_a_teacher_with_the_same_head(classes, features, memory):
    (options, head, layer), (teacher, states) = linear(classes, features), normal(2, 600, features)
    result = xentcli.compare(teacher, states, head=head, temperature=2, memory=memory, **options)
    logits, log_p = layer(states.double()), (layer(teacher.double()).detach() / 2).log_softmax(-1)
    total = F.kl_div((logits / 2).log_softmax(-1), log_p, log_target=True, reduction="sum")
    assert_gradients(result, total, logits, layer, states.double())


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}),
        ("granite", {"logits_scaling": 3.0}),
        ("bert", {}),
    ],
)
def test_through_a_models_own_steps(tmp_path, kind, keys):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=50,
        num_hidden_layers=1,
        initializer_range=0.2,
        tie_word_embeddings=False,
        **sizes,
        **keys,
    )
    maker = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    model, ids, seen = maker.from_config(config).eval(), torch.arange(60).reshape(3, 20) % 47 + 3, []
    model.save_pretrained(tmp_path)
    layer = model.double().get_output_embeddings()
    layer.bias = torch.nn.Parameter(torch.zeros(50, dtype=torch.float64))
    layer.register_forward_hook(lambda _, given, logits: seen.extend([logits, layer, given[0]]))
    total = F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten(), reduction="sum")
    states = model.base_model(ids).last_hidden_state.detach().float()
    assert_gradients(xentcli.loss(states, ids, head=tmp_path, **BOTH), total, *seen)
