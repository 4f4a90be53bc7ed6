"""A local output is written in a scratch folder beside its path, and renamed into place.

A resumed job recognises a published output by its *mark*: its sizes and times, and for an update in place a
sample of its values. A mark has nothing that a new mount may change, such as an inode's number, since an
update that went unrecognised would be applied twice.
"""

import os
import stat
from collections.abc import Iterator
from functools import cache
from itertools import islice

from xentcli.errors import XentError
from xentcli.stores.io.durable import MOST_FSYNCS, exchange, sync
from xentcli.stores.io.filesystems import is_dependable, why_irreplaceable, why_no_folder_rename
from xentcli.stores.io.locks import Lock, SharedLocks
from xentcli.stores.io.permissions import GROUP_AND_OTHERS, copy_permissions
from xentcli.stores.io.scratch import clear_scratch, displace, move_back, scratch_folder
from xentcli.stores.io.stamps import sample, stamp
from xentcli.stores.protocol import Output
from xentcli.stores.publish.staging import Staging, new_attempt

SAMPLE = ", sample "
# More than the two seconds to which the coarsest file systems round a time.
DISTINCT_NANOSECONDS = 3 * 10**9


class LocalStaging(Staging):
    _lock: Lock

    def __init__(self, path: str, output: Output, in_place: bool) -> None:
        super().__init__(path, output, Lock(path), in_place)
        self.scratch = scratch_folder(path)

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
        if os.path.isdir(self.path):
            if not self.output.is_folder:
                return "it is a folder"
            return super()._obstacle() if os.listdir(self.path) else None
        if self.output.is_folder and os.path.exists(self.path):
            return "it is a file, not a tensor's folder"
        return None if os.path.isfile(self.path) or os.path.islink(self.path) else "it is not a regular file"

    def lock(self, shared: SharedLocks) -> None:
        super().lock(shared)
        move_back(self.path)

    def remove_empty_parents(self) -> None:
        self._lock.remove_empty_parents()

    def _place(self, job_id: str) -> str:
        if self.spare:
            self.spare.root = os.path.join(self.scratch, f"spare-{job_id}")
            os.makedirs(self.spare.root, exist_ok=True)
        self.output.place.root = os.path.join(self.scratch, new_attempt(job_id))
        return self.output.place.root

    def begin(self, job_id: str) -> None:
        self.discard(published=False)
        # The folder keeps others out, so that what is in it can follow the umask.
        os.mkdir(self.scratch, 0o700)
        self._place(job_id)
        self.output.create()

    def adopt(self, job_id: str, mark: str | None = None) -> bool:
        names = os.listdir(self.scratch) if os.path.isdir(self.scratch) else []
        found = next((name for name in names if name.startswith(f"{job_id}-")), None)
        if found is None:
            return False
        # Renamed, so that Dask tasks which outlived their client cannot write into it.
        os.rename(os.path.join(self.scratch, found), staged := self._place(job_id))
        if mark is not None:
            return self._has_mark(staged, mark)
        # An interrupted `seal` may have copied read-only permissions from the old output.
        for entry in _tree(staged):
            if not (mode := os.stat(entry).st_mode) & stat.S_IWUSR:
                os.chmod(entry, mode | stat.S_IWUSR)
        return True

    def paths_to_sync(self) -> set[str]:
        # Past MOST_FSYNCS paths the whole file system is synced, so the rest need not be listed.
        some = islice(_tree(self.output.place.root), MOST_FSYNCS + 1 if is_dependable(self.scratch) else None)
        return {*some, self.scratch, *map(os.path.dirname, (self.path, *self._lock.made_parents))}

    def seal(self) -> None:
        self.output.seal()
        if os.path.exists(self.path):
            _inherit_permissions(self.path, self.output.place.root)

    def mark(self) -> str:
        staged, stamped = self.output.place.root, self.stamp(self.output.place.root)
        if os.path.exists(self.path) and stamped == self.stamp(self.path):
            # The old output has the same sizes and times, so change a time of the new one to tell them apart.
            status = os.stat(file := _first_file(staged))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + DISTINCT_NANOSECONDS))
            sync([file])
            stamped = self.stamp(staged)
        # A rename that is really a copy loses the times, so add a sample of the values.
        if self.in_place and (values := sample(staged)) != sample(self.path):
            return stamped + SAMPLE + values
        return stamped

    def stamp(self, path: str) -> str:
        """Stamps only one file of a folder, unless in place: any other output can safely be written again."""
        return stamp(path if self.in_place else _first_file(path))

    def _has_mark(self, path: str, mark: str) -> bool:
        """Checks the content, since after an exchange the staged name holds the old output."""
        stamped, _, values = mark.partition(SAMPLE)
        return self.stamp(path) == stamped and (not values or sample(path) == values)

    def is_published(self, mark: str) -> bool:
        if not os.path.exists(self.path):
            return False
        # Prefer the sample of values, since the output may have been touched or copied since.
        values = mark.partition(SAMPLE)[2]
        return sample(self.path) == values if values else self._has_mark(self.path, mark)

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


def _first_file(path: str) -> str:
    if not os.path.isdir(path):
        return path
    return min((entry.path for entry in os.scandir(path) if entry.is_file()), default=path)


def _tree(root: str) -> Iterator[str]:
    """Every path at or below the root, with children before their folders."""
    for top, folders, files in os.walk(root, topdown=False):
        yield from (os.path.join(top, entry) for entry in files + folders)
    yield root


def _inherit_permissions(old: str, new: str) -> None:
    """Copies each entry's permissions from its old namesake, or else from the most private old entry."""

    @cache
    def most_private(kind: int) -> str | None:
        modes = ((os.lstat(entry).st_mode, entry) for entry in _tree(old))
        alike = (((m & GROUP_AND_OTHERS).bit_count(), e) for m, e in modes if stat.S_IFMT(m) == kind)
        return min(alike, default=(0, None))[1]

    usual = os.stat(new).st_mode & 0o066
    for entry in _tree(new):
        mode, model = os.stat(entry).st_mode, old + entry.removeprefix(new)
        has_model = os.path.isdir(model) if stat.S_ISDIR(mode) else os.path.isfile(model)
        if found := model if has_model else most_private(stat.S_IFMT(mode)):
            # The copy of a private file, such as one of a model's folder, stays private.
            copy_permissions(found, entry, withheld=usual & ~mode)
