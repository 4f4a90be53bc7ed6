"""Noticing a header that changes between the planning of a job and the stamping of its inputs.

A plan made from one file's header would misread another file's data. Which paths a job reads is known
only once the headers have been read, so each is noted just before, and checked after the stamps are taken.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xentcli.stores.paths import ancestors


class Headers:
    """The files from which a job's inputs were opened."""

    def __init__(self) -> None:
        # A path maps to the file's version when first read; a URL, to a check that it is unchanged.
        self.noted: dict[str, int | Callable[[], bool]] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        token = _noting.set(self)
        try:
            yield
        finally:
            _noting.reset(token)

    def first_changed(self, inputs: Iterable[str]) -> str | None:
        """Returns the first of `inputs` whose header has changed. Other headers are free to change."""
        watched, noted, self.noted = set(inputs), self.noted, {}
        for path, before in noted.items():
            holder = path if path in watched else next(filter(watched.__contains__, ancestors(path)), None)
            if holder and not (before() if callable(before) else _version(path) == before):
                return holder
        return None


_noting: ContextVar[Headers | None] = ContextVar("headers", default=None)


def note(path: str, is_unchanged: Callable[[], bool]) -> None:
    if (headers := _noting.get()) is not None:
        headers.noted.setdefault(path, is_unchanged)


def note_file(path: str, status: os.stat_result | None = None) -> None:
    """Records a file's version before it is read. The file may be absent."""
    if (headers := _noting.get()) is not None and path not in headers.noted:
        headers.noted[path] = _version(path, status)


def _version(path: str, status: os.stat_result | None = None) -> int:
    try:
        status = status or os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
