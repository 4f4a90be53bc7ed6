"""Arrays that the blocks of one pass leave for a later pass."""

import io
from collections.abc import Sequence

import numpy as np

from xentcli.dtypes import Array
from xentcli.engine.work import Workspace
from xentcli.errors import XentError
from xentcli.stores.io.folders import open_folder
from xentcli.stores.paths import is_url
from xentcli.stores.publish.staging import Staging


class SavedArrays:
    """The arrays are scratch files beside a staged output, synced with it and removed when the job ends.

    So `--resume` finds those of every block that the journal counts. A job that writes only to arrays
    cannot resume, and keeps them in memory.
    """

    def __init__(self, stagings: Sequence[Staging]) -> None:
        staging = min(stagings, key=lambda each: is_url(each.path), default=None)
        self._place = None if staging is None else staging.spare_place()
        self._in_memory: dict[str, Array] = {}

    def write(self, key: str, array: Array, space: Workspace) -> None:
        if self._place is None:
            self._in_memory[key] = array
            return
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        open_folder(self._place.root).put([(key, file.getbuffer())], space)

    def read(self, key: str) -> Array:
        if self._place is None:
            return self._in_memory[key]
        folder = open_folder(self._place.root)
        try:
            return np.load(io.BytesIO(folder.get(key) or b""))
        except (ValueError, EOFError):
            raise XentError(
                f"the scratch file {folder.path(key)} is missing or damaged; start again without --resume"
            ) from None
