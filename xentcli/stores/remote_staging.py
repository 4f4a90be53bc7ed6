"""Object stores cannot rename, so chunks go to their final keys and the metadata comes last."""

from xentcli.stores.folders import open_folder
from xentcli.stores.paths import ZARR_MARKERS
from xentcli.stores.protocol import Output
from xentcli.stores.staging import Staging
from xentcli.stores.zarr.metadata import METADATA_KEYS

# Names the job that is writing, for as long as it does.
CLAIM = ".xent-job"


def claimed_by(root: str) -> str:
    return (open_folder(root).get(CLAIM) or b"").decode()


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
        described = {key for key in keys if key.rpartition("/")[2] in (*METADATA_KEYS, ".zmetadata")}
        for batch in (described & set(ZARR_MARKERS), described - set(ZARR_MARKERS), set(keys) - described):
            self.folder.remove(sorted(batch))

    def _claim(self, attempt: str) -> None:
        self.folder.replace(CLAIM, attempt.encode())
        self.output.place.attempt = attempt

    def begin(self, attempt: str) -> None:
        self._claim(attempt)
        self._clear()
        self.output.update_parents(present=False)
        self.output.create()

    def adopt(self, job: str, attempt: str, mark: int | None = None) -> bool:
        if ours := claimed_by(self.path).startswith(f"{job}-"):
            self._claim(attempt)
        return ours

    def seal(self) -> int:
        return 0

    def is_published(self, mark: int) -> bool:
        return self._holds_tensor()

    def publish(self) -> None:
        self.output.seal()

    def discard(self, published: bool) -> None:
        if not published:
            self._clear()
        self.folder.remove([CLAIM])
