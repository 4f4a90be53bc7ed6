"""The NumPy kernels behind zarr-python, driven by threads or by dask.array."""

import os
from functools import partial
from itertools import product

import numpy as np
import zarr

from peers import with_numpy
from peers.streaming import in_threads, slices, softmax_over_first_axis, summed_loss


def create_like(source: zarr.Array, path: str, to_bytes: bool) -> zarr.Array:
    layout = {"shape": source.shape, "chunks": source.chunks, "compressors": None}
    layout["dtype"] = np.uint8 if to_bytes else source.dtype
    return zarr.create_array(path, **layout, config={"write_empty_chunks": True})


def loss_by_zarr_python(logits_path: str, labels_path: str) -> float:
    logits, labels = zarr.open_array(logits_path, mode="r"), np.load(labels_path)
    bands = slices(len(labels), logits.chunks[0])
    return sum(in_threads(lambda rows: summed_loss(with_numpy, logits[rows], labels[rows]), bands)) / len(
        labels
    )


def volume_by_zarr_python(logits_path: str, output: str, to_bytes: bool = False) -> None:
    logits = zarr.open_array(logits_path, mode="r")
    result = create_like(logits, output, to_bytes)

    def work(region: tuple[slice, ...]) -> None:
        result[:, *region] = softmax_over_first_axis(with_numpy, logits[:, *region], to_bytes)

    in_threads(work, product(*map(slices, logits.shape[1:], logits.chunks[1:])))
    os.sync()


def loss_by_dask(logits_path: str, labels_path: str) -> float:
    import dask.array as da

    logits = da.from_zarr(logits_path)
    labels = da.from_array(np.load(labels_path)[:, None], chunks=(logits.chunks[0], 1))

    def work(band: np.ndarray, column: np.ndarray) -> np.ndarray:
        return np.array([[summed_loss(with_numpy, band, column[:, 0])]])

    totals = da.map_blocks(work, logits, labels, chunks=(1, 1), meta=np.empty((0, 0)))
    return float(totals.sum().compute()) / len(labels)


def volume_by_dask(logits_path: str, output: str, to_bytes: bool = False) -> None:
    import dask.array as da

    source = zarr.open_array(logits_path, mode="r")
    logits = da.from_zarr(source, chunks=(-1, *source.chunks[1:]))
    target = create_like(source, output, to_bytes)

    def work(block: np.ndarray) -> np.ndarray:
        return softmax_over_first_axis(with_numpy, block, to_bytes).copy()

    da.store(logits.map_blocks(work, meta=np.empty((0,) * logits.ndim, target.dtype)), target, lock=False)
    os.sync()


volume_bytes_by_zarr_python = partial(volume_by_zarr_python, to_bytes=True)
volume_bytes_by_dask = partial(volume_by_dask, to_bytes=True)
