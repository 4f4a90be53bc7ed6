"""Object stores cannot rename, so chunks go to their final keys and the metadata comes last."""

from xentcli.errors import XentError
from xentcli.stores.io.folders import open_folder
from xentcli.stores.paths import ZARR_MARKERS
from xentcli.stores.protocol import Output, Place
from xentcli.stores.publish.staging import Staging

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
        self.folder = open_folder(path)
        output.place.root = path

    def _occupied(self) -> bool:
        # What an unfinished job has left is ours to replace, whatever it looks like.
        return self._holds_tensor() or not claimed_by(self.path)

    def _holds_tensor(self) -> bool:
        return any(self.folder.get(marker) is not None for marker in ZARR_MARKERS)

    def _clear(self) -> None:
        keys = [key for key, _, _ in self.folder.files()]
        described = {key for key in keys if key.rpartition("/")[2] in METADATA}
        # Chunks go last, since a reader with metadata would take a missing one for the fill value.
        self.folder.remove(sorted(described & set(ZARR_MARKERS)))
        self.folder.remove(sorted(described - set(ZARR_MARKERS)))
        self.output.update_parents(present=False)
        self.folder.remove([key for key in keys if key not in described])

    def _claim(self, attempt: str) -> None:
        self.folder.replace(CLAIM, attempt.encode())
        self.output.place.attempt = attempt

    def begin(self, attempt: str) -> None:
        self._claim(attempt)
        self._clear()
        self.output.create()

    def adopt(self, job: str, attempt: str, mark: str | None = None) -> bool:
        if ours := claimed_by(self.path).startswith(f"{job}-"):
            self._claim(attempt)
        return ours

    def seal(self) -> str:
        check_claim(self.output.place)
        return ""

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
        self.folder.remove([CLAIM])
