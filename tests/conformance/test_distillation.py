"""compare against a reference's top k, and the gradient of the KL."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set

pytestmark = on_one_instruction_set


def top_k_of(logits, k):
    """Shuffled, with some padding, a repeated class and a row that lists nothing."""
    values, classes = oracle.top_k(logits, k, log=True)
    order = np.random.default_rng(k).permutation(k)
    values, classes = values[..., order].astype("f4"), classes[..., order].astype("i4")
    flat = classes.reshape(-1, k)
    flat[1, 0], flat[2], flat[3, -1] = -1, -1, flat[3, 0]
    return values, classes


def expected_of(values, classes, candidate, tail, temperature=1.0):
    """Each row's KL, its gradient and the largest of that one's terms, and the probability that is listed."""
    q = oracle.softmax(candidate, temperature=temperature).reshape(-1, candidate.shape[-1])
    kl, gradient, covered = np.zeros(len(q), oracle.EXACT), np.zeros_like(q), np.full(len(q), np.nan)
    scale = np.zeros_like(q)
    for row, (logs, listed) in enumerate(
        zip(*(a.reshape(len(q), -1) for a in (values, classes)), strict=True)
    ):
        firsts = {c: value for c, value in zip(listed[::-1], logs[::-1], strict=True) if c >= 0}
        if not firsts:
            continue
        at, p = list(firsts), np.exp(oracle.exact(list(firsts.values())))
        covered[row], rest, others = p.sum(), max(0, 1 - p.sum()), np.delete(q[row], at).sum()
        if tail == "renormalise":
            p, rest = p ** (1 / temperature) / (p ** (1 / temperature)).sum(), 0
        target = q[row] * rest / others
        target[at] = p
        # The tail is 1 - sum(p) in float64, and so uncertain by 1e-15.
        scale[row] = (
            np.maximum(q[row], target) + 1e-10 * q[row] / others * ~np.isin(range(len(target)), at)
        ) / temperature
        kl[row] = (p * np.log(p / q[row, at])).sum() + (rest * np.log(rest / others) if rest else 0)
        gradient[row] = (q[row] * target.sum() - target) / temperature
    return (
        kl.reshape(candidate.shape[:-1]),
        gradient.reshape(candidate.shape),
        scale.reshape(candidate.shape),
        covered,
    )


@pytest.mark.parametrize(("tail", "temperature"), [("bucket", 1), ("renormalise", 2)])
@pytest.mark.parametrize(
    ("shape", "k", "spread"), [((4, 9, 43), 5, 3), ((12, 517), 20, 12)], ids=["short", "tiny-tails"]
)
def test_against_a_top_k(xent, given, shape, k, spread, tail, temperature):
    teacher = samples.logits(shape, spread=spread)
    student, (values, classes) = teacher + samples.logits(shape, seed=1, spread=0.5), top_k_of(teacher, k)
    options = {
        "tail": tail,
        "temperature": temperature,
        "output": True,
        "backprop": True,
        "reduction": "mean",
    }
    result = xent.compare(values, given(student), reference_indices=classes, strict=True, **options)
    kl, gradient, scale, covered = expected_of(values, classes, student, tail, temperature)
    live = kl.size - 1
    np.testing.assert_allclose(result.output, kl.astype(float), rtol=1e-3, atol=1e-6)
    oracle.assert_close(
        result.backprop, gradient / live, scale / live, slack=oracle.slack(student, temperature=temperature)
    )
    assert (result.ignored, result.classes) == (1, shape[-1])
    assert result.kl_mean == pytest.approx(float(kl.sum()) / live, rel=1e-3)
    assert result.covered_mass == pytest.approx(np.nanmean(covered), rel=1e-12)


def test_a_saved_top_k_bounds_the_kl_from_below_and_knows_nothing_of_the_label(xent):
    teacher, student, labels = (
        samples.logits((40, 2, 30), seed=1),
        samples.logits((40, 2, 30)),
        samples.labels((40, 2, 30), 0),
    )
    top = xent.softmax(teacher, axis=0, top_k=7, log=True, output=True, indices=True)
    options = {"axis": 0, "output": True, "labels": labels, "worst": 1}
    bound = xent.compare(top.output, student, reference_indices=top.indices, **options)
    full = xent.compare(teacher, student, **options)
    assert (bound.output <= full.output * 1.001 + 1e-6).all()
    assert bound.kl_mean > 0.9 * full.kl_mean
    assert bound.top1_agreement == full.top1_agreement
    assert bound.worst[0]["reference_top"] == teacher.argmax(0)[tuple(bound.worst[0]["index"])]
    assert bound.candidate_perplexity == pytest.approx(full.candidate_perplexity, rel=1e-5)
    assert bound.reference_perplexity is bound.perplexity_ratio is bound.delta_p_rms is None


@pytest.mark.parametrize("tail", ["bucket", "renormalise"])
def test_a_top_k_that_is_no_distribution_gives_no_number(xent, given, tail):
    student = samples.logits((9, 43))
    values, classes = top_k_of(student, 5)
    values[6, 0] = np.nan
    result = xent.compare(
        values, given(student), reference_indices=classes, tail=tail, output=True, backprop=True
    )
    assert np.isnan(result.output).tolist() == [row == 6 for row in range(9)]
    assert np.isnan(result.backprop).any(axis=1).tolist() == [row == 6 for row in range(9)]
    assert (result.nonfinite, result.kl_mean) == (1, None)
    assert "NaN or infinities in reference or" in result.warnings[0]


def test_the_gradient_against_full_logits(xent, given):
    teacher, student, mask = samples.logits((19, 43)), samples.logits((19, 43), seed=1), np.arange(19) % 4
    result = xent.compare(given(teacher), student, mask=mask, backprop=True, reduction="mean")
    p, q, share = (
        oracle.softmax(teacher),
        oracle.softmax(student),
        (mask != 0)[:, None] / np.count_nonzero(mask),
    )
    oracle.assert_close(result.backprop, (q - p) * share, np.maximum(p, q) * share)
