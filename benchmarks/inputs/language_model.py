"""distilgpt2's logits on the Python reference manual, which ships with the interpreter."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import zarr
from harness.files import Scale, stored
from numpy.lib.format import open_memmap

MODEL = "distilbert/distilgpt2"
ROWS, WINDOW = 8192, 1024


def token_windows(rows: int) -> np.ndarray:
    """Windows spread over the text, each with one token more than the model is given."""
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))
    # The manual is hard-wrapped and indented; runs of spaces would be most of its tokens.
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False)["input_ids"]
    length = min(rows, WINDOW)
    starts = np.linspace(0, len(tokens) - length - 1, rows // length, dtype=int)
    return np.array([tokens[start : start + length + 1] for start in starts])


def dump_logits(path: Path, rows: int, int8: bool = False) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    windows = token_windows(rows)[:, :-1]
    values = open_memmap(path, "w+", np.float32, (rows, model.config.vocab_size))
    with torch.no_grad():
        if int8:
            for matrix in model.transformer.h.parameters():
                if matrix.ndim == 2:
                    step = matrix.abs().amax(dim=0) / 127
                    matrix.copy_((matrix / step).round() * step)
        for window, rows_of_window in zip(windows, np.split(values, len(windows)), strict=True):
            rows_of_window[:] = model(torch.from_numpy(window[None])).logits[0].numpy()


@stored("labels.npy")
def labels(path: Path, scale: Scale) -> None:
    np.save(path, token_windows(scale.of(ROWS))[:, 1:].ravel())


@stored("logits.npy")
def logits(path: Path, scale: Scale) -> None:
    dump_logits(path, scale.of(ROWS))


@stored("logits_int8.npy")
def logits_int8(path: Path, scale: Scale) -> None:
    dump_logits(path, scale.of(ROWS), int8=True)


def as_sequences(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, min(len(values), WINDOW), *values.shape[1:])


@stored("sequence_logits.npy")
def sequence_logits(path: Path, scale: Scale) -> None:
    np.save(path, as_sequences(np.load(logits(scale), mmap_mode="r")))


@stored("sequence_labels.npy")
def sequence_labels(path: Path, scale: Scale) -> None:
    np.save(path, as_sequences(np.load(labels(scale))))


@stored("logits_float16.npy")
def logits_float16(path: Path, scale: Scale) -> None:
    np.save(path, np.load(logits(scale), mmap_mode="r").astype(np.float16))


@stored("logits_zstd.zarr")
def logits_zstd(path: Path, scale: Scale) -> None:
    values = np.load(logits(scale), mmap_mode="r")
    zarr.create_array(path, data=values, chunks=(64, values.shape[1]), compressors=zarr.codecs.ZstdCodec())
