"""The outputs of --write and the figures that are reported on request, against float64 and scikit-learn."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set
from sklearn import metrics
from sklearn.calibration import calibration_curve

pytestmark = on_one_instruction_set

ROW_OUTPUTS = ("entropy", "logsumexp", "confidence", "predicted", "rank")
SEQUENCE_OUTPUTS = ("sequence_sum", "sequence_rows", "sequence_matches")
each_layout = pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 23, 10), -1), ((3, 5, 517), -1), ((43, 4, 19), 0), ((1100, 3, 10), -1)],
    ids=["short", "wide", "strided", "many-sequences"],
)


def asking(*names):
    return dict.fromkeys(names, True)


def classifier(shape, axis=-1):
    """Logits that are right about half the time, and their labels, some of them ignored."""
    labels, logits = samples.labels(shape, axis), np.moveaxis(samples.logits(shape, spread=2), axis, -1)
    logits = logits + np.log(shape[axis], dtype="f4") * 2 * (np.arange(shape[axis]) == labels[..., None])
    return np.moveaxis(logits, -1, axis).astype("f4", order="C"), labels


@each_layout
def test_row_and_sequence_outputs(xent, given, shape, axis):
    x, labels = classifier(shape, axis)
    x = x.round()  # for ties
    result = xent.loss(
        given(x, axis), labels, axis=axis, top_k=3, write=asking(*ROW_OUTPUTS, *SEQUENCE_OUTPUTS)
    )
    expected = oracle.loss(x, labels, axis=axis)
    live, z = expected.live, np.moveaxis(oracle.exact(x), axis, -1)
    log_p = oracle.softmax(z, log=True)
    oracle.assert_close(result.entropy, live * -(np.exp(log_p) * log_p).sum(-1))
    oracle.assert_close(result.confidence, live * np.exp(log_p.max(-1)))
    oracle.assert_close(result.logsumexp, live * (z - log_p)[..., 0])
    rank = (np.argsort(-z, axis=-1, kind="stable") == labels[..., None]).argmax(-1)
    oracle.assert_same_bits(result.rank, np.where(live, rank, -1).astype("i4"))
    oracle.assert_same_bits(result.predicted, np.where(live, expected.predicted, -1).astype("i4"))
    assert result.top_k_accuracy == (rank[live] < 3).mean()
    assert result.sequence_sum.dtype == np.float64
    np.testing.assert_allclose(result.sequence_sum, expected.output.sum(-1).astype(float), rtol=1e-5)
    oracle.assert_same_bits(result.sequence_rows, live.sum(-1))
    oracle.assert_same_bits(result.sequence_matches, (live & (rank == 0)).sum(-1))


def test_softmax_needs_no_output_beside_write_and_takes_the_first_classes(xent):
    x = samples.logits((9, 40), "float16")
    result = xent.softmax(x, classes=33, indices=True, write=asking("predicted", "confidence"))
    assert result.output is None
    oracle.assert_same_bits(result.predicted, oracle.argmax(x[:, :33]).astype("i4"))
    oracle.assert_same_bits(result.indices, result.predicted)
    oracle.assert_close(result.confidence, oracle.softmax(x[:, :33]).max(-1))


@pytest.mark.parametrize("classes", [6, 700])
def test_per_class_figures_and_confusion(xent, classes):
    x, labels = classifier((900, classes))
    # Class 0 is never predicted, 1 is never the label, and 2 is neither.
    x[:, [0, 2]], labels[np.isin(labels, (1, 2))] = -30, 0
    result = xent.loss(x, labels, per_class=True, write=asking("confusion"))
    live = labels >= 0
    true, predicted, losses = labels[live], x.argmax(-1)[live], oracle.loss(x, labels).output[live]
    present = np.union1d(true, predicted)
    found = {key: np.array([entry[key] for entry in result.per_class], float) for key in result.per_class[0]}
    assert 2 not in present
    np.testing.assert_array_equal(found["class"], present)
    precision, recall, dice, rows = metrics.precision_recall_fscore_support(
        true, predicted, zero_division=np.nan
    )
    iou = metrics.jaccard_score(true, predicted, average=None)
    means = [losses[true == c].mean() if c in true else np.nan for c in present]
    for key, values in {
        "precision": precision,
        "recall": recall,
        "dice": dice,
        "iou": iou,
        "rows": rows,
    }.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-14)
    np.testing.assert_allclose(found["loss_mean"], np.array(means, float), rtol=1e-5)
    expected_means = np.nanmean(recall), dice.mean(), iou.mean()
    assert (result.recall_mean, result.dice_mean, result.iou_mean) == pytest.approx(expected_means, rel=1e-14)
    oracle.assert_same_bits(
        result.confusion, metrics.confusion_matrix(true, predicted, labels=range(classes))
    )
    np.testing.assert_array_equal(found["predicted"], result.confusion.sum(0)[present])
    np.testing.assert_array_equal(found["matches"], result.confusion.diagonal()[present])


def test_calibration(xent, given):
    x, labels = classifier((2000, 43))
    result = xent.loss(given(x), labels, calibration=True, temperature=1.3, top_k=5)
    live = labels >= 0
    p, true = oracle.softmax(x[live], temperature=1.3).astype(float), labels[live]
    accuracy, confidence = calibration_curve(p.argmax(1) == true, p.max(1), n_bins=15)
    filled = [entry for entry in result.calibration if entry["rows"]]
    assert len(result.calibration) == 15
    assert [entry["accuracy"] for entry in filled] == pytest.approx(accuracy, rel=1e-12)
    assert [entry["confidence"] for entry in filled] == pytest.approx(confidence, rel=1e-5)
    shares = np.array([entry["rows"] for entry in filled]) / len(true)
    assert result.ece == pytest.approx(shares @ abs(accuracy - confidence), rel=1e-5)
    assert result.brier == pytest.approx(((p - np.eye(43)[true]) ** 2).sum(1).mean(), rel=1e-5)
    assert result.entropy_mean == pytest.approx(-(p * np.log(p)).sum(1).mean(), rel=1e-5)
    assert result.top_k_accuracy == pytest.approx(metrics.top_k_accuracy_score(true, p, k=5), rel=1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_stored_probability_on_an_edge_is_in_the_bin_that_it_closes(xent, dtype):
    votes = np.array([[0.6, 0.4, 0], [0.2, 0.8, 0], [0.4, 0.3, 0.3], [0, 0, 1]], dtype)
    bins = xent.loss(votes, [0, 1, 0, 2], from_probs=True, calibration=True).calibration
    assert [number for number, entry in enumerate(bins, 1) if entry["rows"]] == [6, 9, 12, 15]


@pytest.mark.parametrize(("scale", "dense"), [(0.01, False), (1, True), (200, False)])
def test_fitted_temperature_is_the_least_loss(xent, scale, dense):
    x, labels = classifier((300, 11))
    x, labels = (
        x * np.float32(scale),
        samples.soft_labels(x.shape) * 0.1 + 0.9 * np.eye(11)[labels % 11] if dense else labels,
    )
    options = {"sample_weights": np.arange(300) % 3, "label_smoothing": 0.01}
    result = xent.loss(x, labels, fit_temperature=True, output=True, backprop=True, **options)
    below, at, above = (
        oracle.loss(x, labels, temperature=result.temperature * f, **options) for f in (0.999, 1, 1.001)
    )
    assert below.loss_mean > at.loss_mean < above.loss_mean
    oracle.assert_loss(result, at)


def test_a_comparison_with_labels(xent, given):
    (x, labels), noise = classifier((6, 50, 43)), samples.logits((6, 50, 43), seed=1, spread=0.3)
    result = xent.compare(
        given(x), x + noise, labels=labels, output=True, write=asking("delta_p", *SEQUENCE_OUTPUTS)
    )
    expected, live = oracle.compare(x, x + noise, labels=labels), labels >= 0
    oracle.assert_compare(result, expected)
    before, after = (oracle.loss(logits, labels).output.astype(float) for logits in (x, x + noise))
    delta_p, gaps, rows = np.exp(-after) - np.exp(-before), (after - before)[live], live.sum()
    oracle.assert_close(result.delta_p, delta_p, np.maximum(np.exp(-after), np.exp(-before)))
    assert result.delta_p_mean == pytest.approx(delta_p[live].mean(), rel=1e-4)
    assert result.delta_p_rms == pytest.approx(np.sqrt((delta_p[live] ** 2).mean()), rel=1e-5)
    assert result.perplexity_ratio == pytest.approx(np.exp(gaps.mean()), rel=1e-6)
    assert result.perplexity_ratio_stderr == pytest.approx(
        np.exp(gaps.mean()) * gaps.std(ddof=1) / rows**0.5, rel=1e-5
    )
    agrees, kl = live & (expected.reference_top == expected.candidate_top), expected.output.astype(float)
    assert result.top1_agreement_stderr == pytest.approx(agrees[live].std(ddof=1) / rows**0.5, rel=1e-12)
    assert [result.kl_p90, result.kl_p999] == pytest.approx(np.quantile(kl[live], [0.9, 0.999]), rel=0.01)
    np.testing.assert_allclose(result.sequence_sum, kl.sum(-1), rtol=1e-3)
    oracle.assert_same_bits(result.sequence_matches, agrees.sum(-1))
