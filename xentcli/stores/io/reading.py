"""Reading a segment of bytes from a local file, by mapping or by copying it."""

import mmap
import os
from math import prod

from xentcli.dtypes import Array, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape
from xentcli.stores.io.faults import job_faults, map_file

# Below this a mapping costs more than the copy that it saves.
LEAST_MAPPED = 256 << 10


def mapped(descriptor: int, offset: int, shape: Shape, dtype: DType, name: str) -> Array | None:
    """Returns None if the file cannot be mapped. Mapped pages count as resident, so map one box at a time."""
    size = prod(shape) * dtype.itemsize
    data = map_file(descriptor, offset, size, mmap.ACCESS_READ, name, job_faults.get())
    return None if data is None else data.view(dtype).reshape(shape)


def read_all(descriptor: int, out: Array, offset: int, name: str) -> None:
    """Fills `out`, an array of bytes."""
    while len(out):
        count = os.preadv(descriptor, [out], offset)
        if not count:
            raise BadInputError(f"{name} was cut short while it was being read; wait until it is complete")
        out, offset = out[count:], offset + count


def read_bytes(descriptor: int, size: int, offset: int = 0) -> bytes:
    """Gives fewer bytes only if the file ends. On FUSE a single read may give fewer for no reason."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data
