"""Inputs whose shape, layout or damage could cost far more than their size suggests.

Each function writes into the working directory `times` the usual size, and returns xent's arguments.
"""

import bz2
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr
from inputs.synthetic import normal
from numcodecs import BZ2

SAMPLE_VALUES = 1 << 22
LONGEST_HEADER = 32 << 20

Write = Callable[[int], str]


def save_normal(name: str, shape: tuple[int, ...], dtype: str = "f4", fortran_order: bool = False) -> None:
    stored = np.lib.format.open_memmap(name, "w+", dtype, shape, fortran_order).reshape(-1, order="A")
    for start in range(0, stored.size, SAMPLE_VALUES):
        part = stored[start : start + SAMPLE_VALUES]
        part[:] = normal(part.size, 3, seed=start)


def save_safetensors(name: str, header: bytes, data_bytes: int = 0) -> None:
    Path(name).write_bytes(struct.pack("<Q", len(header)) + header + bytes(data_bytes))


def inflating_chunk(times: int) -> str:
    zarr.create_array("x.zarr", shape=(8, 8), dtype="f4", compressors=BZ2(), zarr_format=2)
    Path("x.zarr/0.0").write_bytes(bz2.compress(bytes(256 << 20)) * 4 * times)
    return "softmax x.zarr -o out.npy"


def damaged_header(times: int) -> str:
    save_safetensors("x.safetensors", b'{"a":[' + b"[]," * (times * LONGEST_HEADER // 3 - 20))
    return "merge x.safetensors -o out.safetensors"


def mismatched_names(times: int) -> str:
    count, entry = 50_000 * times, '"{0}.{1}":{{"dtype":"F16","shape":[1],"data_offsets":[{2},{3}]}}'
    for name in "ab":
        entries = ",".join(entry.format(name, i, 2 * i, 2 * i + 2) for i in range(count))
        save_safetensors(f"{name}.safetensors", f"{{{entries}}}".encode(), 2 * count)
    return "update a.safetensors b.safetensors --op add -o out.safetensors"


def absent_chunks(times: int) -> str:
    rows = 4_000_000 * times
    zarr.create_array("x.zarr", shape=(rows, 4), chunks=(1, 4), dtype="f4")
    np.save("y.npy", np.zeros(rows, np.uint8))
    return "loss x.zarr y.npy --missing fill"


def fortran_order(times: int) -> str:
    save_normal("x.npy", (30 * times, *[9] * 7), fortran_order=True)
    return "softmax x.npy --axis 3 -o out.npy"


def crossed_chunks(command: str) -> Write:
    def write(times: int) -> str:
        values = normal((8000 * times, 4000), 3, seed=0)
        zarr.create_array("rows.zarr", data=values, chunks=(64, 4000))
        zarr.create_array("columns.zarr", data=values[::-1], chunks=(len(values), 8))
        return command

    return write


def worst_rows(times: int) -> str:
    rows = 20_000_000 * times
    save_normal("x.npy", (rows, 4))
    np.save("y.npy", np.random.default_rng(1).integers(4, size=rows, dtype=np.uint8))
    return "loss x.npy y.npy --worst 100000"


def long_top_k(times: int) -> str:
    save_normal("x.npy", (1, 4_000_000 * times))
    return f"softmax x.npy --top-k {1_000_000 * times} -o out.npy"


def many_outputs(times: int) -> str:
    for number in range(300 * times):
        np.save(f"x_{number}.npy", normal((8, 10), 3, seed=number))
    return "softmax x_*.npy -o out_*.npy"


def long_row(times: int) -> str:
    """Of zeros, so that the file is sparse."""
    np.lib.format.open_memmap("x.npy", "w+", "f4", (1, 500_000_000 * times))
    return "softmax x.npy -o out.zarr"
