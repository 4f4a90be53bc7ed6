"""The file from which `--resume` continues. docs/batch-jobs.md describes it."""

import fcntl
import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, TypeAlias, TypedDict

from xentcli.errors import XentError
from xentcli.printable import json_pieces, redacted
from xentcli.stores.io.durable import draft_of, opened, replace_file
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import open_folder
from xentcli.stores.paths import beside, is_url

FORMAT = 3
Record: TypeAlias = dict[str, Any]


class JobRecord(TypedDict, total=False):
    """A job's journal. It has `done` and `passes` until the outputs are sealed, then the next two."""

    job: str
    options: Record | None
    inputs: dict[str, str]
    samples: dict[str, str]
    budget: tuple[int, int]
    layouts: str
    done: int
    passes: dict[str, Record]
    marks: dict[str, str]
    summary: Record
    outdated: bool  # set by an upgrade that cannot keep the finished blocks


class Journal:
    """A line of JSON, and then the bytes of its passes' arrays. It is always replaced whole."""

    def __init__(self, path: str) -> None:
        self.path = path
        root, _, self.key = path.rpartition("/")
        self.folder = open_folder(root or "/")

    @classmethod
    def of_output(cls, output: str) -> "Journal":
        return cls(beside(output, "xent-journal"))

    @classmethod
    def of_user(cls, identity: Any) -> "Journal":
        """Returns a journal in the user's state folder, for work that has no output to put one beside."""
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return cls(os.path.join(os.path.abspath(home), "xent", f"{digest(identity)}.json"))

    def read(self, strictly: bool = True) -> Record | None:
        """Returns None if absent. If `strictly`, an unusable one raises: it may record an applied update."""
        try:
            text = self.folder.get(self.key) or b""
            # It is absent, or a power failure lost its first write.
            if not text.strip(b"\0"):
                return None
            file = io.BytesIO(text)
            record: Record = json.loads(redacted(file.readline().decode()))
            if record["format"] in range(1, FORMAT + 1):
                for entry in record.get("passes", {}).values():
                    entry["arrays"] = list(map(file.read, sizes := entry["arrays"]))
                    if list(map(len, entry["arrays"])) != sizes:
                        raise ValueError("cut short")
                return record
            problem = "is from another version of xent; resume with that one"
        except PermissionError:
            problem = "may not be read; check the permissions"
        except (ValueError, TypeError, KeyError):
            problem = "is damaged; restore it"
        if strictly:
            raise XentError(f"cannot resume: {self.path} {problem}, or drop --resume to start again")
        return None

    def write(self, record: Mapping[str, Any], synced: bool = True) -> None:
        """Replaces the journal. It has no credentials, but is private, as its statistics reveal labels."""
        line: Record = {"format": FORMAT, **record}
        arrays = []
        for name, entry in record.get("passes", {}).items():
            line["passes"] = line["passes"] | {name: entry | {"arrays": list(map(len, entry["arrays"]))}}
            arrays += entry["arrays"]
        pieces = chain(map(str.encode, json_pieces(line)), [b"\n"], arrays)
        with named_failure(self.path):
            if is_url(self.path):
                self.folder.replace(self.key, b"".join(pieces))
            else:
                os.makedirs(self.folder.root, 0o700, exist_ok=True)
                replace_file(self.path, pieces, synced, private=True)

    def remove(self) -> None:
        drafts = [] if is_url(self.path) else [os.path.basename(draft_of(self.path))]
        self.folder.remove([*drafts, self.key])

    @contextmanager
    def _held(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not is_url(self.path):
                with suppress(OSError):
                    fcntl.flock(stack.enter_context(opened(self.path, os.O_RDWR)), fcntl.LOCK_EX)
            yield

    def end(self, locks: ExitStack) -> None:
        """Releases the locks, then removes the journal, which is the proof that an update was applied."""
        with self._held():
            locks.close()
            with suppress(OSError, XentError):
                self.remove()

    def wait(self) -> None:
        """Waits for a job that is in `end`, so that its journal is not taken for an interrupted job's."""
        with self._held():
            pass


def digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def changed_option(earlier: Record, now: Record) -> tuple[str, str] | None:
    """Returns the first option that differs between two identities, and its earlier value in words."""
    for key in {**now, **earlier}:
        if (was := earlier.get(key)) != now.get(key):
            return "the command" if key == "command" else key, (
                "not given" if was is None else "given" if was is True else str(was)
            )
    return None
