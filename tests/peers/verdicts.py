"""What xent makes of a folder that tiny_models.py has saved. It needs no PyTorch."""

import numpy as np

import xentcli


def log_probabilities(logits):
    gaps = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True))


def verdict(folder, states="hidden", **options):
    """The word "right", or why it was refused. Wrong logits fail the test."""
    logits = np.load(folder / "logits.npy")
    try:
        result = xentcli.softmax(
            folder / f"{states}.npy",
            head=folder / "model",
            log=True,
            output=True,
            write={"logsumexp": True},
            **options,
        )
    except xentcli.XentError as error:
        return str(error)
    # A scale or bias that is the same for all classes shows only in the logsumexp.
    found = result.output + result.logsumexp[..., None]
    assert found.shape == logits.shape
    np.testing.assert_allclose(found, logits, rtol=0, atol=2e-5 * np.abs(logits).max() + 2e-6)
    return "right"
