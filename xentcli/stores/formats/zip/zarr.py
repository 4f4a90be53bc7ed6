"""A Zarr store in a zip archive, which is only read."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from xentcli.dtypes import BYTE
from xentcli.errors import BadInputError, UsageError
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.zarr.nodes import read_node
from xentcli.stores.formats.zarr.tree import ZarrTree
from xentcli.stores.formats.zip.archive import Archive, open_archive
from xentcli.stores.formats.zip.entries import open_entry, read_part, read_whole
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import Folder, Request
from xentcli.stores.paths import ZARR_MARKERS
from xentcli.stores.protocol import Container


@lru_cache(maxsize=8)
def _node_folders(archive: Archive) -> dict[str, set[str]]:
    """The subfolders of each folder, but only those on the way to an array or a group."""
    children: dict[str, set[str]] = {}
    for _, record in archive.records():
        *folders, file = record.key.split("/")
        for depth in range(len(folders)) if file in ZARR_MARKERS and all(folders) else ():
            children.setdefault("".join(f"{part}/" for part in folders[:depth]), set()).add(folders[depth])
    return children


class ZipFolder(Folder):
    def __init__(self, archive: Archive, prefix: str = "") -> None:
        super().__init__(f"{archive.path}/{prefix}".rstrip("/"))
        self.archive, self.prefix = archive, prefix

    @property
    def holder(self) -> str:
        return self.archive.path

    def below(self, key: str) -> "ZipFolder":
        return ZipFolder(self.archive, f"{self.prefix}{key}/") if key else self

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        archive, cursor = self.archive, None
        with named_failure(archive.name), open(archive.path, "rb") as file:
            for request in requests:
                if (record := archive.find(file, self.prefix + request.key)) is None:
                    yield None
                    continue
                entry = open_entry(f"{archive.name}/{record.key}", archive, record, file.fileno())
                start = max(0, record.size + request.start) if request.start < 0 else request.start
                limits = (record.size - start, request.size, request.most and request.most + 1)
                data = np.empty(max(0, min(limit for limit in limits if limit is not None)), BYTE)
                if len(data) == record.size:
                    read_whole(entry, file.fileno(), data)
                elif len(data):
                    cursor = read_part(entry, file.fileno(), start, data, cursor)
                yield data

    def confirm_absent(self, key: str) -> None:
        """The archive's directory is its listing, and the key was not found there."""

    def subfolders(self) -> list[str]:
        return list(_node_folders(self.archive).get(self.prefix, ()))

    def files(self) -> Iterator[tuple[str, int, str]]:
        for _, record in self.archive.records():
            if record.key.startswith(self.prefix) and not record.key.endswith("/"):
                yield record.key.removeprefix(self.prefix), record.size, str(record.crc)

    def _refuse_writing(self) -> NoReturn:
        raise UsageError(f"{self.archive.name} is a zip archive, which is only read; write a Zarr folder")

    def put(self, files: Iterable[tuple[str, Any]], buffers: Buffers, large: bool = False) -> None:
        self._refuse_writing()

    def replace(self, key: str, data: bytes, synced: bool = True) -> None:
        self._refuse_writing()

    def remove(self, keys: list[str]) -> None:
        self._refuse_writing()


class _ZippedFolder(ZarrTree):
    """`zip -r` puts the store's own folder at the top, which the name of a member may leave out."""

    def select(self, member: str) -> Container | None:
        top, _, rest = member.partition("/")
        if not self.folder.root.endswith(f"/{top}") or member in (*self.members, *self.groups):
            return super().select(member)
        return super().select(rest) if rest else self


def open_zipped_zarr(name: str, path: str) -> Container:
    folder = ZipFolder(open_archive(name, path))
    if (root := read_node(name, folder)) is not None:
        return ZarrTree(name, folder, root, {})
    tops = folder.subfolders()
    if len(tops) == 1 and (root := read_node(name, folder := folder.below(tops[0]))) is not None:
        return _ZippedFolder(name, folder, root, {})
    raise BadInputError(f"{name} has no Zarr array or group at its top; zip the contents of one Zarr folder")
