"""What a local file system lacks, and whether a job then works another way or is refused.

| It lacks                          | A job                                              |
|-----------------------------------|----------------------------------------------------|
| mapping, or direct writes         | copies through the page cache                      |
| a `syncfs` that reaches storage   | syncs file by file                                 |
| fsync (often of folders), modes   | goes without                                       |
| parallel writes to a file (tmpfs) | writes through mappings                            |
| an exchange of two folders        | moves the old one aside first                      |
| stable inodes and change times    | watches its inputs by sizes, times and samples     |
| `flock`, or renaming what it must | is refused before any work                         |
"""

import ctypes
import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xentcli.stores.paths import beside, contains

libc = ctypes.CDLL(None, use_errno=True)

# The keys are Linux's statfs types. FUSE is left out, since its behaviour depends on the daemon.
KERNEL_FILE_SYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
    0x6969: "nfs",
}
# File systems use any of these errors for a call that they do not support.
UNSUPPORTED = {errno.EINVAL, errno.ENODEV, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}


def call_libc(function: str, *arguments: object, path: str | None = None) -> None:
    """Makes a system call that Python lacks. If libc lacks it too, it fails with ENOSYS."""
    if not hasattr(libc, function):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if getattr(libc, function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def kind(path: str) -> str | None:
    """The file system's name, if it is one whose `syncfs`, inodes and change times can be relied on."""
    # The type is the first field of struct statfs. This buffer is larger than the struct.
    status = (ctypes.c_ulong * 32)()
    if sys.platform != "linux" or libc.statfs(os.fsencode(path), status):
        return None
    return KERNEL_FILE_SYSTEMS.get(status[0] & 0xFFFFFFFF)


def is_dependable(path: str) -> bool:
    return kind(path) is not None


@contextmanager
def if_supported(*also: int) -> Iterator[None]:
    """Skips the rest of its block if a call is unsupported. `also` has more errors that mean that."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED and error.errno not in also:
            raise


def _mount_points() -> list[str]:
    """Lists mount points, including the bind mounts that `os.path.ismount` misses."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            escaped = [line.split()[4] for line in file]
    except OSError:
        return []
    return [os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), each)) for each in escaped]


def why_irreplaceable(path: str) -> str | None:
    """Returns why a rename cannot replace the path, with a remedy, or None. This writes nothing."""
    if os.path.islink(path):
        return None
    mounted = [point for point in _mount_points() if contains(path, point)]
    if path in mounted or os.path.ismount(path):
        return "it is a mount point; mount the folder above it, or write to another path"
    if mounted:
        return f"{mounted[0]} is mounted inside it; unmount that, or write to another path"
    # Moving a folder rewrites its entry for "..".
    if os.path.isdir(path) and not os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK):
        return "it is a read-only folder, which cannot be moved; make it writable, or write to another path"
    return None


def why_no_folder_rename(path: str) -> str | None:
    """Tries the renames that will publish a folder at the path. Returns why they fail, or None."""
    system = kind(os.path.dirname(path))
    if system not in (None, "overlay"):
        return None
    probe = beside(path, "xent-probe")
    first, second = os.path.join(probe, "first"), os.path.join(probe, "second")
    try:
        os.makedirs(first, exist_ok=True)
        if system is None:
            with if_supported(errno.EXDEV, errno.EPERM):
                os.rename(first, second)
                return None
            return "its file system cannot rename folders; write to another one, or to an s3:// address"
        return _why_pinned(path, probe)
    finally:
        for folder in (first, second, probe):
            with suppress(OSError):
                os.rmdir(folder)


def _why_pinned(path: str, occupied: str) -> str | None:
    """Probes with a rename onto a non-empty folder. It always fails, but with EXDEV in an image's layer."""
    try:
        os.rename(path, occupied)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return (
                "it is a folder of the container's image, which overlayfs cannot rename; "
                "work on a copy of it, or write to another path"
            )
    return None
