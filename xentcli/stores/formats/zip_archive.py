"""A zip archive's entries, each read at any offset whether it is stored or deflated."""

import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.reading import read_all

# A local header's signature, and the lengths of the name and the extra field that follow it.
LOCAL_HEADER = struct.Struct("<4s22xHH")
ENCRYPTED = 1
MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
READ_AT_ONCE, GIVEN_AT_ONCE = 64 << 10, 256 << 10
# A restart point lets inflating start mid-entry. It holds the window and some input: about 100 kB.
RESTART_POINTS, KEPT_POINTS, LEAST_RESTART_GAP = 64, 512, 1 << 20


class Archive(NamedTuple):
    # The name as the user wrote it.
    name: str
    path: str
    # The inode and change time, so that caches notice a file that was replaced.
    version: tuple[int, int]

    def damaged(self) -> BadInputError:
        return BadInputError(f"{self.name} is not a zip archive, or is damaged; copy or save it again")


class Entry(NamedTuple):
    archive: Archive
    key: str
    # Where its stored bytes start in the archive's file.
    start: int
    stored_size: int
    size: int
    crc: int
    # None if it is encrypted.
    method: int | None

    @property
    def name(self) -> str:
        return f"{self.archive.name}/{self.key.removesuffix('.npy')}"

    @property
    def is_stored(self) -> bool:
        return self.method == zipfile.ZIP_STORED

    @property
    def restart_gap(self) -> int:
        """The distance between restart points. An uncompressed entry needs only the one at its start."""
        return self.size + 1 if self.is_stored else max(LEAST_RESTART_GAP, self.size // RESTART_POINTS)

    def require_readable(self) -> None:
        if self.method is None or self.method not in MOST_GROWTH:
            how = "encrypted" if self.method is None else f"compressed by zip's method {self.method}"
            raise BadInputError(f"{self.name} is {how}, which xent does not read; unpack the archive")
        if self.size > self.stored_size * MOST_GROWTH[self.method]:
            raise self.archive.damaged()

    def damaged(self) -> BadInputError:
        return BadInputError(f"{self.name} is damaged: it fails its checksum; copy or save it again")


def open_archive(name: str, path: str) -> Archive:
    status = os.stat(path)
    return Archive(name, path, (status.st_ino, status.st_ctime_ns))


# This is cached here and not on the archive, which is sent with each Dask task.
@lru_cache(maxsize=8)
def entries(archive: Archive) -> dict[str, Entry]:
    """Lists the entries. If a key is repeated, the last entry counts."""
    with named_failure(archive.name), open(archive.path, "rb") as file:
        try:
            records = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
            raise archive.damaged() from None
        file_bytes = os.fstat(file.fileno()).st_size
        return {each.filename: _entry(archive, each, file.fileno(), file_bytes) for each in records}


def _entry(archive: Archive, record: zipfile.ZipInfo, descriptor: int, file_bytes: int) -> Entry:
    """Checks a record against its local header, since an entry lost to damage reads as an absent chunk."""
    # A damaged length can make a record swallow those that follow.
    if b"PK\1\2" in record.extra + record.comment or not 0 <= record.header_offset < file_bytes:
        raise archive.damaged()
    header = os.pread(descriptor, LOCAL_HEADER.size, record.header_offset).ljust(LOCAL_HEADER.size)
    signature, name_bytes, extra_bytes = LOCAL_HEADER.unpack(header)
    name = os.pread(descriptor, name_bytes, record.header_offset + LOCAL_HEADER.size)
    start = record.header_offset + LOCAL_HEADER.size + name_bytes + extra_bytes
    is_named_alike = record.orig_filename in (name.decode(errors="replace"), name.decode("cp437"))
    if signature != b"PK\3\4" or not is_named_alike or start + record.compress_size > file_bytes:
        raise archive.damaged()
    method = None if record.flag_bits & ENCRYPTED else record.compress_type
    return Entry(archive, record.filename, start, record.compress_size, record.file_size, record.CRC, method)


class Cursor:
    """A position in an entry's uncompressed bytes. It only moves forward."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.position, self._consumed = entry, 0, entry.start
        self._inflater: Any = None

    def copy(self) -> "Cursor":
        twin = copy(self)
        twin._inflater = self._inflater and self._inflater.copy()
        return twin

    def _stored(self, descriptor: int, most: int) -> bytes:
        left = self.entry.start + self.entry.stored_size - self._consumed
        data = os.pread(descriptor, min(most, left), self._consumed)
        self._consumed += len(data)
        return data

    def _inflated(self, descriptor: int, most: int) -> bytes:
        inflater = self._inflater = self._inflater or zlib.decompressobj(-zlib.MAX_WBITS)
        with suppress(zlib.error):
            while not inflater.eof:
                stored = inflater.unconsumed_tail or self._stored(descriptor, READ_AT_ONCE)
                if (data := inflater.decompress(stored, most)) or not stored:
                    return data
        return b""

    def read(self, descriptor: int, count: int) -> Iterator[bytes]:
        """Yields the next `count` bytes in pieces."""
        end, read = self.position + count, self._stored if self.entry.is_stored else self._inflated
        while self.position < end:
            if not (data := read(descriptor, min(end - self.position, GIVEN_AT_ONCE))):
                raise self.entry.damaged()
            self.position += len(data)
            yield data

    def fill(self, descriptor: int, out: Array) -> None:
        rest = memoryview(out)
        for data in self.read(descriptor, len(out)):
            rest[: len(data)], rest = data, rest[len(data) :]


# A lock and the restart points for each entry that was checked lately, least recently used first.
_checked: dict[Entry, tuple[threading.Lock, list[Cursor]]] = {}
_checked_lock = threading.Lock()


def verify(entry: Entry) -> list[Cursor]:
    """Checks the CRC, once for all threads, and returns the entry's restart points."""
    with _checked_lock:
        # Counting all restart points would slow down a pattern of small files, which add none.
        adds_points = entry not in _checked and entry.size >= entry.restart_gap
        lock, points = _checked[entry] = _checked.pop(entry, (threading.Lock(), []))
        while (_kept_points() if adds_points else len(_checked)) > KEPT_POINTS:
            del _checked[next(iter(_checked))]
    with lock:
        if not points:
            found, crc = [Cursor(entry)], 0
            with named_failure(entry.name), opened(entry.archive.path) as descriptor:
                for data in (cursor := Cursor(entry)).read(descriptor, entry.size):
                    crc = zlib.crc32(data, crc)
                    if cursor.position >= found[-1].position + entry.restart_gap:
                        found.append(cursor.copy())
            if crc != entry.crc:
                raise entry.damaged()
            points += found
    return points


def _kept_points() -> int:
    return sum(1 + entry.size // entry.restart_gap for entry in _checked)


def read_entry(entry: Entry, descriptor: int, offset: int, out: Array, cursor: object = None) -> Cursor:
    """Fills `out` with bytes. Pass the cursor that the last call returned, to go on from there."""
    is_whole = len(out) == entry.size
    nearest = Cursor(entry) if is_whole else next(p for p in reversed(verify(entry)) if p.position <= offset)
    if not (
        isinstance(cursor, Cursor) and cursor.entry == entry and nearest.position <= cursor.position <= offset
    ):
        cursor = nearest.copy()
    if entry.is_stored:
        read_all(descriptor, out, entry.start + offset, entry.name)
    else:
        for _ in cursor.read(descriptor, offset - cursor.position):
            pass
        cursor.fill(descriptor, out)
    if is_whole and zlib.crc32(out) != entry.crc:
        raise entry.damaged()
    return cursor
