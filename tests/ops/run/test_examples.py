"""Every example in configs/ runs with the real command, and does what its comments say."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import zarr
from numpy.testing import assert_allclose, assert_array_equal

ROOT = Path(__file__).resolve().parents[3]
SAMPLE = ROOT / "sample_data"
FEATURES, LOGITS, PARAMS, UPDATE = (
    np.load(SAMPLE / f"{name}.npy").astype(np.float64) for name in ("features", "logits", "params", "update")
)
LABELS = np.load(SAMPLE / "labels.npy")
ONE_HOT = np.eye(10)[LABELS]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def row_losses(logits):
    return -(ONE_HOT * np.log(softmax(logits))).sum(axis=1)


def read_zarr(path):
    return zarr.open_array(path, mode="r")[...]


def check_demo(steps, out):
    _, before, _, after, fitted, scored = steps
    gradient = softmax(LOGITS) - ONE_HOT
    assert_allclose(read_zarr(out / "probabilities.zarr"), softmax(LOGITS), rtol=1e-5)
    assert_allclose(np.load(out / "loss.npy"), row_losses(LOGITS), rtol=1e-5)
    assert_allclose(read_zarr(out / "backprop.zarr"), gradient, rtol=1e-5)
    assert_allclose(after["loss_mean"], row_losses(LOGITS - 2 * gradient).mean(), rtol=1e-5)
    assert after["loss_mean"] < 0.6 * before["loss_mean"]
    head, held_out = safetensors.numpy.load_file(out / "digits.safetensors"), np.load(SAMPLE / "held_out.npy")
    is_right = (FEATURES @ head["weight"].T + head["bias"]).argmax(axis=1) == LABELS
    assert_array_equal(np.load(SAMPLE / "training.npy"), ~held_out)
    assert fitted["converged"]
    assert (
        fitted["accuracy"]
        == is_right[~held_out].mean()
        > scored["accuracy"]
        == is_right[held_out].mean()
        > 0.9
    )


def check_evaluate(steps, out):
    highest = np.argsort(-row_losses(LOGITS))[:5]
    assert [row["index"] for row in steps[0]["worst"]] == [[row] for row in highest]
    assert_allclose(np.load(out / "row_loss.npy"), row_losses(LOGITS), rtol=1e-5)
    assert_array_equal(np.load(out / "predicted.npy"), LOGITS.argmax(axis=1))


def check_distil(steps, out):
    teacher = zarr.open_group(out / "teacher.zarr", mode="r")
    likeliest = np.argsort(-LOGITS, axis=1)[:, :3]
    expected = np.take_along_axis(softmax(LOGITS / 2), likeliest, axis=1)
    assert_array_equal(teacher["classes"][...], likeliest)
    assert teacher["probabilities"].dtype == np.float16
    assert_allclose(teacher["probabilities"][...], expected, rtol=2**-10)


def check_checkpoint(steps, out):
    stepped = np.load(out / "params_next.npy")
    (average,) = safetensors.numpy.load_file(out / "params_average.safetensors").values()
    assert_allclose(stepped, PARAMS - 5 * UPDATE, rtol=1e-6, atol=1e-8)
    assert_allclose(average, PARAMS - 0.5 * UPDATE, rtol=1e-6, atol=1e-8)
    assert row_losses(FEATURES @ stepped).mean() < row_losses(LOGITS).mean()


def check_drift(steps, out):
    original, rounded = softmax(LOGITS), softmax(LOGITS.astype(ml_dtypes.bfloat16).astype(np.float64))
    divergence = (original * np.log(original / rounded)).sum(axis=1)
    assert_allclose(np.load(out / "kl.npy"), divergence, rtol=1e-3, atol=1e-9)
    assert_allclose(steps[1]["kl_mean"], divergence.mean(), rtol=1e-3)


CHECKS = {
    "checkpoint.toml": check_checkpoint,
    "demo.toml": check_demo,
    "distil.yaml": check_distil,
    "drift.toml": check_drift,
    "evaluate.yaml": check_evaluate,
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_example_runs_twice(name, tmp_path, xent, monkeypatch):
    monkeypatch.setenv("OUT_DIR", str(out := tmp_path / "out"))
    for options in ([], ["--overwrite"]):
        done = xent("run", ROOT / "configs" / name, "--json", *options)
        CHECKS[name](json.loads(done.stdout)["steps"], out)


@pytest.mark.parametrize("name", ["logits", "labels", "params", "update"])
def test_sample_is_the_same_in_both_formats(name):
    assert_array_equal(read_zarr(SAMPLE / f"{name}.zarr"), np.load(SAMPLE / f"{name}.npy"), strict=True)


def test_sample_tensors_belong_to_one_model():
    assert_allclose(FEATURES @ PARAMS, LOGITS, rtol=1e-6)
    assert_allclose(FEATURES.T @ (softmax(LOGITS) - ONE_HOT) / len(LABELS), UPDATE, atol=1e-7)
