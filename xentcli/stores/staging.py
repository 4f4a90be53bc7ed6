"""Where an output is written until it is whole, and how it then takes its place."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from xentcli.errors import XentError
from xentcli.stores.durable import MOST_FSYNCS, exchange, sync
from xentcli.stores.paths import ancestors, is_url
from xentcli.stores.protocol import Output
from xentcli.stores.scratch import Lock, clear_scratch, displaced, move_back, scratch_folder


class Staging(ABC):
    """An attempt is named `<job>-<suffix>`; each `--resume` of a job is another attempt."""

    def __init__(self, path: str, output: Output, in_place: bool = False) -> None:
        self.path, self.output, self.in_place = path, output, in_place

    def check(self, overwrite: bool) -> None:
        """Refuse to replace what may not be replaced."""
        if self.in_place or not self._occupied():
            return
        if reason := self._obstacle():
            raise XentError(
                f"{self.output.name} exists and is never overwritten: {reason}; choose another path"
            )
        if not overwrite and self._holds_tensor():
            raise XentError(f"{self.output.name} exists; add --overwrite to replace it")

    @abstractmethod
    def _occupied(self) -> bool: ...

    def _obstacle(self) -> str | None:
        return self.output.obstacle(self.path)

    def _holds_tensor(self) -> bool:
        return True

    def lock(self) -> None:  # noqa: B027
        pass

    def unlock(self) -> None:  # noqa: B027
        pass

    def remove_empty_parents(self) -> None:  # noqa: B027
        """Those that `lock` made."""

    def sync_all(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def begin(self, attempt: str) -> None:
        """Discard any leftovers and create the output anew."""

    @abstractmethod
    def adopt(self, job: str, attempt: str, mark: int | None = None) -> bool:
        """Take over what an earlier attempt at the job has written, or sealed, if it is still there."""

    @abstractmethod
    def seal(self) -> int:
        """Complete the staged output, durably. Returns the mark by which `is_published` knows it."""

    @abstractmethod
    def is_published(self, mark: int) -> bool: ...

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self, published: bool) -> None: ...


class LocalStaging(Staging):
    def __init__(self, path: str, output: Output, in_place: bool = False) -> None:
        super().__init__(path, output, in_place)
        self.scratch, self._lock = scratch_folder(path), Lock(path)
        self._made: list[str] = []

    def _occupied(self) -> bool:
        return os.path.lexists(self.path)

    def _obstacle(self) -> str | None:
        if not os.path.isdir(self.path):
            if self.output.is_folder and os.path.exists(self.path):
                return "it is a file, not a tensor's folder"
            return (
                None if os.path.isfile(self.path) or os.path.islink(self.path) else "it is not a regular file"
            )
        if not self.output.is_folder:
            return "it is a folder"
        return super()._obstacle() if os.listdir(self.path) else None

    def lock(self) -> None:
        self._made = [folder for folder in ancestors(self.path) if not os.path.lexists(folder)]
        if self._made:
            os.makedirs(self._made[0], exist_ok=True)
        if not self._lock.acquire():
            raise XentError(
                f"{self.output.name} is being written by another job; wait for it, or choose another path"
            )
        move_back(self.path)

    def unlock(self) -> None:
        self._lock.release()

    def remove_empty_parents(self) -> None:
        for folder in self._made:
            with suppress(OSError):
                os.rmdir(folder)

    def _place(self, attempt: str) -> str:
        self.output.place.root = os.path.join(self.scratch, attempt)
        return self.output.place.root

    def begin(self, attempt: str) -> None:
        self.discard(published=False)
        # Until it gets their permissions, a copy of private params must be private too.
        os.mkdir(self.scratch, 0o700 if self.in_place else 0o777)
        self._place(attempt)
        self.output.create()

    def adopt(self, job: str, attempt: str, mark: int | None = None) -> bool:
        names = os.listdir(self.scratch) if os.path.isdir(self.scratch) else []
        found = next((name for name in names if name.startswith(f"{job}-")), None)
        if found:
            # Dask tasks that outlived their client then find their folder gone.
            os.rename(os.path.join(self.scratch, found), self._place(attempt))
        # After an exchange it is the old content that has the staged name.
        return bool(found) and (mark is None or mark == os.lstat(self._place(attempt)).st_ino)

    def _entries(self) -> Iterator[str]:
        """Children before their folders."""
        root = self.output.place.root
        for top, folders, files in os.walk(root, topdown=False):
            yield from (os.path.join(top, entry) for entry in files + folders)
        yield root

    def sync_all(self) -> None:
        # A longer list would make no difference: the whole file system is then synced.
        some = list(islice(self._entries(), MOST_FSYNCS + 1))
        sync({*some, self.scratch, *map(os.path.dirname, (self.path, *self._made))})

    def seal(self) -> int:
        self.output.seal()
        if self.in_place:
            for entry in self._entries():
                old = self.path + entry.removeprefix(self.output.place.root)
                with suppress(FileNotFoundError):
                    status = os.stat(old)
                    with suppress(PermissionError):
                        os.chown(entry, status.st_uid, status.st_gid)
                    shutil.copymode(old, entry)
        self.sync_all()
        return os.lstat(self.output.place.root).st_ino

    def is_published(self, mark: int) -> bool:
        return os.path.lexists(self.path) and os.lstat(self.path).st_ino == mark

    def publish(self) -> None:
        staged = self.output.place.root
        if not (self.output.is_folder and os.path.lexists(self.path)):
            os.replace(staged, self.path)
        elif not exchange(staged, self.path):
            os.rename(self.path, displaced(self.path))
            try:
                os.rename(staged, self.path)
            finally:
                move_back(self.path)
        sync([os.path.dirname(self.path)])

    def discard(self, published: bool) -> None:
        clear_scratch(self.path)


def open_staging(path: str, output: Output, in_place: bool = False) -> Staging:
    if is_url(path):
        from xentcli.stores.remote_staging import RemoteStaging

        return RemoteStaging(path, output)
    return LocalStaging(path, output, in_place)
