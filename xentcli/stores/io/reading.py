"""Reading a run of bytes from a local file, by mapping or by copying it."""

import mmap
import os
from contextlib import suppress
from math import prod

import numpy as np

from xentcli.dtypes import BYTE, Array, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape
from xentcli.stores.io.faults import guard

# Below this a mapping costs more than the copy that it saves.
LEAST_MAPPED = 256 << 10


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


def mapped(descriptor: int, offset: int, shape: Shape, dtype: DType, name: str) -> Array | None:
    """None if the file cannot be mapped, for any reason: a copying read then works, or says what is wrong.

    Mapped pages count as resident, so a mapping covers one box and ends with the array.
    """
    skip = offset % mmap.ALLOCATIONGRANULARITY
    size = skip + prod(shape) * dtype.itemsize
    with suppress(OSError, ValueError):
        # No MAP_POPULATE: it would hold the GIL, and the kernel's own faults cost no more.
        pages = mmap.mmap(descriptor, size, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset - skip)
        array = np.ndarray(shape, dtype, pages, skip)
        guard(pages, array.ctypes.data - skip, name)
        return array
    return None


def read_all(descriptor: int, out: Array, offset: int, name: str) -> None:
    """Fills `out`, an array of bytes."""
    while len(out):
        count = os.preadv(descriptor, [out], offset)
        if not count:
            raise BadInputError(f"{name} was cut short while it was being read; wait until it is complete")
        out, offset = out[count:], offset + count


def read_bytes(descriptor: int, size: int, offset: int) -> bytes:
    """Short only if the file is. One call may give less than there is, as on FUSE."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data
