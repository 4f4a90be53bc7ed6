"""compare with each divergence but the KL. tests/backends/rows/test_divergences.py has the hard rows."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set
from conformance.test_head_gradient import BOTH, assert_sums, in_every_way, take  # noqa: F401
from conformance.test_heads import CLASSES, FEATURES, eighths, product

pytestmark = [
    on_one_instruction_set,
    pytest.mark.parametrize(("name", "beta"), [("reverse-kl", 0.5), ("js", 0.2), ("tv", 0.5)]),
]


def expected_of(name, beta, teacher, student, **transform):
    log_p, log_q = (oracle.softmax(each, log=True, **transform) for each in (teacher, student))
    return oracle.divergence(name, log_p, log_q, beta)


def test_the_outputs_and_the_summary_follow_it(xent, given, name, beta):
    teacher, student = samples.logits((3, 7, 43)), samples.logits((3, 7, 43), seed=1)
    mask, key = np.arange(21).reshape(3, 7) % 4 != 0, name.replace("-", "_")
    result = xent.compare(
        given(teacher), student, divergence=name, beta=beta, temperature=2, mask=mask, reduction="mean",
        output=True, backprop=True, worst=1, write={"sequence_sum": True},
    )  # fmt: skip
    expected, share = (
        expected_of(name, beta, teacher, student, temperature=2),
        mask[..., None] / mask.sum() / 2,
    )
    values = expected.value * mask
    oracle.assert_kl_close(result.output, values)
    oracle.assert_kl_close(result.sequence_sum, values.sum(axis=1))
    oracle.assert_close(result.backprop, expected.gradient * share, expected.scale * share)
    assert getattr(result, f"{key}_mean") == pytest.approx(values[mask].mean(), rel=1e-4)
    assert getattr(result, f"{key}_max") == pytest.approx(values.max(), rel=1e-4)
    assert result.worst[0][key] == pytest.approx(values.max(), rel=1e-4)
    assert not hasattr(result, "kl_mean")


def test_against_a_top_k(xent, given, name, beta):
    teacher, student = samples.logits((12, 43)), samples.logits((12, 43), seed=1)
    values, classes = oracle.top_k(teacher, 5, log=True)
    options = {"divergence": name, "beta": beta, "output": True}
    result = xent.compare(values.astype("f4"), given(student), reference_indices=classes, **options)
    sides = np.exp(values), np.take_along_axis(oracle.softmax(student), classes, axis=1)
    log_p, log_q = (np.log(np.hstack([each, 1 - each.sum(axis=1, keepdims=True)])) for each in sides)
    oracle.assert_kl_close(result.output, oracle.divergence(name, log_p, log_q, beta).value, 1e-6)


def test_through_heads_of_several_tiles(xent, name, beta):
    random = np.random.default_rng(0)
    head, *states = (random.standard_normal(shape, "f4") for shape in ((4500, 8), (5, 8), (5, 8)))
    result = xent.compare(*states, head=head, divergence=name, beta=beta, output=True, backprop=True)
    expected = expected_of(name, beta, *(oracle.exact(each) @ oracle.exact(head).T for each in states))
    oracle.assert_kl_close(result.output, expected.value)
    oracle.assert_close(result.backprop, expected.gradient @ head, expected.scale @ np.abs(head))


@pytest.mark.parametrize("reference", ["stored", "top k"])
def test_the_heads_gradient_in_each_way(xent, take, name, beta, reference):  # noqa: F811
    hidden, head, teacher = eighths((9, FEATURES)), eighths((CLASSES, FEATURES)), samples.logits((9, CLASSES))
    options = {"divergence": name, "beta": beta}
    if reference == "top k":
        teacher, options["reference_indices"] = oracle.top_k(teacher, 3, log=True)
        teacher = teacher.astype(np.float32)
    logits = product(hidden, head).astype(np.float32)
    of_logits = oracle.exact(xent.compare(teacher, logits, backprop=True, **options).backprop)
    scale = np.maximum(np.abs(of_logits), oracle.softmax(logits))
    for result in in_every_way(
        take, lambda: xent.compare(teacher, hidden, candidate_head=head, **options, **BOTH)
    ):
        assert_sums(result, hidden, of_logits, scale)
