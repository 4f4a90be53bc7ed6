"""The lock and the scratch folder beside a local output."""

import errno
import fcntl
import os
import shutil
from contextlib import suppress

from xentcli.stores.io.durable import remove_file
from xentcli.stores.paths import absolute, ancestors, beside


def scratch_folder(path: str) -> str:
    return beside(path, "xent")


def displaced(path: str) -> str:
    """Where the old folder waits while the new one moves in, if the two cannot be exchanged."""
    return os.path.join(scratch_folder(path), "displaced")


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


def move_back(path: str) -> None:
    """Under the lock: undo a kill between the two renames that stand in for an exchange."""
    if not os.path.lexists(path) and os.path.lexists(displaced(path)):
        os.rename(displaced(path), path)


def restore_displaced(path: str) -> bool:
    """The same for a reader of the path, or of something in it. True if it now exists."""
    for folder in (path, *ancestors(path)):
        if os.path.lexists(displaced(folder)) and (lock := Lock(folder)).acquire():
            try:
                move_back(folder)
            finally:
                lock.release()
    return os.path.exists(path)


def restore_members(folder: str) -> None:
    """The same for a reader that lists a folder, and would quietly go without the displaced member."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(".xent"):
                path = absolute(os.path.join(folder, name[1:].removesuffix(".xent")))
                if not os.path.lexists(path):
                    restore_displaced(path)


def clear_scratch(path: str) -> None:
    scratch = scratch_folder(path)
    if not os.path.isdir(scratch):
        return
    # Renamed first, so that no stray task writes on, and nothing half deleted is ever adopted.
    for name in os.listdir(scratch):
        os.rename(os.path.join(scratch, name), os.path.join(scratch, f"gone-{os.urandom(4).hex()}"))
    try:
        shutil.rmtree(scratch)
    except PermissionError:
        # What was replaced may have had read-only folders.
        for folder, _, _ in os.walk(scratch):
            os.chmod(folder, 0o700)
        shutil.rmtree(scratch)
