"""The figures that are asked for are the same bits however the rows are cut, stored or written."""

import re

import numpy as np
import oracle
import pytest
import zarr
from matplotlib.figure import Figure

import xentcli
from xentcli.backends.schema import DIVERGENCES
from xentcli.ops.table import COMMON_NUMBERS, fail_if_keys

random = np.random.default_rng(0)
SEQUENCES = ("sequence_sum", "sequence_rows", "sequence_matches")
FIGURES = {"per_class": True, "calibration": True, "top_k": 2, "fit_temperature": True}
DIVERGENCE_PREFIX = f"^({'|'.join(each.key for each in DIVERGENCES.values())})_"


def classifier(*shape):
    logits = random.standard_normal(shape, np.float32) * 3
    return logits, (logits + random.gumbel(size=shape) * 2).argmax(-1)


@pytest.mark.parametrize("shape", [(3, 4000, 7), (1500, 9, 7), (2500, 300)], ids=["long", "many", "one"])
def test_budget_and_threads(shape):
    logits, labels = classifier(*shape)
    write = dict.fromkeys((*SEQUENCES, "confusion"), True)
    roomy, tight = (
        xentcli.loss(logits, labels, write=write, **FIGURES, **budget)
        for budget in ({"threads": 1}, {"threads": 3, "memory": "2MiB"})
    )
    assert tight.blocks > max(1, roomy.blocks)
    for name in write:
        assert getattr(roomy, name).tobytes() == getattr(tight, name).tobytes()
    for key in ("per_class", "calibration", "temperature", "ece", "brier", "entropy_mean", "top_k_accuracy"):
        assert getattr(roomy, key) == getattr(tight, key)
    losses = oracle.loss(logits, labels, temperature=tight.temperature).output
    np.testing.assert_allclose(tight.sequence_sum, losses.sum(-1).astype(float), rtol=1e-6)


@pytest.mark.parametrize("sequences", [4, 1300])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 8)], ids=["joined", "ragged"])
def test_sequences_of_a_pattern_to_zarr(tmp_path, monkeypatch, sequences, lengths):
    monkeypatch.chdir(tmp_path)
    batches = [classifier(sequences, length, 3) for length in lengths]
    for number, (logits, labels) in enumerate(batches):
        labels[1] = -100
        np.save(f"x_{number}.npy", logits)
        np.save(f"y_{number}.npy", labels)
    write = {"sequence_sum": "sum_*.zarr", "sequence_rows": "rows_*.npy", "confusion": "confusion.zarr"}
    result = xentcli.loss("x_*.npy", "y_*.npy", shift=True, write=write, memory="4MiB", chunks="7,-1,-1")
    assert result.outputs == write
    for number, batch in enumerate(batches):
        expected = oracle.loss(*batch, shift=True)
        np.testing.assert_allclose(
            zarr.load(f"sum_{number}.zarr"), expected.output.sum(-1).astype(float), 1e-5
        )
        np.testing.assert_array_equal(np.load(f"rows_{number}.npy"), expected.live.sum(-1))
    assert zarr.load("confusion.zarr").sum() == result.rows - result.ignored


@pytest.mark.parametrize("shape", [(0, 4, 3), (4, 0, 3)])
def test_no_rows(shape):
    write = dict.fromkeys((*SEQUENCES, "confusion", "rank"), True)
    result = xentcli.loss(
        np.zeros(shape), np.zeros(shape[:2], int), per_class=True, calibration=True, write=write
    )
    np.testing.assert_array_equal(result.sequence_rows, np.zeros(shape[0]))
    np.testing.assert_array_equal(result.confusion, np.zeros((3, 3)))
    assert (result.per_class, result.ece, result.dice_mean) == ([], None, None)


def test_a_non_finite_row_is_not_quietly_left_out():
    logits, labels = classifier(2, 50, 4)
    logits[1, 7], labels[1, 7] = np.nan, 3
    result = xentcli.loss(logits, labels, per_class=True, calibration=True, write={"sequence_sum": True})
    assert np.isnan(result.sequence_sum).tolist() == [False, True]
    assert result.ece is result.brier is result.entropy_mean is result.per_class[3]["loss_mean"] is None
    assert sum(entry["rows"] for entry in result.per_class) == 100


def test_a_bin_of_confidence_is_closed_above():
    for classes, bin_number in ((3, 4), (5, 2), (15, 0), (1, 14)):
        result = xentcli.loss(np.zeros((2, classes), np.float32), [0, 0], calibration=True, as_given=True)
        assert result.calibration[bin_number]["rows"] == 2


def test_the_mean_loss_of_a_class_is_weighted_as_the_whole_mean_is():
    logits, labels = classifier(200, 4)
    weights = {"sample_weights": random.integers(0, 4, 200), "class_weights": [1, 2, 0.5, 3]}
    for entry in xentcli.loss(logits, np.eye(4)[labels], per_class=True, **weights).per_class:
        alone = oracle.loss(logits, np.where(labels == entry["class"], labels, -100), **weights)
        assert entry["loss_mean"] == pytest.approx(float(alone.loss_mean), rel=1e-5)


def test_every_number_can_be_a_condition():
    logits, labels = classifier(60, 5)
    top = xentcli.softmax(logits, top_k=2, log=True, output=True, indices=True)
    results = {
        "softmax": top,
        "loss": xentcli.loss(logits, labels, per_file=True, **FIGURES),
        "compare": xentcli.compare(top.output, logits, reference_indices=top.indices, labels=labels),
    }
    of_several = {"difference", "difference_stderr"}
    for command, result in results.items():
        numbers = {key for key, value in vars(result).items() if isinstance(value, int | float)}
        # The keys of the other divergences are the KL's, renamed.
        offered = {re.sub(DIVERGENCE_PREFIX, "kl_", key) for key in fail_if_keys(command)}
        assert set(COMMON_NUMBERS) < numbers <= offered <= vars(result).keys() | of_several
    with pytest.raises(xentcli.XentError, match=r"ece>0 \(ece is 0\."):
        xentcli.loss(logits, labels, calibration=True, fail_if="ece>0")
    with pytest.raises(xentcli.XentError, match="on ece needs calibration=True"):
        xentcli.loss(logits, labels, fail_if="ece>0")


@pytest.mark.parametrize(
    ("shape", "axis", "panels"),
    [((4, 9, 3), -1, 3), ((4, 3, 9), 1, 3), ((3, 4, 9), 0, 2), ((2, 4, 9, 3), -1, 2)],
    ids=["sequences", "class-second", "image", "images"],
)
def test_the_panels_of_a_plot(tmp_path, monkeypatch, shape, axis, panels):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    labels = np.zeros(np.delete(shape, axis), int)
    result = xentcli.loss(
        random.normal(size=shape), labels, axis=axis, calibration=True, plot=tmp_path / "p.png"
    )
    assert len(drawn[0].axes) == panels
    accuracy = [entry["accuracy"] for entry in result.calibration if entry["rows"]]
    assert list(drawn[0].axes[-1].lines[-1].get_ydata()) == accuracy
