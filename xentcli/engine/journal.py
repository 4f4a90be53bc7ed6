"""The small JSON file from which `--resume` continues. docs/batch-jobs.md describes it."""

import json
import os
import zlib
from typing import Any, TypeAlias

from xentcli.errors import XentError
from xentcli.stores.folders import open_folder
from xentcli.stores.paths import beside, is_url

FORMAT = 1
Record: TypeAlias = dict[str, Any]


class Journal:
    """Always replaced whole, so it is never read in part."""

    def __init__(self, path: str) -> None:
        self.path = path
        root, _, self.key = path.rpartition("/")
        self.folder = open_folder(root or "/")

    @classmethod
    def of_output(cls, output: str) -> "Journal":
        return cls(beside(output, "xent-journal"))

    @classmethod
    def of_user(cls, identity: Any) -> "Journal":
        """For work with no output to lie beside."""
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return cls(os.path.join(os.path.abspath(home), "xent", f"{digest(identity)}.json"))

    def read(self, strictly: bool = True) -> Record | None:
        try:
            record = json.loads(self.folder.get(self.key) or b"")
        except (ValueError, PermissionError):
            # Absent, or cut by a power failure before it had anything to say.
            return None
        if isinstance(record, dict) and record.get("format") == FORMAT:
            return record
        if strictly:
            raise XentError(f"{self.path} is from a newer xent; resume with that one, or drop --resume")
        return None

    def write(self, record: Record, synced: bool = True) -> None:
        if not is_url(self.path):
            os.makedirs(self.folder.root, exist_ok=True)
        self.folder.replace(self.key, json.dumps({"format": FORMAT} | record).encode(), synced)

    def remove(self) -> None:
        self.folder.remove([f".{self.key.lstrip('.')}.draft", self.key])


def digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def as_stored(value: Any) -> Any:
    """What the value would be after a trip through a journal."""
    return json.loads(json.dumps(value))


def first_change(before: Record, now: Record) -> str | None:
    return next((key for key in {**now, **before} if before.get(key) != now.get(key)), None)
