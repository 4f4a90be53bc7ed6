"""Turning the operating system's errors into one message with a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from xentcli.errors import XentError

REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EFBIG: "raise the limit on file size, or write Zarr",
    errno.EACCES: "check the permissions",
    errno.EPERM: "check the permissions",
    errno.EROFS: "write somewhere else",
}


@contextmanager
def named_failure(name: str | None = None) -> Iterator[None]:
    """Turns the system's errors into one message, under the name that the user knows."""
    try:
        yield
    except OSError as error:
        remedy = REMEDIES.get(error.errno or 0, "check the path and its storage")
        subject = name or error.filename
        raise XentError(f"{f'{subject}: ' if subject else ''}{error.strerror or error}; {remedy}") from error
