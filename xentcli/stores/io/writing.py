"""Writing bulk data at the disk's own speed.

Long segments bypass the page cache, unless a trial finds the cache faster. That saves a copy, evicts no
input, and leaves the final sync nothing to wait for. O_DIRECT takes whole pages from page-aligned
memory, so the ends of a segment go through the cache, and buffers are placed at the same offset in a page
as their bytes in the file.
"""

import errno
import mmap
import os
import threading
from collections.abc import Iterable
from ctypes import c_int64
from time import monotonic

from xentcli.dtypes import Array
from xentcli.stores.buffers import PAGE, Buffers, PartialPage
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.faults import map_file
from xentcli.stores.io.filesystems import call_libc, if_supported, kind

LEAST_DIRECT_SEGMENT = 512 << 10
# A smaller tensor may as well stay in the cache, for the next job to read.
LEAST_DIRECT_TENSOR = 32 << 20
LEAST_WRITEBACK = 128 << 10
# Flags of sync_file_range.
START_WRITING, WRITE_AND_WAIT = 2, 7
# Mapped pages count as resident, so a segment is mapped a little at a time.
WINDOW_BYTES = 2 << 20
# Seconds after the first write at which a trial starts to time direct writes, turns to the cache, and ends.
# The cache can be half as fast, so its turn is short, and a short job has none.
TRIAL_MARKS = (0.5, 4, 4.5)
# Seconds after which a trial is repeated, and those of a pause, such as between two jobs, that voids it.
TRIAL_PERIOD, TRIAL_PAUSE = 30, 1
# The cache evicts inputs, and a trial is noisy, so the cache must win clearly.
LEAST_GAIN_BY_CACHE = 1.15


class WriteTrial:
    """Finds out whether a job gets its bytes onto one file system faster directly or through the cache.

    It times the job's own writes, so it sees their threads and the work between them, and adds none.
    """

    def __init__(self) -> None:
        self._changing = threading.Lock()
        self._first_write = self._last_write = monotonic()
        self._written, self._passed, self._uses_cache = 0, 0, False
        # Maps the bytes written at each mark to the time when that write reached the disk.
        self._times: dict[int, float] = {}

    @property
    def is_stale(self) -> bool:
        return monotonic() > min(self._first_write + TRIAL_PERIOD, self._last_write + TRIAL_PAUSE)

    def begin(self, size: int) -> tuple[bool, int]:
        """Returns whether this write uses the cache, and a mark for `reach` once it is on disk, or 0."""
        with self._changing:
            self._written, self._last_write, uses_cache = self._written + size, monotonic(), self._uses_cache
            seconds = self._last_write - self._first_write
            if self._passed == len(TRIAL_MARKS) or seconds < TRIAL_MARKS[self._passed]:
                return uses_cache, 0
            self._passed += 1
            self._uses_cache = self._passed > 1
            return uses_cache, self._written

    def reach(self, written: int) -> None:
        with self._changing:
            self._times[written] = monotonic()
            if len(self._times) == len(TRIAL_MARKS):
                (start, started), (turn, turned), (end, ended) = sorted(self._times.items())
                direct, cached = (turned - started) / (turn - start), (ended - turned) / (end - turn)
                self._uses_cache = cached * LEAST_GAIN_BY_CACHE < direct


# The latest trial on each file system, by its device number.
_trials: dict[int, WriteTrial] = {}
_writing_to_tmpfs = threading.Lock()


def write_all(descriptor: int, data: Array | bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def _write_back(descriptor: int, offset: int, size: int, flags: int) -> None:
    # An error that this call reports is not reported again by the final sync, so it must be raised.
    with if_supported(errno.EPERM):
        call_libc("sync_file_range", descriptor, c_int64(offset), c_int64(size), flags)


def _write_cached(descriptor: int, data: Array, offset: int) -> None:
    """Starts the writeback at once, so that the disk works while we compute, not at the final sync."""
    write_all(descriptor, data, offset)
    if len(data) >= LEAST_WRITEBACK:
        _write_back(descriptor, offset, len(data), START_WRITING)


def _write_direct(path: str, data: Array, offset: int, buffers: Buffers) -> bool:
    """Returns False if the system or the file system has no direct writes."""
    if hasattr(os, "O_DIRECT"):
        with if_supported(), opened(path, os.O_WRONLY | os.O_DIRECT) as descriptor, buffers.waiting():
            write_all(descriptor, data, offset)
            return True
    return False


def _write_long_segment(
    path: str, descriptor: int, data: Array, offset: int, buffers: Buffers
) -> list[PartialPage]:
    device = os.fstat(descriptor).st_dev
    if device not in _trials or _trials[device].is_stale:
        _trials[device] = WriteTrial()
    trial, partial_pages = _trials[device], []
    uses_cache, mark = trial.begin(len(data))
    head = -offset % PAGE
    tail = len(data) - (len(data) - head) % PAGE
    if not uses_cache and _write_direct(path, data[head:tail], offset + head, buffers):
        pieces = ((offset, data[:head]), (offset + tail, data[tail:]))
        partial_pages = [PartialPage(path, start, piece.tobytes()) for start, piece in pieces if len(piece)]
    else:
        _write_cached(descriptor, data, offset)
    if mark:
        with buffers.waiting():
            _write_back(descriptor, offset, len(data), WRITE_AND_WAIT)
        trial.reach(mark)
    return partial_pages


def write_mapped(path: str, data: Array, offset: int) -> bool:
    """Returns False on failure, as on a full tmpfs. An ordinary write then works, or says why not."""
    faults: list[str] = []
    try:
        with opened(path, os.O_RDWR) as descriptor:
            for start in range(0, len(data), WINDOW_BYTES):
                piece = data[start : start + WINDOW_BYTES]
                window = map_file(descriptor, offset + start, len(piece), mmap.ACCESS_WRITE, path, faults)
                if window is None:
                    return False
                window[...] = piece
                # Unmap now, which records any fault in `faults`.
                del window
    except OSError:
        return False
    return not faults


def _write_to_tmpfs(path: str, descriptor: int, data: Array, offset: int) -> None:
    """Lets one thread use `write`, while the others write through mappings.

    `write` is faster, but holds the file's lock while it fills pages, which on tmpfs is all the work.
    """
    if _writing_to_tmpfs.acquire(blocking=False):
        try:
            write_all(descriptor, data, offset)
        finally:
            _writing_to_tmpfs.release()
    elif not write_mapped(path, data, offset):
        write_all(descriptor, data, offset)


def write_segments(
    path: str, descriptor: int, segments: Iterable[tuple[int, Array]], large: bool, buffers: Buffers
) -> list[PartialPage]:
    """Writes `(offset, bytes)` pairs, and returns the partial pages left. `large` describes the tensor."""
    partial_pages = []
    # Only a large flat file has several writers. A chunk's file is still empty here.
    shares_tmpfs = large and kind(path) == "tmpfs" and os.fstat(descriptor).st_size >= LEAST_DIRECT_TENSOR
    for offset, data in segments:
        if shares_tmpfs and len(data) >= LEAST_DIRECT_SEGMENT:
            _write_to_tmpfs(path, descriptor, data, offset)
        elif large and len(data) >= LEAST_DIRECT_SEGMENT and (data.ctypes.data - offset) % PAGE == 0:
            partial_pages += _write_long_segment(path, descriptor, data, offset, buffers)
        else:
            _write_cached(descriptor, data, offset)
    return partial_pages


def write_partial_pages(partial_pages: Iterable[PartialPage]) -> None:
    """Call this for many blocks at once, since a cached write stalls all direct writes to its file."""
    for page in partial_pages:
        with named_failure(page.path), opened(page.path, os.O_WRONLY) as descriptor:
            write_all(descriptor, page.data, page.offset)


def create_file(path: str, header: bytes, data_bytes: int) -> None:
    """Reserves the space, so that a full disk shows before the work, and direct writes need not allocate."""
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(size := len(header) + data_bytes)
        if kind(path) == "tmpfs":
            # There `fallocate` would fill every page on one core. An unlimited tmpfs reports no blocks.
            space = os.fstatvfs(file.fileno())
            if space.f_blocks and space.f_bavail * space.f_frsize < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return
        try:
            # Not posix_fallocate, which writes to every block where the file system cannot do this.
            call_libc("fallocate", file.fileno(), 0, c_int64(0), c_int64(size))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                # A failed call keeps the blocks that it got, which leaves the disk full.
                file.truncate(0)
                raise
