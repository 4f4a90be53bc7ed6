"""Noticing a header that changes between the planning of a job and the stamping of its inputs.

A plan made from one file's header would misread another file's data. Which paths a job reads is known
only once the headers have been read, so each is noted just before, and checked after the stamps are taken.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xentcli.stores.paths import ancestors, is_zarr_folder


class Headers:
    """The files from which a job's inputs were opened."""

    def __init__(self) -> None:
        # By path or URL: whether it is still as it was when it was first read.
        self.is_unchanged: dict[str, Callable[[], bool]] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        token = _noting.set(self)
        try:
            yield
        finally:
            _noting.reset(token)

    def first_changed(self, inputs: Iterable[str]) -> str | None:
        """Of the inputs. Other headers, such as those of the groups above an output, may change."""
        watched = set(inputs)
        for path, is_unchanged in self.is_unchanged.items():
            holder = next((each for each in (path, *ancestors(path)) if each in watched), None)
            if holder and not is_unchanged():
                return holder
        return None


_noting: ContextVar[Headers | None] = ContextVar("headers", default=None)


def note(path: str, is_unchanged: Callable[[], bool]) -> None:
    if (headers := _noting.get()) is not None:
        headers.is_unchanged.setdefault(path, is_unchanged)


def note_file(path: str) -> None:
    """Call this before reading it. It may be absent."""
    if _noting.get() is not None:
        before = _version(path)
        note(path, lambda: _version(path) == before)


def note_container(path: str) -> None:
    """A file, or the files at the top of a model's folder. Zarr's metadata is noted as it is fetched."""
    if not os.path.isdir(path):
        note_file(path)
    elif not is_zarr_folder(path):
        for entry in os.scandir(path):
            if entry.is_file():
                note_file(entry.path)


def _version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
