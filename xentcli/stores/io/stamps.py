"""Telling whether an input has changed."""

import os
import zlib

from xentcli.stores.io.folders import open_folder
from xentcli.stores.paths import is_url


def stamp(path: str) -> str:
    """Differs whenever the size or time of the file, or of any file in the folder, does."""
    if not is_url(path) and not os.path.isdir(path):
        status = os.stat(path)
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    # A sum needs no order, and so no memory, however many chunks there are.
    total = sum(zlib.crc32(ascii(file).encode()) for file in open_folder(path).files())
    return f"files {total:x}"
