"""The hidden states behind the logits of language_model.py, and distilgpt2's head."""

from pathlib import Path

import ml_dtypes
import numpy as np
from harness.files import Scale, stored
from inputs.language_model import MODEL, ROWS, token_windows

# The shapes of Llama 3 8B.
LARGE_ROWS, LARGE_WIDTH, LARGE_CLASSES = 2048, 4096, 128_256


@stored("hidden.npy")
def hidden(path: Path, scale: Scale) -> None:
    import torch
    from transformers import AutoModel

    model, windows = AutoModel.from_pretrained(MODEL).eval(), token_windows(scale.of(ROWS))[:, :-1]
    with torch.no_grad():
        states = [model(torch.from_numpy(window[None])).last_hidden_state[0].numpy() for window in windows]
    np.save(path, np.concatenate(states))


@stored("head.npy")
def head(path: Path, scale: Scale) -> None:
    from transformers import AutoModelForCausalLM

    np.save(path, AutoModelForCausalLM.from_pretrained(MODEL).lm_head.weight.detach().numpy())


@stored("hidden_bfloat16.npy")
def hidden_bfloat16(path: Path, scale: Scale) -> None:
    np.save(path, np.load(hidden(scale)).astype(ml_dtypes.bfloat16))


@stored("head_bfloat16.npy")
def head_bfloat16(path: Path, scale: Scale) -> None:
    np.save(path, np.load(head(scale)).astype(ml_dtypes.bfloat16))


def enlarged(values: np.ndarray, rows: int) -> np.ndarray:
    """Each row is several of the small model's, end to end."""
    whole = -(-LARGE_WIDTH // values.shape[1])
    return values[np.arange(rows * whole) % len(values)].reshape(rows, -1)[:, :LARGE_WIDTH]


@stored("large_hidden.npy")
def large_hidden(path: Path, scale: Scale) -> None:
    np.save(path, enlarged(np.load(hidden(scale)).astype(ml_dtypes.bfloat16), scale.of(LARGE_ROWS)))


@stored("large_head.npy")
def large_head(path: Path, scale: Scale) -> None:
    """Scaled so that the logits are of their usual size."""
    weights = np.load(head(scale))
    weights *= weights.shape[1] / LARGE_WIDTH
    np.save(path, enlarged(weights.astype(ml_dtypes.bfloat16), scale.of(LARGE_CLASSES)))


@stored("large_labels.npy")
def large_labels(path: Path, scale: Scale) -> None:
    np.save(path, np.random.default_rng(0).integers(scale.of(LARGE_CLASSES), size=scale.of(LARGE_ROWS)))


@stored("half_mask.npy")
def half_mask(path: Path, scale: Scale) -> None:
    """A random half of the rows, which is harder to pack than runs of them."""
    np.save(path, np.random.default_rng(0).permutation(scale.of(ROWS)) % 2 == 0)
