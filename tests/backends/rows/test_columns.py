"""Each column against its definition in extended precision."""

import numpy as np
import oracle
import pytest
from backends.rows.protocol_calls import CUTS, ROWS, Cut, random_labels, random_logits, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TRANSFORM = {"temperature": 0.7, "softcap": 50.0}
each_precision = pytest.mark.parametrize("dtype", ["float32", "float64"])


def at(labels, values):
    return np.take_along_axis(values, np.maximum(labels, 0)[:, None], axis=1)[:, 0]


def expectation(p, values):
    return np.where(p == 0, 0, p * values).sum(axis=1)


def assert_column(found, expected, live, scale=None):
    oracle.assert_close(
        found, np.where(live, expected, 0), scale if scale is None else np.where(live, scale, 0)
    )


@each_precision
@pytest.mark.parametrize("transform", [{}, TRANSFORM], ids=["plain", "transformed"])
def test_columns_of_a_model_and_its_labels(kernels, dtype, transform):
    names = ["predicted", "logsumexp", "confidence", "entropy", "nll", "rank", "match", "brier"]
    for cut in CUTS:
        x = random_logits(cut, dtype=dtype)
        labels, log_p = random_labels(x), oracle.softmax(x, log=True, **transform)
        found = run(kernels, cut, "sparse", x, columns=names, given={"labels": labels}, **transform)
        live, top, p = labels >= 0, oracle.argmax(x), np.exp(log_p)
        slack = oracle.slack(x, **transform)[:, 0]

        np.testing.assert_array_equal(found.predicted, np.where(live, top, -1))
        np.testing.assert_array_equal(found.match, np.where(live, top == labels, -1))
        place = np.argsort(np.argsort(-x, axis=1, kind="stable"), axis=1)
        np.testing.assert_array_equal(found.rank, np.where(live & (top >= 0), at(labels, place), -1))

        z = oracle.exact(x)
        z = (np.where(np.isinf(z), z, 50 * np.tanh(z / 50)) / 0.7 if transform else z).max(axis=1)
        log_top = log_p.max(axis=1)
        assert_column(found.logsumexp, z - log_top, live, np.maximum(np.abs(z), -log_top) * slack)
        misses = np.where(np.arange(cut.classes) == labels[:, None], np.expm1(log_p), p)
        for column, expected in [
            (found.confidence, np.exp(log_top)),
            (found.entropy, expectation(p, -log_p)),
            (found.nll, -at(labels, log_p)),
            (found.brier, (misses**2).sum(axis=1)),
        ]:
            assert_column(column, expected, live, expected * slack)


@each_precision
@pytest.mark.parametrize("target", ["sparse", "dense"])
def test_slope_and_curvature_are_the_losss_derivatives(kernels, dtype, target):
    for cut in CUTS:
        random = np.random.default_rng(cut)
        x = random_logits(cut, dtype=dtype)[:10]
        labels, weights = random_labels(x), random.random(len(x))
        w, smoothing = random.random(cut.classes).astype(dtype), 0.1 * (cut.tiles > 1)
        y = (
            random.random(x.shape, np.float32)
            if target == "dense"
            else np.arange(cut.classes) == labels[:, None]
        )
        given = {"weights": weights} | ({} if target == "dense" else {"labels": labels})
        found = run(
            kernels, cut, target, x, y if target == "dense" else None, columns=["slope", "curvature"],
            given=given, temperature=1.5, class_weights=w, smoothing=smoothing,
        )  # fmt: skip
        t = weights[:, None] * w * ((1 - oracle.exact(smoothing)) * y + oracle.exact(smoothing) / cut.classes)
        p, gap = oracle.softmax(x, temperature=1.5), x.max(axis=1, keepdims=True) - oracle.exact(x)
        mean, square = expectation(p, gap) * t.sum(axis=1), expectation(p, gap**2) * t.sum(axis=1)
        live = (labels >= 0) | (target == "dense")
        assert_column(found.slope, expectation(t, gap) - mean, live, np.maximum(expectation(t, gap), mean))
        assert_column(found.curvature, square - mean * expectation(p, gap), live, square)


@each_precision
def test_columns_beside_a_reference(kernels, dtype):
    names = ["reference_predicted", "reference_nll", "delta_p", "match"]
    for cut in CUTS:
        x, reference = random_logits(cut, dtype=dtype), random_logits(cut, 1, dtype)[::-1].copy()
        reference[:4] = 2 * x[:4]
        labels = random_labels(x)
        found = run(kernels, cut, "reference", x, reference, columns=names, given={"labels": labels})
        live, top = labels >= 0, oracle.argmax(reference)
        log_p, log_q = (at(labels, oracle.softmax(side, log=True)) for side in (reference, x))
        np.testing.assert_array_equal(found.reference_predicted, np.where(live, top, -1))
        np.testing.assert_array_equal(found.match, np.where(live, (top == oracle.argmax(x)) & (top >= 0), -1))
        assert_column(found.reference_nll, -log_p, live)
        assert_column(found.delta_p, np.exp(log_q) - np.exp(log_p), live, np.exp(np.maximum(log_p, log_q)))


def test_asking_for_more_changes_no_bit(kernels):
    for cut in CUTS:
        x = random_logits(cut, dtype="bfloat16")
        plain, full = (
            run(
                kernels, cut, "sparse", x, columns=names, output="float32", given={"labels": random_labels(x)}
            )
            for names in (["value"], ["value", "brier", "rank"])
        )
        oracle.assert_same_bits(plain.value, full.value)
        oracle.assert_same_bits(plain.output, full.output)


def test_class_sums_do_not_drift_along_an_ascending_row(kernels):
    x = np.stack([np.linspace(0, rise, 300, dtype="float32") for rise in (0, 0.01, 1, 30, 900)])
    labels = np.full(len(x), 299)
    found = run(kernels, Cut(300, 300), "sparse", x, columns=["slope"], given={"labels": labels})
    oracle.assert_close(found.slope, expectation(oracle.softmax(x), oracle.exact(x) - x[:, -1:]))


def test_a_column_that_the_target_lacks_is_refused(kernels):
    with pytest.raises(ValueError, match="no column 'rank'"):
        run(kernels, Cut(3), "none", np.zeros((ROWS, 3), "float32"), columns=["rank"])
