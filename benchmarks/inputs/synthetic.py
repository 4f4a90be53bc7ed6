"""Seeded random inputs: short rows, a volume and parameters."""

from pathlib import Path

import ml_dtypes
import numpy as np
import zarr
from harness.files import Input, Scale, stored

SHORT_ROWS, SHORT_CLASSES = 20_000_000, 10


def normal(shape: int | tuple[int, ...], deviation: float, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    values *= deviation
    return values


@stored("short_logits.npy")
def short_logits(path: Path, scale: Scale) -> None:
    np.save(path, normal((scale.of(SHORT_ROWS), SHORT_CLASSES), 3, seed=0))


@stored("short_labels.npy")
def short_labels(path: Path, scale: Scale) -> None:
    np.save(path, np.random.default_rng(1).integers(SHORT_CLASSES, size=scale.of(SHORT_ROWS)))


@stored("volume.zarr")
def volume(path: Path, scale: Scale) -> None:
    depth = scale.of(256)
    values = normal((4, depth, 512, 512), 3, seed=2).astype(np.float16)
    zarr.create_array(path, data=values, chunks=(1, min(64, depth), 128, 128), compressors=None)


@stored("volume_labels.zarr")
def volume_labels(path: Path, scale: Scale) -> None:
    """The volume's argmax, but random in a fifth of the voxels. Neighbours differ, which is the slow case."""
    logits, random = zarr.open_array(volume(scale), mode="r"), np.random.default_rng(7)
    labels = logits[...].argmax(axis=0).astype(np.uint8)
    noise = random.integers(20, size=labels.shape, dtype=np.uint8)
    zarr.create_array(
        path, data=np.where(noise < 4, noise, labels), chunks=logits.chunks[1:], compressors=None
    )


def gigabyte(name: str, dtype: type, seed: int) -> Input:
    @stored(name)
    def write(path: Path, scale: Scale) -> None:
        np.save(path, normal(scale.of(10**9) // np.dtype(dtype).itemsize, 1, seed).astype(dtype))

    return write


params_float32 = gigabyte("params_float32.npy", np.float32, seed=3)
update_float32 = gigabyte("update_float32.npy", np.float32, seed=4)
params_bfloat16 = gigabyte("params_bfloat16.npy", ml_dtypes.bfloat16, seed=5)
update_bfloat16 = gigabyte("update_bfloat16.npy", ml_dtypes.bfloat16, seed=6)
