"""A Zarr store in a zip archive, which is only read."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from xentcli.dtypes import BYTE
from xentcli.errors import BadInputError
from xentcli.stores.formats.zarr.nodes import read_node
from xentcli.stores.formats.zarr.tree import ZarrTree
from xentcli.stores.formats.zip_archive import Archive, entries, open_archive, read_entry
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.folders import Folder, Request
from xentcli.stores.protocol import Container


@lru_cache(maxsize=8)
def _sorted_keys(archive: Archive) -> list[str]:
    return sorted(key for key in entries(archive) if not key.endswith("/"))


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
        with named_failure(archive.name), opened(archive.path) as descriptor:
            for request in requests:
                if (entry := entries(archive).get(self.prefix + request.key)) is None:
                    yield None
                    continue
                entry.require_readable()
                start = max(0, entry.size + request.start) if request.start < 0 else request.start
                limits = (entry.size - start, request.size, request.most and request.most + 1)
                data = np.empty(max(0, min(limit for limit in limits if limit is not None)), BYTE)
                if len(data):
                    cursor = read_entry(entry, descriptor, start, data, cursor)
                yield data

    def subfolders(self) -> list[str]:
        return list({key.partition("/")[0] for key in self.file_keys() if "/" in key} - {""})

    def files(self) -> Iterator[tuple[str, int, str]]:
        keys, by_key = _sorted_keys(self.archive), entries(self.archive)
        for number in range(bisect_left(keys, self.prefix), len(keys)):
            if not (key := keys[number]).startswith(self.prefix):
                break
            yield key.removeprefix(self.prefix), by_key[key].size, str(by_key[key].crc)


class _TreeInTopFolder(ZarrTree):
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
    tops = [top for top in folder.subfolders() if read_node(name, folder.below(top))]
    if len(tops) == 1 and (root := read_node(name, folder := folder.below(tops[0]))) is not None:
        return _TreeInTopFolder(name, folder, root, {})
    raise BadInputError(f"{name} has no Zarr array or group at its top; zip the contents of one Zarr folder")
