"""What a tree of files under string keys provides, wherever it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from xentcli.errors import XentError


class Request(NamedTuple):
    key: str
    # A negative start counts from the end.
    start: int = 0
    size: int | None = None
    # The largest valid size. A folder that inflates its files stops one byte past it.
    most: int | None = None


class NoListingError(XentError):
    """The store serves its files, but will not say which there are."""

    @classmethod
    def of(cls, root: str) -> "NoListingError":
        return cls(f"{root} cannot be listed, which outputs and groups need; allow that, or read one array")


class Folder(ABC):
    """Local and remote folders can also `put`, `replace` and `remove` files. One in a zip archive cannot."""

    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def below(self, key: str) -> "Folder":
        return type(self)(self.path(key)) if key else self

    @property
    def holder(self) -> str:
        """The path or URL to watch for changes to any of the files."""
        return self.root

    def get(self, key: str) -> bytes | None:
        (data,) = self.fetch([Request(key)])
        return None if data is None else bytes(data)

    @abstractmethod
    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        """Yields a buffer for each request, cut short where the file ends, or None for an absent file."""

    def fetch_chunks(self, requests: list[Request]) -> Iterator[Any]:
        """Like `fetch`, but a file to which access is denied never counts as absent."""
        return self.fetch(requests)

    def file_keys(self) -> Iterator[str]:
        """The keys that `files` gives."""
        return (key for key, _, _ in self.files())

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def files(self) -> Iterator[tuple[str, int, str]]:
        """Yields the key, size and version of every file below, except scratch files."""
