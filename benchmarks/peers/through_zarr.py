"""The NumPy kernels behind zarr-python, driven by threads or by dask.array."""

import os
from itertools import product

import numpy as np
import zarr

from peers import with_numpy
from peers.streaming import in_threads, slices, softmax_over_first_axis, summed_loss


def create_like(source: zarr.Array, path: str) -> zarr.Array:
    layout = {"shape": source.shape, "chunks": source.chunks, "dtype": source.dtype, "compressors": None}
    return zarr.create_array(path, **layout, config={"write_empty_chunks": True})


def loss_by_zarr_python(logits_path: str, labels_path: str) -> float:
    logits, labels = zarr.open_array(logits_path, mode="r"), np.load(labels_path)
    bands = slices(len(labels), logits.chunks[0])
    return sum(in_threads(lambda rows: summed_loss(with_numpy, logits[rows], labels[rows]), bands)) / len(
        labels
    )


def volume_by_zarr_python(logits_path: str, output: str) -> None:
    logits = zarr.open_array(logits_path, mode="r")
    result = create_like(logits, output)

    def work(region: tuple[slice, ...]) -> None:
        result[:, *region] = softmax_over_first_axis(with_numpy, logits[:, *region])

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


def volume_by_dask(logits_path: str, output: str) -> None:
    import dask.array as da

    source = zarr.open_array(logits_path, mode="r")
    logits = da.from_zarr(source, chunks=(-1, *source.chunks[1:]))
    result = logits.map_blocks(lambda block: softmax_over_first_axis(with_numpy, block).copy(), meta=logits)
    da.store(result, create_like(source, output), lock=False)
    os.sync()
