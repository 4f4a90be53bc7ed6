"""NumPy's .npz archives."""

from collections.abc import Iterable

import numpy as np

from xentcli.dtypes import BYTE, Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.npy import MAGIC, NpyHeader, NpySource, read_header
from xentcli.stores.formats.zip_archive import Cursor, Entry, open_archive, read_part, verify
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.protocol import Container, Source, Unreadable


class _NpzMember(NpySource):
    def __init__(self, entry: Entry, header: NpyHeader) -> None:
        self.entry = entry
        # A stored entry is read like any flat file, and a compressed one by its uncompressed offsets.
        super().__init__(entry.name, entry.archive.path, header, entry.start if self.entry.is_stored else 0)

    def view(self, box: Box) -> Array | None:
        verify(self.entry)
        return super().view(box) if self.entry.is_stored else None

    def _read_runs(self, runs: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        verify(self.entry)
        if self.entry.is_stored:
            return super()._read_runs(runs, buffers, slot)
        cursor = buffers.memo.pop(slot, None)
        with named_failure(self.name), opened(self.entry.archive.path) as descriptor:
            for offset, out in runs:
                cursor = read_part(self.entry, descriptor, offset, out, cursor)
        buffers.memo[slot] = cursor


def _open_member(entry: Entry, descriptor: int) -> Source | None:
    entry.require_readable()
    cursor = Cursor(entry)

    def read(count: int) -> bytes:
        cursor.fill(descriptor, data := np.empty(min(count, entry.size - cursor.position), BYTE))
        return data.tobytes()

    # As NumPy does, tell an array by its first bytes and not by its name.
    if not entry.key.endswith(".npy"):
        if read(len(MAGIC)) != MAGIC:
            return None
        cursor = Cursor(entry)
    header = read_header(read, entry.size, entry.name)
    # The CRC is checked when the values are read, which those of a shape damaged to (0, 5) never are.
    if header.surplus:
        verify(entry)
    return _NpzMember(entry, header)


def open_npz(name: str, path: str) -> Container:
    members = dict[str, Source]()
    with opened(path) as descriptor:
        for key, entry in open_archive(name, path).entries.items():
            try:
                member = _open_member(entry, descriptor)
            except BadInputError as error:
                member = Unreadable(entry.name, str(error)) if key.endswith(".npy") else None
            if member is not None:
                members[key.removesuffix(".npy")] = member
    return Container(name, members, path)
