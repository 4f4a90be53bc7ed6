"""The jobs as a careful script would run them: a thread per core, on blocks that stay in cache."""

import json
import os
import threading
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from peers.writing import synced_npy, write_file

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A direct write waits for the disk, and meanwhile another thread should have the core.
DIRECT_THREADS = 3 * THREADS
# Libraries reduce along a short last axis slowly, so rows shorter than this become columns.
SHORT_ROW = 64
_buffers = threading.local()


def scratch(shape: tuple[int, ...], dtype: Any = np.float32, name: str = "") -> np.ndarray:
    """This thread's buffer, so that no block pays for page faults."""
    held, key = vars(_buffers), f"{shape} {dtype} {name}"
    if key not in held:
        held[key] = np.empty(shape, dtype)
    return held[key]


def in_threads(
    work: Callable[[Any], Any], items: Iterable[Any], first_alone: bool = False, threads: int = THREADS
) -> list[Any]:
    """The results, in any order. Bare threads on one iterator start and run faster than a pool."""
    queue = list(items)
    remaining = iter(queue)
    results = [work(next(remaining))] if first_alone else []

    def drain() -> None:
        results.extend([work(item) for item in remaining])

    helpers = [threading.Thread(target=drain) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if len(results) != len(queue):
        raise RuntimeError("a thread failed")
    return results


def is_direct(kernels: ModuleType) -> bool:
    return getattr(kernels, "DIRECT", False)


def on_blocks(kernels: ModuleType, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """A library that compiles gets the first block alone, so that it compiles once."""
    threads = DIRECT_THREADS if is_direct(kernels) else THREADS
    return in_threads(work, items, getattr(kernels, "COMPILES", False), threads)


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def blocks(shape: tuple[int, ...], values: int) -> list[slice]:
    """Equal runs of rows, since a second shape would be compiled again."""
    most = max(1, values // shape[1])
    return slices(shape[0], next(rows for rows in range(most, 0, -1) if shape[0] % rows == 0))


def mapped(path: str) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


class Chunks:
    """The chunk files of a raw or zstd Zarr v3 array, without zarr-python's start-up and copies."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.metadata = json.loads((self.path / "zarr.json").read_text())
        self.shape = self.metadata["shape"]
        self.chunk = tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])
        self.dtype = np.dtype(self.metadata["data_type"])
        self.grid = [range(size // edge) for size, edge in zip(self.shape, self.chunk, strict=True)]

    def read_into(self, out: np.ndarray, *index: int) -> None:
        with open(self.path.joinpath("c", *map(str, index)), "rb", buffering=0) as file:
            if self.metadata["codecs"][-1]["name"] == "zstd":
                from numcodecs import zstd

                zstd.decompress(np.memmap(file, mode="r"), out)
            else:
                file.readinto(out)


def summed_loss(kernels: ModuleType, logits: np.ndarray, labels: np.ndarray) -> float:
    return sum(
        kernels.loss(logits[rows], labels[rows]) for rows in blocks(logits.shape, kernels.BLOCK_VALUES)
    )


def mean_loss(kernels: ModuleType, logits: np.ndarray, labels: np.ndarray) -> float:
    runs = blocks(logits.shape, kernels.BLOCK_VALUES)
    return sum(on_blocks(kernels, lambda rows: kernels.loss(logits[rows], labels[rows]), runs)) / len(labels)


def mean_loss_with_gradient(
    kernels: ModuleType, logits: np.ndarray, labels: np.ndarray, write: Callable[[slice, np.ndarray], None]
) -> float:
    def work(rows: slice) -> float:
        total, gradient = kernels.loss_backprop(logits[rows], labels[rows])
        write(rows, gradient)
        return total

    return sum(on_blocks(kernels, work, blocks(logits.shape, kernels.BLOCK_VALUES))) / len(labels)


def softmax_over_first_axis(kernels: ModuleType, logits: np.ndarray, to_bytes: bool) -> np.ndarray:
    flat = logits.reshape(len(logits), -1)
    result = scratch(flat.shape, np.uint8 if to_bytes else flat.dtype, "volume")
    kernel = kernels.softmax_bytes if to_bytes else kernels.softmax
    for columns in blocks(flat.T.shape, kernels.BLOCK_VALUES):
        result[:, columns] = kernel(flat[:, columns], 0)
    return result.reshape(logits.shape)


def loss(kernels: ModuleType, logits_path: str, labels_path: str) -> float:
    labels = mapped(labels_path)
    if logits_path.endswith(".npy"):
        return mean_loss(kernels, mapped(logits_path), labels)
    chunks = Chunks(logits_path)

    def work(index: int) -> float:
        band = scratch(chunks.chunk, chunks.dtype, "chunk")
        chunks.read_into(band, index, 0)
        return summed_loss(kernels, band, labels[index * len(band) :])

    return sum(on_blocks(kernels, work, chunks.grid[0])) / len(labels)


def backprop(kernels: ModuleType, logits_path: str, labels_path: str, output: str) -> float:
    logits = mapped(logits_path)
    with synced_npy(output, logits, is_direct(kernels)) as write:
        return mean_loss_with_gradient(kernels, logits, mapped(labels_path), write)


def softmax(kernels: ModuleType, logits_path: str, output: str) -> None:
    logits = mapped(logits_path)
    with synced_npy(output, logits, is_direct(kernels)) as write:
        runs = blocks(logits.shape, kernels.BLOCK_VALUES)
        on_blocks(kernels, lambda rows: write(rows, kernels.softmax(logits[rows], 1)), runs)


def volume(kernels: ModuleType, logits_path: str, output: str, to_bytes: bool = False) -> None:
    """Softmax over the first axis of a Zarr array with one class per chunk."""
    chunks = Chunks(logits_path)

    def work(position: tuple[int, ...]) -> None:
        logits = scratch((chunks.shape[0], *chunks.chunk[1:]), chunks.dtype, "chunk")
        for class_, plane in enumerate(logits):
            chunks.read_into(plane, class_, *position)
        for class_, plane in enumerate(softmax_over_first_axis(kernels, logits, to_bytes)):
            write_file(Path(output, "c", *map(str, (class_, *position))), plane)

    on_blocks(kernels, work, product(*chunks.grid[1:]))
    retyped = {"data_type": "uint8", "fill_value": 0} if to_bytes else {}
    Path(output, "zarr.json").write_text(json.dumps(chunks.metadata | retyped))
    os.sync()


def volume_bytes(kernels: ModuleType, logits_path: str, output: str) -> None:
    volume(kernels, logits_path, output, to_bytes=True)
