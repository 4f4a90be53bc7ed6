"""Keeping two jobs from writing one local output."""

import errno
import fcntl
import os
from contextlib import suppress

from xentcli.stores.io.durable import remove_file
from xentcli.stores.paths import ancestors, beside


class Lock:
    """flock ends with its process but follows an inode through renames, so it is on a sibling."""

    def __init__(self, path: str) -> None:
        self.path = beside(path, "xent-lock")
        self.descriptor: int | None = None
        # Nearest first.
        self.made_parents: list[str] = []

    def acquire(self) -> bool:
        self.made_parents = [folder for folder in ancestors(self.path) if not os.path.lexists(folder)]
        if self.made_parents:
            os.makedirs(self.made_parents[0], exist_ok=True)
        while self.descriptor is None:
            descriptor = _open_lock(self.path)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed the file that we opened.
                if os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                    self.descriptor = descriptor
            except BlockingIOError:
                return False
            except FileNotFoundError:
                pass
            finally:
                if self.descriptor is None:
                    os.close(descriptor)
        return True

    def release(self) -> None:
        if self.descriptor is not None:
            remove_file(self.path)
            os.close(self.descriptor)
            self.descriptor = None

    def remove_empty_parents(self) -> None:
        for folder in self.made_parents:
            with suppress(OSError):
                os.rmdir(folder)


def _open_lock(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        import resource

        # An output pattern holds one lock for each file.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if error.errno != errno.EMFILE or soft == hard:
            raise
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return _open_lock(path)
