"""Telling whether a file or a folder has changed, without reading all of it."""

import heapq
import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from xentcli.errors import XentError
from xentcli.stores.io.durable import opened
from xentcli.stores.io.filesystems import is_dependable
from xentcli.stores.io.folders import LocalFolder, NoListingError, Request, open_folder
from xentcli.stores.io.reading import read_bytes
from xentcli.stores.paths import ZARR_MARKERS, is_url

SAMPLED_FILES, SAMPLED_PIECES, PIECE_BYTES = 8, 5, 4096
# The prefix of the stamp of a URL that cannot be listed.
UNLISTED = "metadata "
# This caches `is_dependable`, since a pattern's files are surveyed at every checkpoint.
_dependable_devices: dict[int, bool] = {}


class Survey(NamedTuple):
    """The state of a path at one moment. The numbers are checksums over its files."""

    # Sizes and modification times. Journals store this, as it outlasts a new mount or a faithful copy.
    stamp: str
    # Inodes and change times may differ after a new mount, but no program can set them back.
    inodes: int = 0
    change_times: int = 0
    # Modes, owners and link counts. Changing these moves the change time without changing any data.
    attributes: int = 0
    of_file: bool = False
    is_dependable: bool = False

    def differs_from(self, earlier: "Survey") -> bool:
        rewritten = self.change_times != earlier.change_times and self.attributes == earlier.attributes
        return self.stamp != earlier.stamp or self.inodes != earlier.inodes or rewritten


def stamp(path: str) -> str:
    """Returns text that changes with the size or time of the file, or of any file in the folder."""
    return survey(path).stamp


def survey(path: str) -> Survey:
    if is_url(path):
        return _survey_url(path)
    if (status := os.stat(path)).st_dev not in _dependable_devices:
        _dependable_devices[status.st_dev] = is_dependable(path)
    dependable = _dependable_devices[status.st_dev]
    if not stat.S_ISDIR(status.st_mode):
        text = f"{status.st_size} bytes at {status.st_mtime_ns}"
        return Survey(
            text, dependable and status.st_ino, status.st_ctime_ns, _attributes(status), True, dependable
        )
    # Sums need no order, and so no memory, however many chunks there are.
    files = inodes = change_times = attributes = 0
    for key, entry in LocalFolder(path).entries():
        status = entry.stat()
        if not stat.S_ISDIR(status.st_mode):
            files += _checksum((key, status.st_size, str(status.st_mtime_ns)))
        elif not (dependable and (entry.name == "c" or entry.name.isdigit())):
            # Watch only the folders of chunks: while one is moved away, its chunks seem absent.
            continue
        inodes += dependable and hash((key, status.st_ino))
        change_times += status.st_ctime_ns
        attributes += _attributes(status)
    return Survey(f"files {files:x}", inodes, change_times, attributes, False, dependable)


def _attributes(status: os.stat_result) -> int:
    return hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink))


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _survey_url(url: str) -> Survey:
    folder = open_folder(url)
    try:
        files = sum(map(_checksum, folder.files()))
    except NoListingError:
        documents = list(folder.fetch([Request(key) for key in ZARR_MARKERS]))
        if any(documents):
            return Survey(f"{UNLISTED}{_checksum(documents):x}")
        files = 0
    if not files:
        raise XentError(f"{url} can no longer be found; check the address, bucket and credentials")
    return Survey(f"files {files:x}")


def sample(path: str) -> str:
    """Checksums a few pieces of a path, to tell apart most files of the same size and time."""
    if is_url(path):
        return _sample_url(path)
    files = [path]
    if os.path.isdir(path):
        folder = LocalFolder(path)
        # Choosing by checksum spreads the files over the array, whatever the order of the listing.
        files = [
            folder.path(key) for key in heapq.nsmallest(SAMPLED_FILES, folder.file_keys(), key=_checksum)
        ]
    total = 0
    for piece in (piece for file in files for piece in _pieces(file)):
        total = zlib.crc32(piece, total)
    return f"{total:08x}"


def _sample_url(url: str) -> str:
    """Checksums the metadata and the start of the first chunk, trying each key that it may have."""
    folder, rank = open_folder(url), 0
    documents = [Request(key) for key in ZARR_MARKERS]
    with suppress(ValueError, TypeError, KeyError):
        rank = len(json.loads(next(filter(None, folder.fetch(documents)), "{}"))["shape"])
    zeros = ["0"] * rank
    keys = sorted({mark.join(parts) or "0" for mark in "./" for parts in (zeros, ["c", *zeros])})
    # Fetch them with the metadata, so that S3's "forbidden" for absent keys counts as absence.
    found = folder.fetch([*documents, *(Request(key, 0, PIECE_BYTES) for key in keys)])
    return f"{_checksum(list(found)):08x}"


def _pieces(path: str) -> Iterator[bytes]:
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with opened(path) as descriptor:
            last = max(0, os.fstat(descriptor).st_size - PIECE_BYTES)
            for offset in sorted({last * n // (SAMPLED_PIECES - 1) for n in range(SAMPLED_PIECES)}):
                yield read_bytes(descriptor, PIECE_BYTES, offset)
