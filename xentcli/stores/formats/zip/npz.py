"""NumPy's .npz archives."""

import io
from collections.abc import Iterable

import numpy as np

from xentcli.dtypes import BYTE, Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.npy import MAGIC, MAX_HEADER_BYTES, Header, NpySource, header_bytes, read_header
from xentcli.stores.formats.zip.archive import open_archive
from xentcli.stores.formats.zip.entries import STORED, Cursor, Entry, open_entry, read_part, verify
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.protocol import Container, Source, Unreadable


class _Member(NpySource):
    def __init__(self, entry: Entry, header: Header) -> None:
        self.entry, self.is_stored = entry, entry.record.method == STORED
        # A stored entry is read like any flat file, and a compressed one by its uncompressed offsets.
        super().__init__(entry.name, entry.archive.path, header, entry.start if self.is_stored else 0)

    def view(self, box: Box) -> Array | None:
        verify(self.entry)
        return super().view(box) if self.is_stored else None

    def _read_runs(self, runs: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        verify(self.entry)
        if self.is_stored:
            return super()._read_runs(runs, buffers, slot)
        cursor = buffers.memo.pop(slot, None)
        with named_failure(self.name), opened(self.entry.archive.path) as descriptor:
            for offset, out in runs:
                cursor = read_part(self.entry, descriptor, offset, out, cursor)
        buffers.memo[slot] = cursor


def _open_member(entry: Entry, descriptor: int) -> Source | None:
    cursor, size = Cursor(entry), entry.record.size

    def read(count: int) -> bytes:
        cursor.fill(descriptor, data := np.empty(max(0, min(count, size - cursor.position)), BYTE))
        return data.tobytes()

    # As NumPy does, tell an array by its first bytes and not by its name.
    if not (start := read(12)).startswith(MAGIC) and not entry.record.key.endswith(".npy"):
        return None
    start += read(min(header_bytes(start), MAX_HEADER_BYTES + 12) - len(start))
    return _Member(entry, read_header(io.BytesIO(start), size, entry.name))


def open_npz(name: str, path: str) -> Container:
    archive, members = open_archive(name, path), dict[str, Source]()
    with opened(path) as descriptor:
        for _, record in archive.records():
            label = f"{name}/{(key := record.key.removesuffix('.npy'))}"
            try:
                member = _open_member(open_entry(label, archive, record, descriptor), descriptor)
            except BadInputError as error:
                member = Unreadable(label, str(error)) if key != record.key else None
            if member is not None:
                members[key] = member
    return Container(name, members, path)
