"""The divergences other than the KL, and their gradients, against a whole reference and against its top k."""

import numpy as np
import oracle
import pytest
from backends.rows.protocol_calls import ROWS, Cut, random_logits, run
from backends.rows.test_references import top_k_of

from xentcli.backends.schema import NO_CLASS

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("name", ["reverse-kl", "js", "tv"]),
]
# Short and wide rows, whole and in tiles. The oracle is slow on longer ones.
CUTS = [Cut(10), Cut(7, 7), Cut(40, 3, True), Cut(135), Cut(270, 2)]


def assert_divergence(found, expected, name, ties, slope=1, slack=1, absolute=1e-9):
    """`ties` marks the classes at which rounding may decide whether p or q is larger."""
    oracle.assert_kl_close(found.value, expected.value, 1e-6 if name == "tv" else absolute)
    scale = expected.scale
    if name == "tv":
        # Its derivative jumps there, by the class's q.
        jumps = np.where(ties, scale, 0)
        scale = scale + 1e5 * (jumps + scale * jumps.sum(axis=1, keepdims=True))
    oracle.assert_close(found.output, expected.gradient * slope, scale * slope * slack)


def check(kernels, cut, name, x, reference, beta=0.5, **transform):
    options = {"columns": ["value"], "output": x.dtype, "divergence": name, "beta": beta}
    found = run(kernels, cut, "reference", x, reference, **options, **transform)
    log_p, log_q = (oracle.softmax(each, log=True, **transform) for each in (reference, x))
    slope = 1 / np.cosh(oracle.exact(x) / transform["softcap"]) ** 2 if "softcap" in transform else 1
    slope /= transform.get("temperature", 1)
    expected, ties = oracle.divergence(name, log_p, log_q, beta), np.abs(log_p - log_q) < 1e-6
    assert_divergence(found, expected, name, ties, slope, oracle.slack(x, **transform))
    return found, expected


def test_a_whole_reference(kernels, name):
    for cut, beta in zip(CUTS, [0.5, 0.1, 0.999, 1e-4, 0.9], strict=True):
        x = random_logits(cut)
        noise = np.random.default_rng(0).standard_normal(x.shape) * np.logspace(-6, 1, ROWS)[::-1, None]
        reference = (x + noise + 100 * (np.arange(ROWS) % 2)[:, None]).astype("float32")
        reference[0], reference[2, 1:], reference[11, -2:], reference[4, 0] = x[0], -np.inf, 0, np.nan
        # A softcap needs float64, for which a device would take seconds to make another build.
        for transform in ({}, {"temperature": 2.0} | ({} if kernels.memory else {"softcap": 40.0})):
            found, _ = check(kernels, cut, name, x, reference, beta, **transform)
            assert found.value[0] == 0 and not found.output[0].any()
        alone = run(
            kernels,
            cut,
            "reference",
            x,
            reference,
            columns=["value"],
            divergence=name,
            beta=beta,
            **transform,
        )
        oracle.assert_same_bits(alone.value, found.value)


@pytest.mark.parametrize("cut", [Cut(9), Cut(300), Cut(300, 3)], ids=str)
def test_nothing_cancels_between_close_or_confident_models(kernels, name, cut):
    random = np.random.default_rng(2)
    x = random.standard_normal((8, cut.classes)).astype("float32")
    x[4:, 5] += 22
    sizes = np.array([1e-1, 3e-2, 1e-2, 3e-3, 1, 1e-1, 1e-2, 3e-3])[:, None]
    found, expected = check(kernels, cut, name, x, x + (sizes * random.standard_normal(x.shape)).astype("f4"))
    # The confident rows' values are far below the absolute part of the bound.
    np.testing.assert_allclose(found.value, expected.value.astype(float), rtol=1e-3)
    np.testing.assert_allclose(found.output[4:, 5], expected.gradient[4:, 5].astype(float), rtol=2e-3)


@pytest.mark.parametrize("cut", [Cut(2), Cut(2, 2)], ids=str)
def test_logits_whose_difference_overflows(kernels, name, cut):
    x = np.float32([[2e38, -2e38]])
    options = {"columns": ["value"], "divergence": name, "temperature": 4.0}
    assert run(kernels, cut, "reference", x, x, **options).value == 0
    expected = {"reverse-kl": 1e38, "js": np.log(2), "tv": 1}[name]
    assert run(kernels, cut, "reference", x[:, ::-1].copy(), x, **options).value == pytest.approx(expected)


def check_top_k(kernels, cut, name, x, given):
    classes, listed = given["listed_classes"], given["listed_probabilities"]
    options = {"columns": ["value"], "output": x.dtype, "divergence": name, "beta": 0.3}
    found = run(kernels, cut, "top_k", x, given=given, listed=classes.shape[1], **options)

    # The unlisted classes share the tail as the model's probabilities do, which leaves each sum as it is.
    log_q, (row, entry) = oracle.softmax(x, log=True), np.nonzero(classes != NO_CLASS)
    unlisted = log_q.copy()
    unlisted[row, classes[row, entry]] = -np.inf
    log_left, log_tail = np.logaddexp.reduce(unlisted, axis=1), np.log(oracle.exact(given["tail"]))
    if name == "reverse-kl":
        log_tail = np.where((given["tail"] == 0) & (np.exp(log_left) < 0.01), log_left, log_tail)
    log_p = np.where(unlisted == -np.inf, -np.inf, unlisted + (log_tail - log_left)[:, None])
    log_p[row, classes[row, entry]] = np.log(oracle.exact(listed[row, entry]))
    # Where the model has no such class, the tail gets one of its own.
    spare = np.where(log_left == -np.inf, log_tail, -np.inf)[:, None]
    log_p, log_q = np.hstack([log_p, spare]), np.hstack([log_q, np.full_like(spare, -np.inf)])
    expected = oracle.divergence(name, log_p, log_q, 0.3)
    if name == "reverse-kl":
        surplus = np.exp(log_p).sum(axis=1) - 1
        expected.value = np.where(
            np.isfinite(expected.value),
            np.nansum(np.exp(log_q) * (log_q - log_p), 1) + surplus,
            expected.value,
        )
    expected.gradient, expected.scale = expected.gradient[:, :-1], expected.scale[:, :-1]
    assert_divergence(found, expected, name, np.abs(log_p - log_q)[:, :-1] < 1e-6, absolute=1e-6)
    return found


def test_a_top_k(kernels, name):
    for cut in CUTS:
        x = random_logits(cut)
        noise = np.random.default_rng(1).standard_normal(x.shape) * np.logspace(-4, 1, ROWS)[:, None]
        p = oracle.softmax(np.nan_to_num(x, nan=0, posinf=0, neginf=-3) + noise)
        for k in (1, min(cut.classes, 20)):
            check_top_k(kernels, cut, name, x, top_k_of(p, k))


@pytest.mark.parametrize("cut", [Cut(200), Cut(200, 5), Cut(4)], ids=str)
def test_tails_near_zero(kernels, name, cut):
    x = np.zeros((8, cut.classes), "float32")
    x[:, 1], x[:2, 2:], x[2:4, 2:], x[4:7, 2:] = 0.5, -200, -np.inf, -30
    listed = np.array([0.4995, 0.5, 0.499, 0.4, 0.5 - 1e-12, 0.504, 0.5, 0.5])[:, None].repeat(2, axis=1)
    listed[6] = 0.999, 1e-60
    given = {
        "listed_classes": np.tile(np.int32([0, 1]), (8, 1)),
        "listed_probabilities": listed,
        "tail": np.maximum(0, 1 - listed.sum(axis=1)),
        "reference_top": np.zeros(8, np.int32),
    }
    found = check_top_k(kernels, cut, name, x, given)
    assert np.isfinite(found.value).tolist() == [True] * 7 + [name != "reverse-kl"]
