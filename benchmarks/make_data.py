"""Write the benchmarks' inputs, about 11 GB, to benchmarks/data/. Those already there are kept.

The logits are distilgpt2's, on the Python reference manual that ships with the interpreter.
The short rows, the volume and the parameters are seeded random numbers.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import zarr
from measure import argument_parser, data_folder
from numpy.lib.format import open_memmap

MODEL = "distilbert/distilgpt2"
SMALL_DIVISOR = 64


def token_windows(rows: int) -> np.ndarray:
    """Windows spread over the text, each with one token more than the model is given."""
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))
    # The manual is hard-wrapped and indented; runs of spaces would be most of its tokens.
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False)["input_ids"]
    length = min(rows, 1024)
    starts = np.linspace(0, len(tokens) - length - 1, rows // length, dtype=int)
    return np.array([tokens[start : start + length + 1] for start in starts])


def dump_logits(path: Path, rows: int, int8: bool = False) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    windows = token_windows(rows)[:, :-1]
    logits = open_memmap(path, "w+", np.float32, (rows, model.config.vocab_size))
    with torch.no_grad():
        if int8:
            for matrix in model.transformer.h.parameters():
                if matrix.ndim == 2:
                    step = matrix.abs().amax(dim=0) / 127
                    matrix.copy_((matrix / step).round() * step)
        for window, rows_of_window in zip(windows, np.split(logits, len(windows)), strict=True):
            rows_of_window[:] = model(torch.from_numpy(window[None])).logits[0].numpy()


def normal(shape: int | tuple[int, ...], deviation: float, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    values *= deviation
    return values


def recipes(folder: Path, divisor: int) -> dict[str, Callable[[Path], object]]:
    rows, short_rows, gigabyte = 8192 // divisor, 20_000_000 // divisor, 10**9 // divisor
    volume, bfloat16 = (4, 256 // divisor, 512, 512), ml_dtypes.bfloat16

    def logits() -> np.ndarray:
        return np.load(folder / "logits.npy", mmap_mode="r")

    return {
        "labels.npy": lambda path: np.save(path, token_windows(rows)[:, 1:].ravel()),
        "logits.npy": lambda path: dump_logits(path, rows),
        "logits_int8.npy": lambda path: dump_logits(path, rows, int8=True),
        "logits_float16.npy": lambda path: np.save(path, logits().astype(np.float16)),
        "logits_zstd.zarr": lambda path: zarr.create_array(
            path, data=logits(), chunks=(64, logits().shape[1]), compressors=zarr.codecs.ZstdCodec()
        ),
        "short_logits.npy": lambda path: np.save(path, normal((short_rows, 10), 3, seed=0)),
        "short_labels.npy": lambda path: np.save(
            path, np.random.default_rng(1).integers(10, size=short_rows)
        ),
        "volume.zarr": lambda path: zarr.create_array(
            path,
            data=normal(volume, 3, seed=2).astype(np.float16),
            chunks=(1, min(64, volume[1]), 128, 128),
            compressors=None,
        ),
        "params_float32.npy": lambda path: np.save(path, normal(gigabyte // 4, 1, seed=3)),
        "update_float32.npy": lambda path: np.save(path, normal(gigabyte // 4, 1, seed=4)),
        "params_bfloat16.npy": lambda path: np.save(path, normal(gigabyte // 2, 1, seed=5).astype(bfloat16)),
        "update_bfloat16.npy": lambda path: np.save(path, normal(gigabyte // 2, 1, seed=6).astype(bfloat16)),
    }


def main() -> None:
    small = argument_parser(__doc__).parse_args().small
    folder = data_folder(small)
    # An interrupted run must not leave a file that the next one takes for finished.
    staging = folder / "partial"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    for name, write in recipes(folder, SMALL_DIVISOR if small else 1).items():
        if not (folder / name).exists():
            print(f"writing {folder / name}", file=sys.stderr)
            write(staging / name)
            (staging / name).rename(folder / name)
    staging.rmdir()


if __name__ == "__main__":
    main()
