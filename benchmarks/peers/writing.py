"""Synced output, through the page cache or past it. Which is faster depends on the machine."""

import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
HAS_DIRECT = hasattr(os, "O_DIRECT")
_held = threading.local()


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_cached(descriptor: int, data: np.ndarray, offset: int) -> None:
    os.pwrite(descriptor, data, offset)
    if hasattr(os, "posix_fadvise"):
        # On Linux this starts the write-back, so the disk works while the next block is computed.
        os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def page_aligned(data: np.ndarray) -> np.ndarray:
    """The data itself, or a copy in this thread's buffer."""
    if data.ctypes.data % PAGE == 0:
        return data
    if len(getattr(_held, "buffer", ())) < len(data) + HUGE_PAGE:
        # At this size NumPy asks for huge pages, which a disk takes much faster.
        _held.buffer = np.empty(len(data) + 2 * HUGE_PAGE, np.uint8)
    aligned = _held.buffer[-_held.buffer.ctypes.data % HUGE_PAGE :][: len(data)]
    aligned[:] = data
    return aligned


def write_direct(cached: int, direct: int, data: np.ndarray, offset: int) -> None:
    """O_DIRECT takes only whole pages, so the two ends go through the cache."""
    head = min(-offset % PAGE, len(data))
    tail = head + (len(data) - head) // PAGE * PAGE
    os.pwrite(direct, page_aligned(data[head:tail]), offset + head)
    os.pwrite(cached, data[:head], offset)
    os.pwrite(cached, data[tail:], offset + tail)


@contextmanager
def synced_file(path: str, size: int, direct: bool) -> Iterator[Callable[[np.ndarray, int], None]]:
    with ExitStack() as stack:
        cached = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        stack.callback(os.close, cached)
        if hasattr(os, "posix_fallocate"):
            # Or each write would have to extend the file, one at a time.
            os.posix_fallocate(cached, 0, size)
        if direct:
            uncached = os.open(path, os.O_WRONLY | os.O_DIRECT)
            stack.callback(os.close, uncached)
            yield lambda values, offset: write_direct(cached, uncached, as_bytes(values), offset)
        else:
            yield lambda values, offset: write_cached(cached, as_bytes(values), offset)
        os.fsync(cached)


@contextmanager
def synced_npy(path: str, like: np.ndarray, direct: bool) -> Iterator[Callable[[slice, np.ndarray], None]]:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(like))
        start = file.tell()
    with synced_file(path, start + like.nbytes, direct) as write:
        yield lambda rows, values: write(values, start + rows.start * like.strides[0])


def write_file(path: Path, values: np.ndarray) -> None:
    """One of many, which the caller syncs together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb", buffering=0) as file:
        write_cached(file.fileno(), as_bytes(values), 0)
