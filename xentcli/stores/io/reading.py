"""Reading a run of bytes from a local file, by mapping or by copying it."""

import mmap
import os
from math import prod

import numpy as np

from xentcli.dtypes import BYTE, Array, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape

# Below this a mapping costs more than the copy that it saves.
LEAST_MAPPED = 256 << 10


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


def mapped(descriptor: int, offset: int, shape: Shape, dtype: DType) -> Array:
    """Mapped pages count as resident, so a mapping covers one block and ends with the array."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    size = skip + prod(shape) * dtype.itemsize
    # No MAP_POPULATE: it would hold the GIL, and the kernel's own faults cost no more.
    pages = mmap.mmap(descriptor, size, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset - skip)
    return np.ndarray(shape, dtype, pages, skip)


def read_all(descriptor: int, out: Array, offset: int, name: str) -> None:
    while len(out):
        count = os.preadv(descriptor, [out], offset)
        if not count:
            raise BadInputError(f"{name} was cut short while it was being read; wait until it is complete")
        out, offset = out[count:], offset + count
