"""NumPy's .npz archives, read at any offset whether or not they are compressed."""

import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box
from xentcli.stores.buffers import Buffers
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.formats.npy import Header, read_header
from xentcli.stores.io.durable import opened
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.reading import as_bytes
from xentcli.stores.protocol import Container, Source

STEP = 64 << 10
# A restart point holds the inflater's window and some input: about 100 kB.
RESTART_POINTS, KEPT_POINTS, LEAST_RESTART_GAP = 64, 512, 1 << 20
MOST_DEFLATION = 1032
DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError, OverflowError,
)  # fmt: skip


class _Entry(NamedTuple):
    name: str
    path: str
    # Of the file, which another of the same name may have replaced.
    version: tuple[int, int]
    start: int
    stop: int
    size: int
    crc: int
    deflated: bool

    def damaged(self) -> BadInputError:
        return BadInputError(f"{self.name} is damaged: it fails its checksum; copy or save it again")


class _Cursor:
    """A position in an entry's uncompressed bytes."""

    def __init__(self, entry: _Entry, position: int, consumed: int, inflater: Any) -> None:
        self.entry, self.position, self.consumed, self.inflater = entry, position, consumed, inflater

    def copy(self) -> "_Cursor":
        return _Cursor(self.entry, self.position, self.consumed, self.inflater.copy())

    def advance(self, descriptor: int, most: int) -> bytes:
        while True:
            stored = self.inflater.unconsumed_tail
            if not stored:
                stored = os.pread(descriptor, min(STEP, self.entry.stop - self.consumed), self.consumed)
                self.consumed += len(stored)
            try:
                data: bytes = self.inflater.decompress(stored, most) if self.entry.deflated else stored
            except zlib.error:
                raise self.entry.damaged() from None
            if data:
                self.position += len(data)
                return data
            if not stored or self.inflater.eof:
                raise self.entry.damaged()


class _Check:
    """One pass over an entry, which checks its CRC and notes where inflating can start again."""

    def __init__(self, entry: _Entry) -> None:
        self.entry, self.lock = entry, threading.Lock()
        self.points: list[_Cursor] = []
        self.gap = max(LEAST_RESTART_GAP, entry.size // RESTART_POINTS)
        self.weight = 1 + entry.deflated * (entry.size // self.gap)

    def run(self) -> list[_Cursor]:
        entry = self.entry
        cursor = _Cursor(entry, 0, entry.start, zlib.decompressobj(-zlib.MAX_WBITS))
        points, crc = [cursor.copy()], 0
        with named_failure(entry.name), opened(entry.path) as descriptor:
            while cursor.position < entry.size:
                crc = zlib.crc32(cursor.advance(descriptor, 4 * STEP), crc)
                if entry.deflated and cursor.position >= points[-1].position + self.gap:
                    points.append(cursor.copy())
        if crc != entry.crc:
            raise entry.damaged()
        return points


# The latest last. Not on the members: each Dask task brings its own copy of those.
_checks: dict[_Entry, _Check] = {}
_checks_lock = threading.Lock()


def _restart_points(entry: _Entry) -> list[_Cursor]:
    with _checks_lock:
        known = _checks.pop(entry, None)
        check = _checks[entry] = known or _Check(entry)
        while not known and sum(each.weight for each in _checks.values()) > KEPT_POINTS:
            del _checks[next(iter(_checks))]
    with check.lock:
        check.points = check.points or check.run()
    return check.points


class _Member(FlatSource):
    def __init__(self, entry: _Entry, header: Header) -> None:
        offset = header.size + (0 if entry.deflated else entry.start)
        super().__init__(entry.name, entry.path, offset, header.shape, header.stored, header.fortran)
        self.entry = entry

    def view(self, box: Box) -> Array | None:
        _restart_points(self.entry)
        return None if self.entry.deflated else super().view(box)

    def _read_runs(self, runs: Iterable[tuple[int, Array]], buffers: Buffers, slot: str) -> None:
        points = _restart_points(self.entry)
        if not self.entry.deflated:
            return super()._read_runs(runs, buffers, slot)
        cursor = buffers.memo.pop(slot, None)
        if not isinstance(cursor, _Cursor) or cursor.entry != self.entry:
            cursor = points[0].copy()
        with opened(self.entry.path) as descriptor:
            for offset, out in runs:
                nearest = next(point for point in reversed(points) if point.position <= offset)
                if not nearest.position <= cursor.position <= offset:
                    cursor = nearest.copy()
                while cursor.position < offset:
                    cursor.advance(descriptor, min(4 * STEP, offset - cursor.position))
                rest = memoryview(as_bytes(out))
                while rest:
                    data = cursor.advance(descriptor, min(4 * STEP, len(rest)))
                    rest[: len(data)] = data
                    rest = rest[len(data) :]
        buffers.memo[slot] = cursor


def open_npz(name: str, path: str) -> Container:
    members: dict[str, Source] = {}
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        try:
            archive = zipfile.ZipFile(file)
            for info in archive.infolist():
                if not info.filename.endswith(".npy"):
                    continue
                key = info.filename.removesuffix(".npy")
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise BadInputError(f"{name} is compressed in a way that NumPy does not; use numpy.savez")
                with archive.open(info) as member:
                    header = read_header(member, info.file_size, f"{name}/{key}")
                # The local header's two variable fields may differ from the directory's.
                lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, info.header_offset + 26))
                start = info.header_offset + 30 + sum(lengths)
                sizes = (start, start + info.compress_size, info.file_size, info.CRC)
                deflated = info.compress_type == zipfile.ZIP_DEFLATED
                most = info.compress_size * (MOST_DEFLATION if deflated else 1)
                if sizes[1] > status.st_size or info.file_size > most:
                    raise ValueError
                members[key] = _Member(
                    _Entry(f"{name}/{key}", path, (status.st_ino, status.st_ctime_ns), *sizes, deflated),
                    header,
                )
        except DAMAGE:
            raise BadInputError(
                f"{name} is not a .npz archive, or is damaged; copy or save it again"
            ) from None
    return Container(name, members, path)
