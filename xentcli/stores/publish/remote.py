"""Object stores cannot rename, so an output comes to exist when its metadata is written, last of all.

A new output's chunks go to their final keys. Those that will replace an array go under a sibling
prefix, and are copied on the server once they are all there.
"""

import zlib
from contextlib import suppress

from xentcli.errors import XentError
from xentcli.stores.io.folders import Request
from xentcli.stores.io.folders.remote import RemoteFolder
from xentcli.stores.io.leases import Lease
from xentcli.stores.paths import ZARR_DOCUMENTS, ZARR_MARKERS, beside
from xentcli.stores.protocol import Output, Place
from xentcli.stores.publish.staging import Staging, new_attempt

# This file names the attempt that owns the chunks under its prefix. A job that has lost its lease, or a Dask
# task that has outlived its client, finds another name there and stops.
CLAIM = ".xent-job"


def _claimed_by(root: str) -> str:
    return (RemoteFolder(root).get(CLAIM) or b"").decode()


def check_claim(place: Place) -> None:
    if _claimed_by(place.root) != place.attempt:
        raise XentError(f"{place.root} was taken over by another job; run one at a time")


def _is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] in ZARR_DOCUMENTS


def _checksum(root: str) -> str:
    """Sums the checksums of the chunks' keys, sizes and versions."""
    chunks = (file for file in RemoteFolder(root).files() if not _is_metadata(file[0]))
    return f"{sum(zlib.crc32(ascii(file).encode()) for file in chunks):x}"


class RemoteStaging(Staging):
    def __init__(self, path: str, output: Output) -> None:
        super().__init__(path, output, Lease(path), in_place=False)
        self.folder, self.sibling = RemoteFolder(path), RemoteFolder(beside(path, "xent"))
        self.scratch = output.place.root = path
        self._spares = RemoteFolder(beside(path, "xent-spare"))

    def _occupied(self) -> bool:
        # An unfinished job's leftovers, which have a claim but no metadata, may always be replaced.
        return self._holds_tensor() or not _claimed_by(self.path)

    def _holds_tensor(self) -> bool:
        return any(data is not None for data in self.folder.fetch([Request(key) for key in ZARR_MARKERS]))

    def _claim(self, folder: RemoteFolder, job_id: str) -> None:
        attempt = new_attempt(job_id)
        folder.replace(CLAIM, attempt.encode())
        self.scratch = self.output.place.root = folder.root
        self.output.place.attempt = attempt
        if self.spare:
            self.spare.root = self._spares.path(job_id)

    def _clear_path(self) -> None:
        """Chunks go last, since a reader with metadata would take a missing one for the fill value."""
        keys = set(self.folder.file_keys())
        metadata = set(filter(_is_metadata, keys))
        markers = metadata.intersection(ZARR_MARKERS)
        self.folder.remove(sorted(markers))
        # Check the deletion, since old metadata over new chunks would read as a valid array.
        if self._holds_tensor():
            raise XentError(f"{self.output.name} is still there after it was deleted; write to another path")
        self.folder.remove(sorted(metadata - markers))
        self.output.update_parents(present=False)
        if keys:
            self.folder.clear()

    def _discard_sibling(self) -> None:
        self.sibling.clear()
        self.sibling.remove([CLAIM])

    def begin(self, job_id: str) -> None:
        if self._holds_tensor():
            self._claim(self.sibling, job_id)
            self.sibling.clear()
        else:
            self._claim(self.folder, job_id)
            self._clear_path()
            if _claimed_by(self.sibling.root):
                self._discard_sibling()
        self.output.create()

    def adopt(self, job_id: str, mark: str | None = None) -> bool:
        for folder in (self.sibling, self.folder):
            if _claimed_by(folder.root).startswith(f"{job_id}-"):
                self._claim(folder, job_id)
                return not mark or mark.partition(" ")[0] == _checksum(folder.root)
        return False

    def seal(self) -> None:
        check_claim(self.output.place)

    def mark(self) -> str:
        """Copied chunks may get new versions, so the mark of a replacement also has the job's id."""
        place = self.output.place
        job_id = "" if place.root == self.path else str(place.attempt).rpartition("-")[0]
        return f"{_checksum(place.root)} {job_id}"

    def is_published(self, mark: str) -> bool:
        """Journals of formats 1 and 2 have empty marks: those jobs removed the old array at their start."""
        checksum, _, job_id = mark.partition(" ")
        if not self._holds_tensor():
            return False
        if job_id:
            return _claimed_by(self.path).startswith(f"{job_id}-")
        return not mark or checksum == _checksum(self.path)

    def publish(self) -> None:
        place = self.output.place
        check_claim(place)
        if place.root != self.path:
            # This claim marks what remains of the old array as leftovers, without calling it this job's.
            self.folder.replace(CLAIM, b"replacing")
            self._clear_path()
            self.folder.replace(CLAIM, str(place.attempt).encode())
            self.sibling.copy_to(self.folder)
            place.root = self.path
            check_claim(place)
        self.output.seal()

    def discard(self, published: bool) -> None:
        attempt = self.output.place.attempt
        # If this attempt has no claim, the files belong to another job.
        if not published and _claimed_by(self.scratch) != attempt:
            return
        if not published and self.scratch == self.path:
            self._clear_path()
        # Without the right to delete, these files stay, and do no harm.
        with suppress(XentError):
            if (claim := _claimed_by(self.sibling.root)) and attempt in (None, claim):
                self._discard_sibling()
            self.folder.remove([CLAIM])
            if self.spare:
                self._spares.clear()
