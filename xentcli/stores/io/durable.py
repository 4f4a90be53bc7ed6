"""System calls that get bytes onto the disk and swap them into place."""

import ctypes
import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
AT_FDCWD, RENAME_EXCHANGE, SYNC_FILE_RANGE_WRITE = -100, 2, 2
LEAST_WRITEBACK = 128 << 10
# Past this many files one syncfs is much quicker, though it flushes other programs' data too.
MOST_FSYNCS = 16
HAS_SYNCFS = hasattr(_libc, "syncfs")


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def reserve(descriptor: int, size: int) -> None:
    """A full disk then shows before the work, and direct writes need not take turns to allocate."""
    # Not posix_fallocate, which writes to every block where the file system cannot do this.
    if hasattr(_libc, "fallocate") and _libc.fallocate(
        descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)
    ):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT):
            # It keeps what it got, which is all that the disk had.
            os.ftruncate(descriptor, 0)
            raise OSError(code, os.strerror(code))


def write_all(descriptor: int, data: Any, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Lets the disk work while we compute, in place of all at the final sync."""
    if size >= LEAST_WRITEBACK and hasattr(_libc, "sync_file_range"):
        _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), SYNC_FILE_RANGE_WRITE)


def sync(paths: Collection[str]) -> None:
    """Flush these files and folders."""
    at_once = len(paths) > MOST_FSYNCS and HAS_SYNCFS
    if at_once:
        folders = {os.path.dirname(path) for path in paths}
        paths = {os.stat(folder).st_dev: folder for folder in folders}.values()
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if not at_once:
                os.fsync(descriptor)
            elif _libc.syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        finally:
            os.close(descriptor)


def replace_file(path: str, data: bytes, synced: bool = True) -> None:
    """Write a small file so that it is never seen in part."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name.lstrip('.')}.draft")
    try:
        with open(draft, "wb") as file:
            file.write(data)
        if synced:
            sync([draft])
        os.replace(draft, path)
    except BaseException:
        remove_file(draft)
        raise
    if synced:
        sync([folder])


def remove_file(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    if not hasattr(_libc, "renameat2"):
        return False
    if _libc.renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), second)
