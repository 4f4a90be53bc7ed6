"""Fits against scikit-learn run to convergence. tests/conformance has the other backends."""

import os
import re
import subprocess
import sys

import numpy as np
import oracle
import pytest
import safetensors.numpy
import zarr
from fitting import assert_at_minimum, objective, problem, sklearn_head, sklearn_head_of_targets

import xentcli
from xentcli.engine.job import Observer
from xentcli.ops.fitting import moments
from xentcli.ops.fitting.objective import Objective
from xentcli.ops.perform import perform
from xentcli.ops.table import parse_options

X, Y = problem()
ROWS = np.arange(len(Y))
random = np.random.default_rng(1)
WEIGHTS, CLASS_WEIGHTS = random.uniform(0, 3, len(Y)) * (ROWS % 5 > 0), np.array([0.1, 1, 5, 2])
SOFT = random.dirichlet([0.5] * 4, len(Y)) * 0.5 + np.eye(4)[Y] * 0.5


def check(features, labels, best, l2=1.0, **options):
    result = xentcli.fit(features, labels, output=True, l2=l2, **options)
    options = {name: value for name, value in options.items() if name not in ("no_bias", "classes")}
    assert_at_minimum(result.output, best, features, labels, l2, **options)
    found, weight_sum = objective(result.output, features, labels, l2, **options)
    assert result.converged
    assert result.objective == pytest.approx(found / weight_sum, rel=1e-5)
    assert result.loss_mean == pytest.approx(
        objective(result.output, features, labels, 0, **options)[0] / weight_sum, rel=1e-5
    )
    return result


@pytest.mark.parametrize(
    ("features", "labels", "l2"),
    [
        (X, Y, 1),
        (X, Y % 2, 0.3),
        (np.column_stack([X, X[:, :2], np.full(len(X), 5), 0 * Y]).astype(np.float32), Y, 0.01),
        (*problem(rows=20, width=50, classes=3), 1),
        (X.astype(np.float16), Y.astype(np.uint8), 10),
        (X.astype(np.float64), Y.astype(np.float32), 1e-3),
        (X, np.where(ROWS == 0, 4, Y), 0.1),
        (np.ones((300, 2), np.float32), Y, 1),
    ],
    ids=["plain", "two classes", "constant and repeated", "wide", "16 bits", "64 bits", "rare", "useless"],
)
def test_the_minimum(features, labels, l2):
    result = check(features, labels, sklearn_head(features, labels, l2), l2)
    weight, bias = result.output["weight"], result.output["bias"]
    assert weight.dtype == bias.dtype == np.float32
    assert (result.rows, result.classes, result.features) == (len(labels), *weight.shape)
    assert result.accuracy == ((features @ weight.T + bias).argmax(axis=1) == labels).mean()


@pytest.mark.parametrize("labels", [Y, SOFT], ids=["sparse", "dense"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_weights_and_smoothing(labels, smoothing):
    dense = labels if labels.ndim == 2 else np.eye(4)[labels]
    targets = WEIGHTS[:, None] * CLASS_WEIGHTS * ((1 - smoothing) * dense + smoothing / 4)
    options = {"sample_weights": WEIGHTS, "class_weights": CLASS_WEIGHTS, "label_smoothing": smoothing}
    result = check(X, labels, sklearn_head_of_targets(X, targets), **options)
    assert (result.accuracy is None) == (labels is SOFT)


def test_without_a_bias():
    result = check(X, Y, sklearn_head(X, Y, fit_intercept=False), no_bias=True)
    assert not result.output["bias"].any()


@pytest.mark.parametrize("dense", [False, True])
def test_classes_with_no_rows(dense):
    present, head = [0, 2, 3, 5], sklearn_head(X, Y)
    best = {"weight": np.zeros((7, 8)), "bias": np.full(7, -np.inf)}
    best["weight"][present], best["bias"][present] = head["weight"], head["bias"]
    labels = np.take(present, Y)
    result = check(X, np.eye(7)[labels] if dense else labels, best, classes=7)
    assert not result.output["weight"][[1, 4, 6]].any()
    assert np.isneginf(result.output["bias"]).nonzero()[0].tolist() == [1, 4, 6]
    assert "no weight to class 1, 4, 6" in result.warnings[0]


def minimum_by_standardising(features, labels):
    """Newton's method in float64, as scikit-learn cannot give each feature a penalty of its own."""
    mean, scale = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    inputs = np.column_stack([(features - mean) / scale, np.ones(len(labels))])
    penalty, head = np.append(scale**-2, 0), np.zeros((4, inputs.shape[1]))
    for _ in range(200):
        p = np.asarray(oracle.softmax(inputs @ head.T), float)
        gradient = (p - np.eye(4)[labels]).T @ inputs + penalty * head
        curvature = p[:, :, None] * (np.eye(4) - p[:, None])
        hessian = np.tensordot(curvature[..., None] * inputs[:, None, None], inputs, (0, 0)).transpose(
            0, 2, 1, 3
        )
        hessian = hessian.reshape(head.size, -1) + np.diag(np.tile(penalty + 1e-11, 4))
        head -= (step := np.linalg.solve(hessian, gradient.ravel()).reshape(head.shape)) / 2
        if np.vdot(step, gradient) < 1e-10:
            return {"weight": head[:, :-1] / scale, "bias": head[:, -1] - head[:, :-1] / scale @ mean}
    raise AssertionError("the reference did not converge")


@pytest.mark.parametrize(
    "features",
    [X * np.logspace(-6, 6, 8), X * 1e8, X + 1e4, X * np.exp(random.normal(size=X.shape))],
    ids=["mixed scales", "huge", "far from 0", "heavy tails"],
)
def test_badly_scaled_features(features):
    features = features.astype(np.float32)
    assert check(features, Y, minimum_by_standardising(features, Y)).passes < 100


@pytest.mark.parametrize("no_bias", [False, True])
def test_the_bound_holds_at_every_step(monkeypatch, no_bias):
    bounds, gap, labels = [], Objective.gap, np.where(ROWS < 3, 4, Y)

    def noting(self, point, l2):
        bounds.append(self.value(point, l2) - gap(self, point, l2))
        return gap(self, point, l2)

    monkeypatch.setattr(Objective, "gap", noting)
    for l2 in (0.1, 1e5):
        bounds.clear()
        xentcli.fit(X, labels, output=True, l2=l2, no_bias=no_bias)
        least = objective(sklearn_head(X, labels, l2, fit_intercept=not no_bias), X, labels, l2)[0]
        assert least * (1 - 1e-4) <= np.nanmax(bounds) <= least * (1 + 1e-6)


def test_a_wrong_bias_is_not_taken_for_the_minimum(monkeypatch):
    """With useless features the gradient by the matrix is 0 whatever the bias."""
    start, ones = Objective.start, np.ones((300, 1), np.float32)
    monkeypatch.setattr(Objective, "start", lambda self: start(self)._replace(parameters=np.zeros((4, 2))))
    assert check(ones, Y, sklearn_head(ones, Y)).passes > 2


def test_features_in_groups(monkeypatch):
    monkeypatch.setattr(moments, "MOST_PRODUCTS", 24)
    assert moments.feature_groups(8) == [(0, 3), (3, 6), (6, 8)]
    check(X, Y, sklearn_head(X, Y))


def test_rows_count_as_in_loss(tmp_path):
    """Documents of three lengths, with a mask, an ignored label, and NaN in rows that do not count."""
    labels, mask = np.where(ROWS % 9 == 4, 255, Y), ROWS % 11 > 0
    counts = np.append((labels[1:] != 255) & mask[1:], False) & ~np.isin(ROWS, [49, 169])
    arrays = {"x": np.where(counts[:, None], X, np.nan), "y": labels, "m": mask}
    for name, array in arrays.items():
        for number, part in enumerate(np.split(array, [50, 170])):
            np.save(tmp_path / f"{name}_{number}.npy", part)
    inputs = tmp_path / "x_*.npy", tmp_path / "y_*.npy"
    options = {"shift": True, "label_mask": tmp_path / "m_*.npy", "ignore_index": 255}
    result = xentcli.fit(*inputs, output=tmp_path / "head.zarr", **options)
    head = {name: array[...] for name, array in zarr.open_group(result.output, mode="r").arrays()}
    rows = X[counts], labels[np.flatnonzero(counts) + 1]
    assert_at_minimum(head, sklearn_head(*rows), *rows)
    scored = xentcli.loss(*inputs, head=result.output, **options)
    assert (scored.loss_mean, scored.accuracy) == (pytest.approx(result.loss_mean), result.accuracy)


def test_files_of_any_length_even_none(tmp_path):
    for name, array in {"x": X, "y": Y}.items():
        for number, part in enumerate(np.split(array, [0, 50, 50])):
            np.save(tmp_path / f"{name}_{number}.npy", part[None])
    result = xentcli.fit(tmp_path / "x_*.npy", tmp_path / "y_*.npy", output=True)
    assert_at_minimum(result.output, sklearn_head(X, Y), X, Y)


def test_absent_chunks(tmp_path):
    features = np.where(ROWS[:, None] < 100, 0, X)
    zarr.create_array(path := tmp_path / "x.zarr", data=features, chunks=(100, 8))
    with pytest.raises(xentcli.XentError, match="lacks chunks"):
        xentcli.fit(path, Y, output=True)
    for missing, rows in (("fill", (features, Y)), ("skip", (X[100:], Y[100:]))):
        assert_at_minimum(
            xentcli.fit(path, Y, output=True, missing=missing).output, sklearn_head(*rows), *rows
        )


@pytest.mark.parametrize("dense", [False, True])
def test_a_sweep_writes_the_best_on_the_validation_rows(tmp_path, dense):
    features, labels = problem(rows=260, width=20, seed=3)
    training, validation = (features[:60], labels[:60]), (features[60:], labels[60:])
    result = xentcli.fit(
        *training,
        output=tmp_path / "head.safetensors",
        l2="0.01,1e4,10",
        validation_features=validation[0],
        validation_labels=np.eye(4)[validation[1]] if dense else validation[1],
        plot=None if dense else tmp_path / "fit.svg",
    )
    assert [fit["l2"] for fit in result.sweep] == [0.01, 1e4, 10]
    assert result.passes == sum(fit["passes"] for fit in result.sweep)
    for fit in result.sweep:
        head = sklearn_head(*training, fit["l2"])
        assert fit["objective"] == pytest.approx(objective(head, *training, fit["l2"])[0] / 60, rel=1e-4)
        assert fit["validation_loss_mean"] == pytest.approx(
            objective(head, *validation, 0)[0] / 200, rel=1e-2
        )
    best = min(
        result.sweep, key=lambda fit: (-(fit["validation_accuracy"] or 0), fit["validation_loss_mean"])
    )
    assert result.l2 == best["l2"] == (10 if dense else 0.01)
    assert_at_minimum(
        safetensors.numpy.load_file(result.output), sklearn_head(*training, result.l2), *training, result.l2
    )
    scored = xentcli.loss(*validation, head=result.output)
    assert result.validation_loss_mean == pytest.approx(scored.loss_mean)
    assert result.validation_accuracy == (None if dense else scored.accuracy)
    assert dense or "validation accuracy" in (tmp_path / "fit.svg").read_text()


@pytest.mark.parametrize("features", [X, X + 1e4], ids=["float32", "float64"])
@pytest.mark.parametrize("most", [2, 3, 6])
def test_max_passes_counts_every_reading(features, most):
    labels = []

    class Listener(Observer):
        def started(self, label, work, fraction):
            labels.append(label)

    given = {"features": features, "labels": Y, "output": True, "max_passes": most}
    summary, outputs = perform(parse_options("fit", given), Listener())
    assert (summary["passes"], len(labels), summary["converged"]) == (most, most, False)
    assert summary["objective"] == pytest.approx(objective(outputs["output"], features, Y)[0] / 300, rel=1e-5)
    assert most < 6 or re.fullmatch(r"pass 6, objective \d\.\d+", labels[-1])


def with_value(array, index, value):
    changed = array.astype(np.float32)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": Y[1:]}, r"needs a label for each row, \(300,\).*belong together"),
        ({"labels": with_value(Y, 7, 0.5)}, r"label 0.5 at \[7\] is not a class"),
        ({"labels": np.where(ROWS == 7, -1, Y)}, r"label -1 at \[7\].*ignore_index"),
        ({"classes": 3}, "label 3 at .* from 0 to 2"),
        ({"labels": SOFT, "classes": 5}, "dense labels of 4 classes"),
        ({"labels": 2 * SOFT}, "sum is not 1"),
        ({"labels": with_value(SOFT, (3, 1), np.nan), "as_given": True}, "label or a weight is not finite"),
        ({"labels": 0 * Y}, "fewer than two classes"),
        ({"labels": np.where(ROWS == 7, 10**9, Y)}, "too small to fit 1,000,000,001 classes"),
        ({"mask": 0 * Y}, "no row of features counts"),
        ({"sample_weights": WEIGHTS - 1}, "negative"),
        (
            {"features": with_value(X, (123, 2), np.inf)},
            r"features: row \[123\] has a feature that is not finite",
        ),
        ({"features": X.astype(np.uint8)}, "a head needs floats"),
        ({"features": X[:, 0]}, r"features are \(rows, width\)"),
        ({"validation_features": X[:, 1:], "validation_labels": Y}, "validation_features has width 7"),
        ({"validation_features": X, "validation_labels": Y + 1}, "validation_labels: label 4"),
        (
            {"validation_features": with_value(X, 5, np.nan), "validation_labels": Y},
            r"validation_features: row \[5",
        ),
        ({"l2": [1, 2]}, "add validation_features"),
        ({"l2": 0}, "above 0"),
        ({"l2": 1e-30}, "cannot be shown to be within 1e-4.*raise l2"),
        ({"features": X.astype(np.float64) + 1e7}, "rounding the head.*dtype='float64'"),
        ({"z_loss": 1}, "unknown fit option"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(xentcli.XentError, match=message):
        xentcli.fit(**{"features": X, "labels": Y, "output": tmp_path / "head.safetensors"} | options)
    assert not list(tmp_path.iterdir())


def test_a_float64_head_keeps_what_rounding_would_spoil():
    result = xentcli.fit(features := X.astype(np.float64) + 1e7, Y, output=True, dtype="float64")
    assert_at_minimum(result.output, minimum_by_standardising(features, Y), features, Y)


def test_too_little_memory_names_a_size_that_is_enough():
    features, labels = problem(rows=200, width=100, classes=30)
    with pytest.raises(xentcli.XentError, match="too small to fit") as refusal:
        xentcli.fit(features, labels, output=True, memory="1MiB")
    needed = int(re.search(r"use memory='(\d+)MiB'", str(refusal.value))[1])
    plan = xentcli.fit(features, labels, output=True, memory=f"{needed}MiB", dry_run=True).plan
    assert (needed - 1) << 20 < plan["memory"] <= needed << 20
    assert xentcli.fit(features, labels, output=True, memory=f"{needed}MiB", max_passes=3).passes == 3


def test_the_threads_of_the_blas_change_no_bit(tmp_path):
    for name, array in zip("xy", problem(rows=600, width=300, classes=40), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    for threads in "12":
        line = f"-m xentcli fit x.npy y.npy --max-passes 6 -o {threads}.safetensors"
        environment = os.environ | {"OPENBLAS_NUM_THREADS": threads}
        subprocess.run([sys.executable, *line.split()], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "1.safetensors").read_bytes() == (tmp_path / "2.safetensors").read_bytes()


def test_validation_sequences_need_their_padding_ignored():
    random = np.random.default_rng(0)
    features, mask = random.normal(size=(6, 10, 3)), np.arange(10) < random.integers(5, 11, (6, 1))
    labels = features.argmax(-1) * mask
    options = {"mask": mask, "output": True, "validation_features": features}
    with pytest.raises(xentcli.XentError, match="every validation row would count"):
        xentcli.fit(features, labels, validation_labels=labels, **options)
    result = xentcli.fit(features, labels, validation_labels=np.where(mask, labels, -100), **options)
    assert result.validation_accuracy == result.accuracy


def test_a_head_that_never_left_zero_is_warned_of():
    features = np.random.default_rng(0).standard_normal((200, 4), np.float32)
    for most, count in ((2, 1), (6, 0)):
        result = xentcli.fit(features, features.argmax(1), output=True, no_bias=True, max_passes=most)
        assert sum("weights are all 0" in warning for warning in result.warnings) == count
