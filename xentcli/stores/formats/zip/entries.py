"""One entry of a zip archive, read at any offset whether or not it is compressed."""

import bz2
import lzma
import os
import threading
import zlib
from typing import Any, NamedTuple

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.formats.zip.archive import Archive, Record
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.reading import as_bytes, read_all

STORED, DEFLATED, BZIP2, LZMA = 0, 8, 12, 14
MOST_GROWTH = {STORED: 1, DEFLATED: 1032, BZIP2: 1 << 26, LZMA: 1 << 14}
STEP = 64 << 10
# A restart point holds the inflater's window and some input: about 100 kB.
RESTART_POINTS, KEPT_POINTS, LEAST_RESTART_GAP = 64, 512, 1 << 20
# A version, a length, and five bytes of settings.
LZMA_HEADER_BYTES = 9


class Entry(NamedTuple):
    name: str
    archive: Archive
    record: Record
    # Of its stored bytes in the archive's file.
    start: int

    def damaged(self) -> BadInputError:
        return BadInputError(f"{self.name} is damaged: it fails its checksum; copy or save it again")


def open_entry(name: str, archive: Archive, record: Record, descriptor: int) -> Entry:
    if record.encrypted or record.method not in MOST_GROWTH:
        how = "encrypted" if record.encrypted else f"compressed by zip's method {record.method}"
        raise BadInputError(f"{name} is {how}, which xent does not read; unpack the archive")
    if record.size > record.stored_size * MOST_GROWTH[record.method]:
        raise archive.damaged()
    return Entry(name, archive, record, archive.data_offset(descriptor, record))


def _lzma_stream(header: bytes) -> Any:
    rest, literal_context = divmod(header[4], 9)
    position, literal_position = divmod(rest, 5)
    settings = {"lc": literal_context, "lp": literal_position, "pb": position}
    settings |= {"id": lzma.FILTER_LZMA1, "dict_size": int.from_bytes(header[5:], "little")}
    return lzma.LZMADecompressor(lzma.FORMAT_RAW, None, [settings])


class Cursor:
    """A position in an entry's uncompressed bytes. It only moves forward."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.position, self._consumed = entry, 0, entry.start
        self._stream: Any = None

    def copy(self) -> "Cursor":
        """Only at the start, or in deflated data: the other decompressors cannot be copied."""
        twin = Cursor(self.entry)
        twin.position, twin._consumed, twin._stream = (
            self.position,
            self._consumed,
            self._stream and self._stream.copy(),
        )
        return twin

    def _stored(self, descriptor: int, most: int) -> bytes:
        left = self.entry.start + self.entry.record.stored_size - self._consumed
        data = os.pread(descriptor, min(most, left), self._consumed)
        self._consumed += len(data)
        return data

    def _decompressed(self, descriptor: int, most: int) -> bytes:
        method = self.entry.record.method
        if self._stream is None and method == LZMA:
            self._stream = _lzma_stream(self._stored(descriptor, LZMA_HEADER_BYTES))
        elif self._stream is None:
            self._stream = bz2.BZ2Decompressor() if method == BZIP2 else zlib.decompressobj(-zlib.MAX_WBITS)
        stream = self._stream
        while not stream.eof:
            if method == DEFLATED:
                stored = stream.unconsumed_tail or self._stored(descriptor, STEP)
                starved = not stored
            else:
                stored = self._stored(descriptor, STEP) if stream.needs_input else b""
                starved = stream.needs_input and not stored
            if (data := stream.decompress(stored, most)) or starved:
                return bytes(data)
        return b""

    def advance(self, descriptor: int, most: int = 4 * STEP) -> bytes:
        """At least one byte."""
        read = self._stored if self.entry.record.method == STORED else self._decompressed
        try:
            data = read(descriptor, min(most, 4 * STEP))
        except (zlib.error, lzma.LZMAError, IndexError, OSError) as error:
            # bz2 reports damage as an OSError that has no number.
            if getattr(error, "errno", None):
                raise
            data = b""
        if not data:
            raise self.entry.damaged()
        self.position += len(data)
        return data

    def fill(self, descriptor: int, out: Array) -> None:
        rest = memoryview(as_bytes(out))
        while rest:
            data = self.advance(descriptor, len(rest))
            rest[: len(data)] = data
            rest = rest[len(data) :]


class _Check:
    """One pass over an entry, which checks its CRC and notes where inflating can start again."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.lock = entry, threading.Lock()
        self.points: list[Cursor] = []
        self.gap = max(LEAST_RESTART_GAP, entry.record.size // RESTART_POINTS)
        self.weight = 1 + (entry.record.method == DEFLATED) * (entry.record.size // self.gap)

    def run(self) -> list[Cursor]:
        entry, record, cursor = self.entry, self.entry.record, Cursor(self.entry)
        points, crc = [cursor.copy()], 0
        with named_failure(entry.name), opened(entry.archive.path) as descriptor:
            while cursor.position < record.size:
                crc = zlib.crc32(cursor.advance(descriptor), crc)
                if record.method == DEFLATED and cursor.position >= points[-1].position + self.gap:
                    points.append(cursor.copy())
        if crc != record.crc:
            raise entry.damaged()
        return points


# The latest last. Not on the entries: each Dask task brings its own copy of those.
_checks: dict[Entry, _Check] = {}
_checks_lock = threading.Lock()


def verify(entry: Entry) -> list[Cursor]:
    """Checks the CRC, once for all threads. Returns the places from which the entry can be read."""
    with _checks_lock:
        known = _checks.pop(entry, None)
        check = _checks[entry] = known or _Check(entry)
        while not known and sum(each.weight for each in _checks.values()) > KEPT_POINTS:
            del _checks[next(iter(_checks))]
    with check.lock:
        check.points = check.points or check.run()
    return check.points


def read_whole(entry: Entry, descriptor: int, out: Array) -> None:
    if entry.record.method == STORED:
        read_all(descriptor, out, entry.start, entry.name)
    else:
        Cursor(entry).fill(descriptor, out)
    if zlib.crc32(out) != entry.record.crc:
        raise entry.damaged()


def read_part(entry: Entry, descriptor: int, offset: int, out: Array, cursor: object) -> Cursor | None:
    """`cursor` is what the last call returned, from which this one may go on."""
    nearest = next(point for point in reversed(verify(entry)) if point.position <= offset)
    if entry.record.method == STORED:
        read_all(descriptor, out, entry.start + offset, entry.name)
        return None
    if not (
        isinstance(cursor, Cursor) and cursor.entry == entry and nearest.position <= cursor.position <= offset
    ):
        cursor = nearest.copy()
    while cursor.position < offset:
        cursor.advance(descriptor, offset - cursor.position)
    cursor.fill(descriptor, out)
    return cursor
