"""A local output is written in a scratch folder beside its path, and renamed into place."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from xentcli.errors import XentError
from xentcli.stores.io.durable import MOST_FSYNCS, exchange, sync
from xentcli.stores.io.filesystems import if_supported, is_dependable, why_irreplaceable, why_no_folder_rename
from xentcli.stores.io.locks import Lock, SharedLocks
from xentcli.stores.io.scratch import clear_scratch, displace, move_back, scratch_folder
from xentcli.stores.protocol import Output
from xentcli.stores.publish.marks import has_arrived, is_intact, make_mark
from xentcli.stores.publish.staging import Staging, new_attempt


class LocalStaging(Staging):
    def __init__(self, path: str, output: Output, in_place: bool = False) -> None:
        super().__init__(path, output, in_place)
        self.scratch, self._lock = scratch_folder(path), Lock(path)

    def check(self, overwrite: bool) -> None:
        super().check(overwrite)
        if self._occupied() and (reason := why_irreplaceable(self.path)):
            raise XentError(f"{self.output.name} cannot be replaced: {reason}")

    def rehearse(self) -> None:
        if self.output.is_folder and (reason := why_no_folder_rename(self.path)):
            raise XentError(f"{self.output.name} cannot be put in place: {reason}")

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

    def lock(self, shared: SharedLocks) -> None:
        if not self._lock.acquire(shared):
            raise XentError(
                f"{self.output.name} is being written by another job; wait for it, or choose another path"
            )
        move_back(self.path)

    def unlock(self) -> None:
        self._lock.release()

    def remove_empty_parents(self) -> None:
        self._lock.remove_empty_parents()

    def _place(self, job_id: str) -> str:
        self.output.place.root = os.path.join(self.scratch, new_attempt(job_id))
        return self.output.place.root

    def begin(self, job_id: str) -> None:
        self.discard(published=False)
        # Until it gets their permissions, a copy of private params must be private too.
        os.mkdir(self.scratch, 0o700 if self.in_place else 0o777)
        self._place(job_id)
        self.output.create()

    def adopt(self, job_id: str, mark: str | None = None) -> bool:
        names = os.listdir(self.scratch) if os.path.isdir(self.scratch) else []
        found = next((name for name in names if name.startswith(f"{job_id}-")), None)
        if found is None:
            return False
        # Dask tasks that outlived their client then find their folder gone.
        os.rename(os.path.join(self.scratch, found), staged := self._place(job_id))
        if mark is not None:
            return is_intact(staged, mark, self.in_place)
        if self.in_place:
            # An unfinished `seal` may have made it as read-only as the params are.
            for entry in self._entries():
                if not (mode := os.stat(entry).st_mode) & stat.S_IWUSR:
                    os.chmod(entry, mode | stat.S_IWUSR)
        return True

    def _entries(self) -> Iterator[str]:
        """Children before their folders."""
        root = self.output.place.root
        for top, folders, files in os.walk(root, topdown=False):
            yield from (os.path.join(top, entry) for entry in files + folders)
        yield root

    def paths_to_sync(self) -> set[str]:
        # A longer list would make no difference: the whole file system is then synced.
        some = islice(self._entries(), MOST_FSYNCS + 1 if is_dependable(self.scratch) else None)
        return {*some, self.scratch, *map(os.path.dirname, (self.path, *self._lock.made_parents))}

    def seal(self) -> None:
        self.output.seal()
        if self.in_place:
            for entry in self._entries():
                with suppress(FileNotFoundError):
                    _copy_permissions(self.path + entry.removeprefix(self.output.place.root), entry)

    def mark(self) -> str:
        return make_mark(self.output.place.root, self.path, self.in_place)

    def is_published(self, mark: str) -> bool:
        return has_arrived(self.path, mark, self.in_place)

    def publish(self) -> None:
        staged = self.output.place.root
        if not (self.output.is_folder and os.path.lexists(self.path)):
            os.replace(staged, self.path)
        elif not exchange(staged, self.path):
            displace(self.path)
            try:
                os.rename(staged, self.path)
            finally:
                move_back(self.path)

    def settle(self) -> None:
        sync([os.path.dirname(self.path)])
        super().settle()

    def discard(self, published: bool) -> None:
        clear_scratch(self.path)


def _copy_permissions(old: str, new: str) -> None:
    status = os.stat(old)
    # The file is ours, so "not permitted" means that the file system has no modes.
    with if_supported(errno.EPERM):
        os.chmod(new, stat.S_IMODE(status.st_mode))
    # Apart, since a user who may not give a file away may still set its group.
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, *owner)
