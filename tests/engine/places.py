"""Unusual file systems for one of the launcher's children. Nothing here outlives that process."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat

from xentcli.stores.io.filesystems import libc

NOT_ALLOWED = 77
CLONE_NEWNS, CLONE_NEWUSER, MS_BIND = 0x20000, 0x10000000, 0x1000
FUSE_MAGIC = 0x65735546


def mount_privately(mounts):
    """Each is a source, a target, a type (None to bind) and options, in a namespace of this process's own."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    try:
        if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS):
            raise OSError
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        for mount in mounts:
            source, target, kind, options = (part and part.encode() for part in mount)
            if libc.mount(source, target, kind, ctypes.c_ulong(0 if kind else MS_BIND), options):
                raise OSError
    except OSError:
        os._exit(NOT_ALLOWED)


def refusing(owner, name, code, when=lambda *arguments: True):
    original = getattr(owner, name)

    def call(*arguments, **keywords):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return original(*arguments, **keywords)

    setattr(owner, name, call)


def imitate_fuse(lacking):
    """The system calls answer as a FUSE mount with direct_io does. `lacking` names what else it has not."""

    def statfs(path, status):
        status[0] = FUSE_MAGIC
        return 0

    libc.statfs = statfs
    libc.renameat2 = lambda *arguments: (ctypes.set_errno(errno.EINVAL), -1)[1]
    refusing(mmap, "mmap", errno.ENODEV)
    refusing(os, "fsync", errno.EINVAL, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode))
    for name in ("chmod", "chown", "link"):
        refusing(os, name, errno.EPERM)
    pread = os.pread
    os.pread = lambda descriptor, size, offset: pread(descriptor, min(size, 128 << 10), offset)
    if "flock" in lacking:
        refusing(fcntl, "flock", errno.ENOSYS)
    if "folder rename" in lacking:
        refusing(os, "rename", errno.ENOTSUP, lambda source, _: os.path.isdir(source))


def truncate_once_mapped(path):
    original = mmap.mmap

    def call(descriptor, *arguments, **keywords):
        pages = original(descriptor, *arguments, **keywords)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            os.truncate(path, 1000)
        return pages

    mmap.mmap = call
