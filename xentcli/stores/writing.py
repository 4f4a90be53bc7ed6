"""Writing bulk data at the disk's own speed.

Long runs bypass the page cache: that saves a copy, evicts no input, and leaves the final sync
nothing to wait for. O_DIRECT takes whole pages from page-aligned memory, so the ends of a run go
through the cache, and buffers are placed at the same offset in a page as their bytes in the file.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack

from xentcli.dtypes import Array
from xentcli.stores.durable import opened, start_writeback, write_all
from xentcli.stores.protocol import PAGE, Buffers

LEAST_DIRECT_RUN = 512 << 10
# A smaller tensor may as well stay in the cache, for the next job to read.
LEAST_DIRECT_TENSOR = 32 << 20


def _write_direct(descriptor: int, data: Array, offset: int, buffers: Buffers) -> bool:
    try:
        with buffers.waiting():
            write_all(descriptor, data, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _open_direct(path: str, stack: ExitStack) -> int | None:
    try:
        return (
            stack.enter_context(opened(path, os.O_WRONLY | os.O_DIRECT)) if hasattr(os, "O_DIRECT") else None
        )
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def write_runs(
    path: str, descriptor: int, runs: Iterable[tuple[int, Array]], large: bool, buffers: Buffers
) -> None:
    """Each run is an offset and its bytes. `large` is true of the tensor."""
    with ExitStack() as stack:
        direct = None
        for offset, data in runs:
            if large and len(data) >= LEAST_DIRECT_RUN and (data.ctypes.data - offset) % PAGE == 0:
                direct = _open_direct(path, stack) if direct is None else direct
                head = -offset % PAGE
                tail = len(data) - (len(data) - head) % PAGE
                if direct is not None and _write_direct(direct, data[head:tail], offset + head, buffers):
                    write_all(descriptor, data[:head], offset)
                    write_all(descriptor, data[tail:], offset + tail)
                    continue
            write_all(descriptor, data, offset)
            start_writeback(descriptor, offset, len(data))
