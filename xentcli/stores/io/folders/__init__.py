"""Trees of files under string keys: on a local disk, or through `remote` on an object store."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from xentcli.dtypes import BYTE
from xentcli.stores.buffers import Buffers
from xentcli.stores.io.durable import opened, remove_file, replace_file
from xentcli.stores.io.folders.protocol import Folder, NoListingError, Request
from xentcli.stores.io.headers import note_file
from xentcli.stores.io.reading import LEAST_MAPPED, mapped, read_bytes
from xentcli.stores.io.scratch import restore_members
from xentcli.stores.io.writing import write_partial_pages, write_segments
from xentcli.stores.paths import is_scratch, is_url

if TYPE_CHECKING:
    from xentcli.stores.io.folders.remote import RemoteFolder

__all__ = ["Folder", "LocalFolder", "NoListingError", "Request", "WritableFolder", "open_folder"]
WritableFolder: TypeAlias = "LocalFolder | RemoteFolder"


class LocalFolder(Folder):
    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        return map(self._read, requests)

    def _read(self, request: Request) -> Any:
        note_file(path := self.path(request.key))
        with suppress(FileNotFoundError, NotADirectoryError), opened(path) as descriptor:
            length = os.fstat(descriptor).st_size
            start = max(0, length + request.start) if request.start < 0 else min(length, request.start)
            size = length - start if request.size is None else min(request.size, length - start)
            pages = mapped(descriptor, start, (size,), BYTE, path) if size >= LEAST_MAPPED else None
            return read_bytes(descriptor, size, start) if pages is None else pages
        return None

    def make_folder(self, key: str, dirty: set[str]) -> None:
        """Never makes the root, so that a task of an abandoned attempt fails instead of restoring it."""
        if key and not os.path.isdir(self.path(key)):
            self.make_folder(os.path.dirname(key), dirty)
            with suppress(FileExistsError):
                os.mkdir(self.path(key))
            dirty.add(self.path(os.path.dirname(key)))

    def put(self, files: Iterable[tuple[str, Any]], buffers: Buffers, large: bool = False) -> None:
        """Writes each file before asking for the next. `large` says that the whole tensor is large."""
        for key, data in files:
            self.make_folder(os.path.dirname(key), buffers.dirty)
            # No O_TRUNC: a repeated task must not empty a file that is already counted as done.
            with opened(self.path(key), os.O_WRONLY | os.O_CREAT) as descriptor:
                segments = [(0, np.frombuffer(data, BYTE))]
                write_partial_pages(write_segments(self.path(key), descriptor, segments, large, buffers))
                if os.fstat(descriptor).st_size != len(data):
                    os.ftruncate(descriptor, len(data))
            buffers.dirty.update((self.path(key), self.path(os.path.dirname(key))))

    def replace(self, key: str, data: bytes) -> None:
        """Writes a small file whole or not at all."""
        self.make_folder(os.path.dirname(key), set())
        replace_file(self.path(key), [data])

    def remove(self, keys: list[str]) -> None:
        for key in keys:
            remove_file(self.path(key))

    def subfolders(self) -> list[str]:
        restore_members(self.root)
        with os.scandir(self.root) as entries:
            return [entry.name for entry in entries if entry.is_dir() and not is_scratch(entry.name)]

    def entries(self, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yields every file and folder below, with its key, except scratch files."""
        with os.scandir(self.path(prefix)) as entries:
            for entry in entries:
                if not is_scratch(entry.name):
                    yield prefix + entry.name, entry
                    if entry.is_dir():
                        yield from self.entries(f"{prefix}{entry.name}/")

    def file_keys(self) -> Iterator[str]:
        return (key for key, entry in self.entries() if not entry.is_dir())

    def files(self) -> Iterator[tuple[str, int, str]]:
        statuses = ((key, entry.stat()) for key, entry in self.entries() if not entry.is_dir())
        return ((key, status.st_size, str(status.st_mtime_ns)) for key, status in statuses)


def open_folder(root: str) -> WritableFolder:
    if is_url(root):
        from xentcli.stores.io.folders.remote import RemoteFolder

        return RemoteFolder(root)
    return LocalFolder(root)
