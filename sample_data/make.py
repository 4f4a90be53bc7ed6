"""Rebuild the sample: softmax regression on scikit-learn's bundled handwritten digits."""

from pathlib import Path

import numpy as np
import zarr
from sklearn.datasets import load_digits

FOLDER = Path(__file__).resolve().parent
CLASSES = 10
# Training stops early, so that some rows are wrong and one more step visibly helps.
STEPS = 100
LEARNING_RATE = 1.0
ROWS_PER_CHUNK = 512
HELD_OUT_ROWS = 450


def mean_loss_gradient(params: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logits = features @ params
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return features.T @ (probabilities - np.eye(CLASSES)[labels]) / len(labels)


def save_in_both_formats(name: str, values: np.ndarray, dimensions: tuple[str, ...]) -> None:
    np.save(FOLDER / f"{name}.npy", values)
    zarr.create_array(
        FOLDER / f"{name}.zarr",
        data=values,
        chunks=(min(len(values), ROWS_PER_CHUNK), *values.shape[1:]),
        dimension_names=dimensions,
        overwrite=True,
    )


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    features = np.column_stack([pixels / 16, np.ones(len(pixels))])
    params = np.zeros((features.shape[1], CLASSES))
    for _ in range(STEPS):
        params -= LEARNING_RATE * mean_loss_gradient(params, features, labels)
    params = params.astype(np.float32)
    gradient = mean_loss_gradient(params, features, labels)

    # Sixteenths are exact in float16.
    np.save(FOLDER / "features.npy", features.astype(np.float16))
    held_out = np.arange(len(labels)) >= len(labels) - HELD_OUT_ROWS
    np.save(FOLDER / "training.npy", ~held_out)
    np.save(FOLDER / "held_out.npy", held_out)
    save_in_both_formats("logits", (features @ params).astype(np.float32), ("image", "digit"))
    save_in_both_formats("labels", labels.astype(np.int64), ("image",))
    save_in_both_formats("params", params, ("feature", "digit"))
    save_in_both_formats("update", gradient.astype(np.float32), ("feature", "digit"))


if __name__ == "__main__":
    main()
