"""Object stores cannot rename, so chunks go to their final keys and the metadata comes last."""

from contextlib import suppress

from xentcli.errors import XentError
from xentcli.stores.io.folders import Request, open_folder
from xentcli.stores.paths import ZARR_MARKERS
from xentcli.stores.protocol import Output, Place
from xentcli.stores.publish.staging import Staging, new_attempt

# Names the job that is writing, for as long as it does.
CLAIM = ".xent-job"
METADATA = (*ZARR_MARKERS, ".zattrs", ".zmetadata")


def claimed_by(root: str) -> str:
    return (open_folder(root).get(CLAIM) or b"").decode()


def check_claim(place: Place) -> None:
    if claimed_by(place.root) != place.attempt:
        raise XentError(f"{place.root} was taken over by another job; run one at a time")


class RemoteStaging(Staging):
    def __init__(self, path: str, output: Output) -> None:
        super().__init__(path, output)
        self.folder, self.scratch = open_folder(path), path
        output.place.root = path

    def _occupied(self) -> bool:
        # What an unfinished job has left is ours to replace, whatever it looks like.
        return self._holds_tensor() or not claimed_by(self.path)

    def _holds_tensor(self) -> bool:
        return any(data is not None for data in self.folder.fetch([Request(key) for key in ZARR_MARKERS]))

    def _clear(self) -> None:
        """Chunks go last, since a reader with metadata would take a missing one for the fill value."""
        keys = set(self.folder.keys())
        metadata = {key for key in keys if key.rpartition("/")[2] in METADATA}
        if markers := metadata.intersection(ZARR_MARKERS):
            self.folder.remove(sorted(markers))
        # Old metadata over new chunks would be a valid array, so the store's word is not enough.
        if self._holds_tensor():
            raise XentError(f"{self.output.name} is still there after it was deleted; write to another path")
        self.folder.remove(sorted(metadata - markers))
        self.output.update_parents(present=False)
        self.folder.remove(sorted(keys - metadata))
        if keys and (left := next(self.folder.keys(), None)):
            raise XentError(f"{self.folder.path(left)} is still there after it was deleted; remove it")

    def _claim(self, job_id: str) -> None:
        attempt = new_attempt(job_id)
        self.folder.replace(CLAIM, attempt.encode())
        self.output.place.attempt = attempt

    def begin(self, job_id: str) -> None:
        self._claim(job_id)
        self._clear()
        self.output.create()

    def adopt(self, job_id: str, mark: str | None = None) -> bool:
        if ours := claimed_by(self.path).startswith(f"{job_id}-"):
            self._claim(job_id)
        return ours

    def seal(self) -> None:
        check_claim(self.output.place)

    def is_published(self, mark: str) -> bool:
        return self._holds_tensor()

    def publish(self) -> None:
        self.output.seal()

    def discard(self, published: bool) -> None:
        if not published:
            # Before `begin`, or after another job's, what lies there is not ours.
            if claimed_by(self.path) != self.output.place.attempt:
                return
            self._clear()
        # Where nothing may be deleted it stays, and does no harm.
        with suppress(XentError):
            self.folder.remove([CLAIM])
