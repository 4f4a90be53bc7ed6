"""System calls that get bytes onto the disk and swap them into place."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from xentcli.stores.io.filesystems import call_libc, if_supported, is_dependable
from xentcli.stores.io.permissions import copy_permissions
from xentcli.stores.paths import beside

AT_FDCWD, RENAME_EXCHANGE = -100, 2
# Past this many files one syncfs is much quicker, though it flushes other programs' data too.
MOST_FSYNCS = 16
FSYNC_THREADS = 16


class opened:
    """A file descriptor as a context manager. It is a class because that is faster than a generator."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.descriptor = os.open(path, flags, 0o666)

    def __enter__(self) -> int:
        return self.descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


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
            call_libc("syncfs", descriptor, path=paths[0])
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
    """Writes a file atomically. Unless `private`, it keeps the permissions of the one it replaces."""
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
    """Swaps two paths atomically. Returns False if the system or the file system cannot."""
    with if_supported():
        call_libc("renameat2", AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE)
        return True
    return False
