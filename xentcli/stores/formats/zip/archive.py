"""The directory of a zip archive, held in 12 bytes for each entry however many there are.

The records are those of PKWARE's APPNOTE.TXT, section 4.3, with the zip64 extensions.
"""

import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, NamedTuple

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import BadInputError
from xentcli.stores.io.failures import named_failure

# Signature, and the directory's size and offset.
END = struct.Struct("<4s8xII2x")
END_64 = struct.Struct("<4s36xQQ")
LOCATOR_BYTES, LONGEST_COMMENT = 20, 0xFFFF
# Signature, flags, method, CRC, stored size, size, three fields' lengths, and the local header's offset.
RECORD = struct.Struct("<4s4xHH4xIIIHHH8xI")
# Signature, and the lengths of the two fields that lie between it and the data.
LOCAL_HEADER = struct.Struct("<4s22xHH")
IN_ZIP64_FIELD, ZIP64_FIELD = 0xFFFFFFFF, 1
ENCRYPTED, UTF8_NAME = 1, 1 << 11


class Record(NamedTuple):
    """What the directory says of one entry."""

    key: str
    encrypted: bool
    method: int
    crc: int
    stored_size: int
    size: int
    header_offset: int


class Archive(NamedTuple):
    # As the user wrote it.
    name: str
    path: str
    # Of the file, which another of the same name may have replaced.
    version: tuple[int, int]
    # Where the directory lies in the file.
    start: int
    stop: int
    # The bytes before the archive itself, which its offsets leave out.
    prefix: int

    def damaged(self) -> BadInputError:
        return _damaged(self.name)

    def _read_record(self, file: IO[bytes]) -> Record:
        try:
            signature, flags, method, crc, stored_size, size, *lengths, offset = RECORD.unpack(
                file.read(RECORD.size)
            )
            key, extra, _ = (file.read(length) for length in lengths)
            size, stored_size, offset = _widened([size, stored_size, offset], extra)
            text = key.decode("utf-8" if flags & UTF8_NAME else "cp437")
        except (struct.error, ValueError):
            raise self.damaged() from None
        if signature != b"PK\1\2" or self.prefix + offset + stored_size > self.start:
            raise self.damaged()
        return Record(text, bool(flags & ENCRYPTED), method, crc, stored_size, size, self.prefix + offset)

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each with its own offset. A name may come several times, and then the last counts."""
        with named_failure(self.name), open(self.path, "rb") as file:
            file.seek(self.start)
            while (offset := file.tell()) < self.stop:
                yield offset, self._read_record(file)

    def find(self, file: IO[bytes], key: str) -> Record | None:
        hashes, offsets = _lookup_table(self)
        wanted = np.uint32(_hash(key))
        for offset in offsets[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")][::-1]:
            file.seek(offset)
            if (record := self._read_record(file)).key == key:
                return record
        return None

    def data_offset(self, descriptor: int, record: Record) -> int:
        """The local header's fields may differ in length from the directory's."""
        header = os.pread(descriptor, LOCAL_HEADER.size, record.header_offset).ljust(LOCAL_HEADER.size)
        signature, name_bytes, extra_bytes = LOCAL_HEADER.unpack(header)
        start: int = record.header_offset + LOCAL_HEADER.size + name_bytes + extra_bytes
        # A name that was changed in the directory would make the entry vanish, and a chunk the fill value.
        name = os.pread(descriptor, name_bytes, record.header_offset + LOCAL_HEADER.size)
        if signature != b"PK\3\4" or record.key not in (name.decode(errors="replace"), name.decode("cp437")):
            raise self.damaged()
        if start + record.stored_size > self.start:
            raise self.damaged()
        return start


def _damaged(name: str) -> BadInputError:
    return BadInputError(f"{name} is not a zip archive, or is damaged; copy or save it again")


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Those too large for 32 bits are in an extra field, in this order."""
    while IN_ZIP64_FIELD in numbers and extra:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == ZIP64_FIELD:
            wide = list(struct.unpack_from(f"<{numbers.count(IN_ZIP64_FIELD)}Q", extra, 4))
            return [wide.pop(0) if number == IN_ZIP64_FIELD else number for number in numbers]
        extra = extra[4 + length :]
    return numbers


def _hash(key: str) -> int:
    return zlib.crc32(key.encode(errors="replace"))


# Not on the archive, of which each Dask task brings its own copy.
@lru_cache(maxsize=8)
def _lookup_table(archive: Archive) -> tuple[Array, Array]:
    """The hashes of the names, ascending, and the offsets of their records."""
    hashes, offsets = array("I"), array("q")
    with open(archive.path, "rb") as file:
        for offset, record in archive.records():
            archive.data_offset(file.fileno(), record)
            hashes.append(_hash(record.key))
            offsets.append(offset)
    order = np.argsort(hashes, kind="stable")
    return np.asarray(hashes)[order], np.asarray(offsets)[order]


def open_archive(name: str, path: str) -> Archive:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        tail_start = file.seek(
            max(0, status.st_size - END_64.size - LOCATOR_BYTES - END.size - LONGEST_COMMENT)
        )
        tail = file.read()
    if (end := tail.rfind(b"PK\5\6", 0, max(0, len(tail) - END.size + 4))) < 0:
        raise _damaged(name)
    _, size, offset = END.unpack_from(tail, end)
    if (end_64 := end - LOCATOR_BYTES - END_64.size) >= 0 and tail.startswith(b"PK\6\7", end - LOCATOR_BYTES):
        end, (_, size, offset) = end_64, END_64.unpack_from(tail, end_64)
    stop = tail_start + end
    if size + offset > stop:
        raise _damaged(name)
    return Archive(name, path, (status.st_ino, status.st_ctime_ns), stop - size, stop, stop - size - offset)
