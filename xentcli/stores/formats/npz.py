"""NumPy's .npz archives."""

from collections.abc import Callable, Iterable

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.npy import MAGIC, NpySource
from xentcli.stores.formats.zip_archive import Cursor, Entry, entries, open_archive, read_entry, verify
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.protocol import Container, Source, Unreadable


class _NpzMember(NpySource):
    def __init__(self, entry: Entry, read: Callable[[int], bytes]) -> None:
        self.entry = entry
        # An uncompressed entry is read like a flat file. A compressed one uses offsets into its contents.
        super().__init__(entry.name, entry.archive.path, read, entry.size, entry.start * entry.is_stored)
        # Reading checks the CRC, but an array whose shape was damaged to (0, 5) would never be read.
        if self.surplus:
            verify(entry)

    def view(self, box: Box) -> Array | None:
        verify(self.entry)
        return super().view(box) if self.entry.is_stored else None

    def _read_segments(self, segments: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        verify(self.entry)
        if self.entry.is_stored:
            return super()._read_segments(segments, buffers, slot)
        cursor = buffers.memo.pop(slot, None)
        with named_failure(self.name), opened(self.entry.archive.path) as descriptor:
            for offset, out in segments:
                cursor = read_entry(self.entry, descriptor, offset, out, cursor)
        buffers.memo[slot] = cursor


def _open_member(entry: Entry, descriptor: int) -> Source | None:
    entry.require_readable()

    def read(count: int) -> bytes:
        return b"".join(Cursor(entry).read(descriptor, min(count, entry.size)))

    # As NumPy does, tell an array by its first bytes and not by its name.
    return _NpzMember(entry, read) if entry.key.endswith(".npy") or read(len(MAGIC)) == MAGIC else None


def open_npz(name: str, path: str) -> Container:
    members = dict[str, Source]()
    with opened(path) as descriptor:
        for key, entry in entries(open_archive(name, path)).items():
            try:
                member = _open_member(entry, descriptor)
            except BadInputError as error:
                member = Unreadable(entry.name, str(error)) if key.endswith(".npy") else None
            if member is not None:
                members[key.removesuffix(".npy")] = member
    return Container(name, members, path)
