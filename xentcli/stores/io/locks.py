"""Keeping two jobs from writing one local output."""

import errno
import fcntl
import os
import resource
from contextlib import suppress
from typing import TypeAlias

from xentcli.errors import XentError
from xentcli.stores.io.durable import opened, remove_file
from xentcli.stores.io.filesystems import if_supported
from xentcli.stores.paths import ancestors, beside

# Maps a device to the job's first lock file there, to which its further locks are linked. The key "lease" has
# the content of its first lease on an object store.
SharedLocks: TypeAlias = dict[int | str, str]


class Lock:
    """An flock, which ends with its process. It is on a sibling file, since publishing replaces the path.

    An flock belongs to a file and not to its name. So a job's many locks are hard links to one file
    where they can be, and take one descriptor between them.
    """

    def __init__(self, path: str) -> None:
        self.path = beside(path, "xent-lock")
        self.held = False
        # None if it is held through another lock's descriptor.
        self.descriptor: int | None = None
        # The folders that `acquire` made for the lock, nearest first.
        self.made_parents: list[str] = []

    def acquire(self, shared: SharedLocks | None = None) -> bool:
        """Returns False if another job holds it. Release `shared` locks in reverse order."""
        self.made_parents = [folder for folder in ancestors(self.path) if not os.path.lexists(folder)]
        if self.made_parents:
            os.makedirs(self.made_parents[0], exist_ok=True)
        # Remove a killed job's lock file rather than reuse it: it may be linked to other outputs' locks.
        if os.path.lexists(self.path) and not self._take(keep=False):
            return False
        shared, device = {} if shared is None else shared, os.stat(os.path.dirname(self.path)).st_dev
        self.held = device in shared and self._link_to(shared[device])
        if not self.held and self._take(keep=True):
            shared[device] = self.path
        return self.held

    def _take(self, keep: bool) -> bool:
        """Locks the file, and keeps or removes it. Returns False if another job holds it."""
        while True:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            # Without hard links, each output of a pattern takes a descriptor, so raise the limit.
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if descriptor > soft // 2:
                with suppress(ValueError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
            try:
                if not _flock(descriptor, self.path):
                    return False
                # The last holder may have removed the file that we opened.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                        if keep:
                            self.descriptor, self.held = descriptor, True
                        else:
                            os.unlink(self.path)
                        return True
            finally:
                if self.descriptor is None:
                    os.close(descriptor)

    def _link_to(self, held: str) -> bool:
        try:
            os.link(held, self.path)
        except OSError:
            return False
        # Some FUSE daemons give each name of a file a lock of its own.
        with opened(self.path, os.O_RDWR) as descriptor:
            if not _flock(descriptor, self.path):
                return True
            os.unlink(self.path)
        return False

    def release(self) -> None:
        if self.held:
            remove_file(self.path)
            if self.descriptor is not None:
                os.close(self.descriptor)
            self.descriptor, self.held = None, False

    def remove_empty_parents(self) -> None:
        for folder in self.made_parents:
            with suppress(OSError):
                os.rmdir(folder)


def _flock(descriptor: int, path: str) -> bool:
    """Returns False if the lock is held through another descriptor."""
    with if_supported(errno.ENOLCK):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
    raise XentError(
        f"{os.path.dirname(path)} is on a file system without flock, so nothing would keep a second "
        "job out; mount it with locks, or write somewhere else"
    )
