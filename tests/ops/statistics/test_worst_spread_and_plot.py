"""What is merged across blocks: the worst rows, quantiles, and the picture's figures."""

from functools import reduce

import numpy as np
import oracle
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import xentcli
from xentcli.ops.statistics.spread import Spread

SMALL = {"memory": "128KiB", "threads": 2}
random = np.random.default_rng(0)
LOGITS = (3 * random.normal(size=(9, 500, 12))).astype(np.float32)
LABELS = random.integers(0, 12, (9, 500))
MASK = random.random((9, 500)) < 0.8
CANDIDATE = LOGITS + (random.normal(size=LOGITS.shape) * 10 ** random.uniform(-3, 0, (9, 500, 1))).astype(
    "f4"
)


def highest(values, count):
    order = np.argsort(-values, axis=None, kind="stable")[:count]
    return np.column_stack(np.unravel_index(order, values.shape)).tolist()


@pytest.mark.parametrize("form", ["sparse", "shifted", "dense", "class-first"])
def test_worst_losses(form):
    logits, labels, options = LOGITS, LABELS, {"mask": MASK, "shift": form == "shifted"}
    if form == "dense":
        labels = np.eye(12, dtype=np.float32)[LABELS]
    if form == "class-first":
        logits, options["axis"] = np.moveaxis(LOGITS, -1, 0).copy(), 0
    result = xentcli.loss(logits, labels, worst=25, as_given=True, **options, **SMALL)
    expected = oracle.loss(logits, labels, **options).output
    assert result.blocks > 4
    assert [row["index"] for row in result.worst] == highest(expected, 25)
    for row in result.worst:
        batch, position = row["index"]
        assert row["loss"] == pytest.approx(float(expected[batch, position]), rel=1e-5)
        assert row["label"] == LABELS[batch, position + options["shift"]]
        assert row["predicted"] == LOGITS[batch, position].argmax()


def test_worst_puts_nan_first_and_ties_in_order_and_skips_ignored_rows():
    logits, labels = np.zeros((5000, 3), np.float32), np.zeros(5000, int)
    logits[4000], labels[1] = np.nan, -100
    worst = xentcli.loss(logits, labels, worst=4, **SMALL).worst
    assert [row["index"] for row in worst] == [[4000], [0], [2], [3]]
    assert len(xentcli.loss(logits[:3], labels[:3], worst=10).worst) == 2


def test_compare_statistics():
    result = xentcli.compare(LOGITS, CANDIDATE, mask=MASK, worst=5, **SMALL)
    every = oracle.compare(LOGITS, CANDIDATE, mask=MASK).output.astype(float)
    kl = every[MASK]
    assert result.blocks > 4
    assert result.kl_stderr == pytest.approx(kl.std(ddof=1) / np.sqrt(len(kl)), rel=1e-3)
    assert [result.kl_median, result.kl_p99] == pytest.approx(np.quantile(kl, [0.5, 0.99]), rel=0.01)
    assert result.kl_max == pytest.approx(kl.max(), rel=1e-3)
    assert [row["index"] for row in result.worst] == highest(every, 5)
    first = result.worst[0]
    tops = [logits[tuple(first["index"])].argmax() for logits in (LOGITS, CANDIDATE)]
    assert [first["reference_top"], first["candidate_top"]] == tops


def test_one_bad_row_leaves_no_statistic_quietly_over_fewer_rows():
    candidate = CANDIDATE.copy()
    candidate[3, 7, 0] = np.nan
    result = xentcli.compare(LOGITS, candidate, **SMALL)
    assert (result.kl_mean, result.kl_median, result.kl_max, result.nonfinite) == (None, None, None, 1)


@pytest.mark.parametrize("count", [1, 2, 3, 1000])
def test_quantiles_are_within_one_percent_over_the_whole_range(count):
    values = (10 ** np.random.default_rng(count).uniform(-30, 30, count)).astype(np.float32)
    spread = reduce(
        Spread.plus,
        (Spread.of(part) for part in np.array_split(values, min(count, 7))),
    )
    shares = [0, 0.5, 0.99, 1]
    expected = np.quantile(values.astype(float), shares)
    assert [spread.quantile(share) for share in shares] == pytest.approx(expected, rel=0.01, abs=0)


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    return figures


def test_picture_shows_the_distribution_and_the_mean_by_position(tmp_path, drawn):
    xentcli.loss(LOGITS, LABELS, mask=MASK, plot=tmp_path / "loss.png", **SMALL)
    losses = oracle.loss(LOGITS, LABELS, mask=MASK).output.astype(float)
    distribution, positions = drawn[0].axes
    assert distribution.get_xscale() == "log"
    assert distribution.patches[0].get_data().values.sum() == MASK.sum()
    assert distribution.lines[0].get_xdata()[0] == pytest.approx(np.median(losses[MASK]), rel=0.01)
    np.testing.assert_allclose(positions.lines[0].get_ydata(), losses.sum(0) / MASK.sum(0), rtol=1e-5)
    assert imread(tmp_path / "loss.png").std() > 0


@pytest.mark.parametrize(("name", "start"), [("$a_b$.svg", b"<?xml"), ("kl.PDF", b"%PDF")])
@pytest.mark.parametrize("rows", [0, 20])
def test_picture_of_rows_without_a_positive_value(tmp_path, drawn, name, start, rows):
    xentcli.compare(LOGITS[0, :rows], LOGITS[0, :rows], plot=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert len(drawn[0].axes) == 1
