"""Turning the operating system's errors into one message with a remedy."""

import errno

from xentcli.errors import XentError

REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EFBIG: "raise the limit on file size, or write Zarr",
    errno.EACCES: "check the permissions",
    errno.EPERM: "check the permissions",
    errno.EROFS: "write somewhere else",
}


class named_failure:
    """Turns the system's errors within a `with` into one message, under the name that the user knows."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OSError):
            remedy = REMEDIES.get(error.errno or 0, "check the path and its storage")
            prefix = f"{subject}: " if (subject := self.name or error.filename) else ""
            raise XentError(f"{prefix}{error.strerror or error}; {remedy}") from error
