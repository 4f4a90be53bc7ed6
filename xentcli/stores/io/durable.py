"""System calls that get bytes onto the disk and swap them into place."""

import ctypes
import fcntl
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from xentcli.stores.io.filesystems import if_supported, is_dependable, libc
from xentcli.stores.io.permissions import copy_permissions
from xentcli.stores.paths import beside

AT_FDCWD, RENAME_EXCHANGE = -100, 2
# Past this many files one syncfs is much quicker, though it flushes other programs' data too.
MOST_FSYNCS = 16
FSYNC_THREADS = 16


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _last_error(path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def sync(paths: Collection[str]) -> None:
    """Returns once these files and folders would survive a power cut."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    by_device: dict[int, list[str]] = defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    for folder, inside in by_folder.items():
        by_device[os.stat(folder).st_dev] += inside
    for group in by_device.values():
        _sync_on_one_device(group)


def _sync_on_one_device(paths: list[str]) -> None:
    if len(paths) <= MOST_FSYNCS:
        for path in paths:
            _fsync(path)
    elif is_dependable(paths[0]):
        with opened(paths[0]) as descriptor:
            if libc.syncfs(descriptor):
                raise _last_error(paths[0])
    else:
        from concurrent.futures import ThreadPoolExecutor

        shares = (paths[first::FSYNC_THREADS] for first in range(FSYNC_THREADS))
        with ThreadPoolExecutor(FSYNC_THREADS) as pool:
            list(pool.map(lambda share: list(map(_fsync, share)), shares))
    # On macOS fsync stops at the drive's cache. This empties that cache, of all files at once.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with opened(paths[0]) as descriptor, if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _fsync(path: str) -> None:
    with opened(path) as descriptor, if_supported():
        os.fsync(descriptor)


def draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return beside(os.path.join(folder, name.lstrip(".")), "draft")


def replace_file(path: str, pieces: Iterable[bytes], synced: bool = True, private: bool = False) -> None:
    """Write a file so that it is never seen in part. Unless `private`, it keeps its permissions."""
    draft, inherits = draft_of(path), not private and os.path.exists(path)
    mode = 0o600 if private or inherits else 0o666
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
        if inherits:
            copy_permissions(path, draft)
        if synced:
            sync([draft])
        os.replace(draft, path)
    except BaseException:
        remove_file(draft)
        raise
    if synced:
        sync([os.path.dirname(path)])


def remove_file(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    if hasattr(libc, "renameat2"):
        with if_supported():
            if libc.renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE):
                raise _last_error(second)
            return True
    return False
