"""Inputs for the conformance tests."""

import json
from itertools import product

import numpy as np
import oracle
import pytest

# For jobs whose kernels tests/backends already runs on each instruction set of the core.
on_one_instruction_set = pytest.mark.parametrize("backend", ["numpy", "cpu", "sycl", "cuda"], indirect=True)
each_dtype = pytest.mark.parametrize("dtype", list(oracle.FLOATS))
each_real = pytest.mark.parametrize("dtype", ["float32", "float64"])

# A shape and its class axis, for each way that kernels walk rows: short, wide and strided.
# Chunks of very few classes are joined into whole rows, so it takes some 40 to get tiles.
LAYOUTS = [((37, 10), -1), ((11, 517), -1), ((3, 6, 19), 1), ((19, 43), -1), ((1, 41, 19), 1)]
# Below, at and above the sizes of vectors, warps and groups of them.
WIDTHS = [1, 2, 3, 7, 16, 17, 33, 64, 127, 128, 129, 1025, 4099]
TRANSFORMS = [
    {"temperature": 0.3},
    {"temperature": 7.0},
    {"softcap": 5.0},
    {"softcap": 30.0, "temperature": 2.0},
]


def logits(shape, dtype="float32", seed=0, spread=4):
    return oracle.stored(spread * np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def row_shape(shape, axis=-1):
    return tuple(np.delete(shape, axis))


def labels(shape, axis=-1):
    """Sparse labels for logits of that shape; every seventh is ignored."""
    values = np.array(np.random.default_rng(shape).integers(0, shape[axis], row_shape(shape, axis)))
    values.flat[6::7] = -100
    return values


def soft_labels(shape, axis=-1, dtype="float32"):
    """Rows that sum to 1 and hold zeros."""
    random = np.random.default_rng(shape)
    values = random.random(shape)
    values *= (random.random(shape) < 0.7) | (values == values.max(axis, keepdims=True))
    return oracle.stored(values / values.sum(axis, keepdims=True), dtype)


def spoiled(shape, axis=-1, dtype="float32"):
    """Logits in which rows 1 to 4 are not finite, and rows 5, 7 and 8 have masked classes."""
    x = np.moveaxis(oracle.exact(logits(shape, dtype)), axis, -1).copy()
    rows = x.reshape(-1, shape[axis])
    rows[1, -1], rows[2, 0], rows[3], rows[4], rows[4, 1] = np.nan, np.inf, -np.inf, -np.inf, np.nan
    rows[5, : shape[axis] // 2] = rows[7, 1::2] = rows[8, :-1] = -np.inf
    return oracle.stored(np.moveaxis(x, -1, axis).copy(), dtype)


def write_zarr(path, array, chunks):
    """Uncompressed Zarr v2, written here because zarr-python has no bfloat16."""
    path.mkdir()
    dtype = "bfloat16" if array.dtype.kind == "V" else array.dtype.str
    metadata = {"zarr_format": 2, "shape": array.shape, "chunks": chunks, "dtype": dtype, "order": "C"}
    (path / ".zarray").write_text(
        json.dumps(metadata | dict.fromkeys(["compressor", "filters", "fill_value"]))
    )
    for key in product(*(range(-(-size // step)) for size, step in zip(array.shape, chunks, strict=True))):
        part = array[tuple(slice(i * step, (i + 1) * step) for i, step in zip(key, chunks, strict=True))]
        chunk = np.zeros(chunks, array.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        (path / ".".join(map(str, key))).write_bytes(chunk.tobytes())
    return path
