"""What a tree of files under string keys provides, wherever it is stored."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import XentError


class Request(NamedTuple):
    key: str
    # Negative counts from the end.
    start: int = 0
    size: int | None = None
    # More than this would be damage, so a folder that inflates its files stops one byte past it.
    most: int | None = None


class NoListingError(XentError):
    """The store serves its files, but will not say which there are."""

    @classmethod
    def of(cls, root: str) -> "NoListingError":
        return cls(f"{root} cannot be listed, which outputs and groups need; allow that, or read one array")


_listing = threading.Lock()


def _hashed(key: str) -> int:
    from hashlib import blake2b

    return int.from_bytes(blake2b(key.encode(errors="surrogateescape"), digest_size=7).digest())


class Folder(ABC):
    """Local and remote folders can also `put`, `replace` and `remove` files. One in a zip archive cannot."""

    def __init__(self, root: str) -> None:
        self.root = root
        # Sorted hashes of the keys, which take 8 bytes each. Made when a chunk is first found absent.
        self._listed: Array | None = None

    def path(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def below(self, key: str) -> "Folder":
        return type(self)(self.path(key)) if key else self

    @property
    def holder(self) -> str:
        """The path or URL that changes when any of the files does."""
        return self.root

    def get(self, key: str) -> bytes | None:
        (data,) = self.fetch([Request(key)])
        return None if data is None else bytes(data)

    @abstractmethod
    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        """A buffer for each request, short if the file is; None for an absent file."""

    def fetch_chunks(self, requests: list[Request]) -> Iterator[Any]:
        """Like `fetch`, for files whose absence has a meaning: None only for one that is really absent."""
        for request, data in zip(requests, self._fetch_strictly(requests), strict=True):
            if data is None:
                self.confirm_absent(request.key)
            yield data

    def _fetch_strictly(self, requests: list[Request]) -> Iterator[Any]:
        """`fetch`, without any leniency that is fair to metadata alone."""
        return self.fetch(requests)

    def confirm_absent(self, key: str) -> None:
        """Raises unless the file, which could not be found, is missing from the folder's listing too."""
        with _listing:
            if self._listed is None:
                self._listed = self._hash_keys()
        if len(self._listed):
            place = self._listed.searchsorted(hashed := _hashed(key))
            if place < len(self._listed) and self._listed[place] == hashed:
                raise XentError(f"{self.path(key)} is listed but cannot be found; check its storage")

    def _hash_keys(self) -> Array:
        try:
            hashes = np.fromiter(map(_hashed, self.keys()), np.int64)
        except NoListingError:
            return np.empty(0, np.int64)
        # Its metadata was read earlier, so an empty listing means that the folder has gone.
        if not len(hashes):
            raise XentError(f"{self.root} can no longer be found; check its storage")
        hashes.sort()
        return hashes

    def keys(self) -> Iterator[str]:
        """The keys that `files` gives."""
        return (key for key, _, _ in self.files())

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def files(self) -> Iterator[tuple[str, int, str]]:
        """The key, size and version of every file below, but for scratch files."""
