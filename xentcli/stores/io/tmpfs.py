"""Writing one file on tmpfs from many threads.

`write` holds the file's lock while it finds and fills pages, and `fallocate` finds them all on one
core. On a disk that hardly shows, but on tmpfs it is all the work. Page faults take no such lock.
"""

import errno
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from xentcli.dtypes import Array
from xentcli.stores.io.durable import opened
from xentcli.stores.io.faults import map_file

# Mapped pages count as resident, so a run is mapped a little at a time.
WINDOW_BYTES = 2 << 20

_writing = threading.Lock()


def require_room(descriptor: int, size: int) -> None:
    """In place of reserving it. A tmpfs without a limit reports no blocks at all."""
    space = os.fstatvfs(descriptor)
    if space.f_blocks and space.f_bavail * space.f_frsize < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def turn_to_write() -> Iterator[bool]:
    """Whether this thread may call `write`, which is quicker than faults as long as no other does."""
    free = _writing.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            _writing.release()


def write_mapped(path: str, data: Array, offset: int) -> bool:
    """False if that failed, as when the tmpfs is full. An ordinary write then works, or says why not."""
    faults: list[str] = []
    try:
        with opened(path, os.O_RDWR) as descriptor:
            for start in range(0, len(data), WINDOW_BYTES):
                piece = data[start : start + WINDOW_BYTES]
                window = map_file(descriptor, offset + start, len(piece), mmap.ACCESS_WRITE, path, faults)
                if window is None:
                    return False
                window[...] = piece
                # A fault is noted when its mapping ends, at the latest.
                del window
    except OSError:
        return False
    return not faults
