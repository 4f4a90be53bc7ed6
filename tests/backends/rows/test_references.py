"""The KL and its gradient, against a whole reference and against its top k."""

import numpy as np
import oracle
import pytest
from backends.rows.protocol_calls import CUTS, ROWS, Cut, random_logits, run

from xentcli.backends.schema import NO_CLASS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kl_terms(p, log_q):
    return np.where(p == 0, 0, p * (np.log(p) - log_q))


@pytest.mark.parametrize(
    "transform", [{}, {"temperature": 2.0, "softcap": 40.0}], ids=["plain", "transformed"]
)
def test_a_whole_reference(kernels, transform):
    for cut in CUTS:
        x = random_logits(cut)
        noise = np.random.default_rng(0).standard_normal(x.shape) * np.logspace(-6, 1, ROWS)[::-1, None]
        reference = (x + noise + 100 * (np.arange(ROWS) % 2)[:, None]).astype("float32")
        reference[0], reference[2, 1:], reference[11, -2:], reference[4, 0] = x[0], -np.inf, 0, np.nan
        weights = np.minimum(np.arange(ROWS) % 7, 1.0)[::-1].copy()
        found = run(
            kernels, cut, "reference", x, reference, columns=["value"], output="float32",
            given={"weights": weights}, gradient_scale=0.25, **transform,
        )  # fmt: skip
        oracle.assert_kl_close(
            found.value, np.where(weights, oracle.compare(reference, x, **transform).output, 0)
        )
        assert found.value[0] == 0 and not found.output[0].any()
        p, q = oracle.softmax(reference, **transform), oracle.softmax(x, **transform)
        slope = 0.25 * (1 / np.cosh(oracle.exact(x) / 40) ** 2 / 2 if transform else 1)
        scale = np.maximum(p, q) * slope * oracle.slack(x, **transform)
        oracle.assert_close(found.output, np.where(weights[:, None], (q - p) * slope, 0), scale)


def top_k_of(p, k):
    """Fields of Rows. Each row lists up to k classes, and at least one."""
    counts = np.maximum(1, k - np.arange(len(p)) % 3)
    best = np.argsort(-p, axis=1, kind="stable")[:, :k]
    classes = np.sort(np.where(np.arange(k) < counts[:, None], best, NO_CLASS), axis=1).astype(np.int32)
    listed = np.where(classes == NO_CLASS, 0, np.take_along_axis(p, classes % p.shape[1], axis=1)).astype(
        float
    )
    return {
        "listed_classes": classes,
        "listed_probabilities": listed,
        "tail": np.maximum(0, 1 - listed.sum(axis=1)),
        "reference_top": best[:, 0].astype(np.int32),
    }


def check_top_k(kernels, cut, x, given, **transform):
    k = given["listed_classes"].shape[1]
    found = run(
        kernels,
        cut,
        "top_k",
        x,
        columns=["value", "match"],
        output=x.dtype,
        given=given,
        listed=k,
        **transform,
    )
    log_q, p, listed = (
        oracle.softmax(x, log=True, **transform),
        np.zeros(x.shape, oracle.EXACT),
        np.zeros(x.shape, bool),
    )
    row, entry = np.nonzero(given["listed_classes"] != NO_CLASS)
    where = row, given["listed_classes"][row, entry]
    p[where], listed[where] = given["listed_probabilities"][row, entry], True
    q = np.exp(log_q)
    left = np.where(listed, 0, q).sum(axis=1)
    tail = np.where((left == 0) & (given["tail"] < 0.01), 0, given["tail"])
    kl = np.where(np.isnan(q[:, 0]), np.nan, kl_terms(p, log_q).sum(axis=1) + kl_terms(tail, np.log(left)))
    np.testing.assert_allclose(found.value, kl.astype(float), rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(found.match, oracle.argmax(x) == given["reference_top"])

    pull = q * (p.sum(axis=1) + tail)[:, None]
    push = np.where(listed, p, np.where(q == 0, 0, q * (tail / left)[:, None]))
    slope = 1 / np.cosh(oracle.exact(x) / transform["softcap"]) ** 2 if transform else 1
    oracle.assert_close(
        found.output, (pull - push) * slope, np.maximum(pull, push) * slope * oracle.slack(x, **transform)
    )
    return found


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_top_k_with_its_tail_or_renormalised(kernels, dtype):
    for cut in CUTS:
        x = random_logits(cut, dtype=dtype)
        noise = np.random.default_rng(1).standard_normal(x.shape) * np.logspace(-4, 1, ROWS)[:, None]
        p = oracle.softmax(np.nan_to_num(x, nan=0, posinf=0, neginf=-3) + noise)
        for k in (1, 5, min(cut.classes, 70)):
            given = top_k_of(p, k)
            check_top_k(kernels, cut, x, given)
        given["listed_probabilities"] /= given["listed_probabilities"].sum(axis=1, keepdims=True)
        check_top_k(kernels, cut, x, given | {"tail": np.zeros(ROWS)}, softcap=30.0)


@pytest.mark.parametrize("cut", [Cut(200), Cut(200, 5), Cut(4)], ids=str)
def test_tails_near_zero(kernels, cut):
    x = np.zeros((6, cut.classes), "float32")
    # What the model leaves for the other classes: under float32's least number, then nothing.
    x[:2, 2:], x[2:4, 2:], x[4:, 2:] = -200, -np.inf, -30
    listed = np.array([0.4995, 0.5, 0.499, 0.4, 0.5 - 1e-12, 0.504])[:, None].repeat(2, axis=1)
    given = {
        "listed_classes": np.tile(np.int32([0, 1]), (6, 1)),
        "listed_probabilities": listed,
        "tail": np.maximum(0, 1 - listed.sum(axis=1)),
        "reference_top": np.zeros(6, np.int32),
    }
    found = check_top_k(kernels, cut, x, given)
    assert found.value[0] > 0.1 and found.value[3] == np.inf


@pytest.mark.parametrize("cut", [Cut(2), Cut(2, 2)], ids=str)
def test_logits_whose_difference_overflows(kernels, cut):
    x = np.float32([[2e38, -2e38]])
    assert run(kernels, cut, "reference", x, x, columns=["value"]).value == 0
    for label, options, expected in [
        (0, {"smoothing": 0.1}, 2e37),
        (1, {"temperature": 2.0}, 2e38),
        (1, {"temperature": 1e38}, 4 + np.log1p(np.exp(-4))),
    ]:
        found = run(
            kernels, cut, "sparse", x, columns=["value"], given={"labels": np.array([label])}, **options
        )
        assert found.value[0] == pytest.approx(expected, rel=1e-6)
    found = run(kernels, cut, "reference", x[:, ::-1].copy(), x, columns=["value"], temperature=4.0)
    assert found.value[0] == pytest.approx(1e38, rel=1e-6)
    found = run(kernels, cut, "none", x, output="float32", log=True, temperature=2.0)
    assert found.output[0] == pytest.approx([0, -2e38], rel=1e-6)
