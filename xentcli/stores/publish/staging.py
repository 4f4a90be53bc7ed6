"""Where an output is written until it is whole, and how it then takes its place."""

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from xentcli.errors import XentError
from xentcli.stores.io.locks import Lock, SharedLocks
from xentcli.stores.protocol import Output, Place

if TYPE_CHECKING:
    from xentcli.stores.io.leases import Lease


def new_attempt(job_id: str) -> str:
    """Names an attempt, so that stray Dask tasks of an earlier one can be kept out."""
    return f"{job_id}-{os.urandom(4).hex()}"


class Staging(ABC):
    """One output on its way to its path.

    An attempt calls `lock`, `check`, `rehearse`, `begin` or `adopt`, and after the blocks `seal`,
    `mark`, `publish`, `settle`, `discard` and `unlock`.
    """

    # Where an unfinished job's data lies.
    scratch: str
    # The folder of `spare_place`, if that was asked for.
    spare: Place | None = None

    def __init__(self, path: str, output: Output, lock: "Lock | Lease", in_place: bool) -> None:
        self.path, self.output, self._lock, self.in_place = path, output, lock, in_place

    def spare_place(self) -> Place:
        """Returns a folder for the job's other files. It exists from `begin` or `adopt` until `discard`."""
        self.spare = self.spare or Place()
        return self.spare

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

    def rehearse(self) -> None:  # noqa: B027
        """Tries the steps of publishing, to refuse before any work an output that could not be published."""

    def lock(self, shared: SharedLocks) -> None:
        """`shared` is the same for all of a job's outputs."""
        if not self._lock.acquire(shared):
            raise XentError(
                f"{self.output.name} is being written by another job; wait for it, or choose another path"
            )

    def unlock(self) -> None:
        self._lock.release()

    def remove_empty_parents(self) -> None:  # noqa: B027
        """Removes the folders that `lock` made, if nothing was published in them."""

    def paths_to_sync(self) -> set[str]:
        """The paths to sync so that all that has been written so far survives a power cut."""
        return set()

    @abstractmethod
    def begin(self, job_id: str) -> None:
        """Discard any leftovers and create the output anew."""

    @abstractmethod
    def adopt(self, job_id: str, mark: str | None = None) -> bool:
        """Take over what an earlier attempt at the job has written, or sealed, if it is still there."""

    @abstractmethod
    def seal(self) -> None:
        """Complete the staged output."""

    @abstractmethod
    def mark(self) -> str:
        """Text by which `is_published` can tell the sealed and synced output from what it replaces."""

    @abstractmethod
    def is_published(self, mark: str) -> bool: ...

    @abstractmethod
    def publish(self) -> None: ...

    def settle(self) -> None:
        """Makes the rename durable and updates the groups above. A resumed job does this again."""
        self.output.update_parents()

    @abstractmethod
    def discard(self, published: bool) -> None: ...
