"""What a tree of files under string keys provides, wherever it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xentcli.errors import XentError
from xentcli.stores.buffers import Buffers


class Request(NamedTuple):
    key: str
    # Negative counts from the end.
    start: int = 0
    size: int | None = None


class Folder(ABC):
    def __init__(self, root: str) -> None:
        self.root = root
        self._listed: set[str] | None = None

    def path(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def get(self, key: str) -> bytes | None:
        (data,) = self.fetch([Request(key)])
        return None if data is None else bytes(data)

    @abstractmethod
    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        """A buffer for each request, short if the file is; None for an absent file."""

    def fetch_chunks(self, requests: list[Request]) -> Iterator[Any]:
        """Like `fetch`, for files whose absence has a meaning: None only for one that is really absent."""
        for request, data in zip(requests, self.fetch(requests), strict=True):
            if data is None:
                self.confirm_absent(request.key)
            yield data

    def confirm_absent(self, key: str) -> None:
        """Raises unless the file, which could not be found, is missing from the folder's listing too."""
        if self._listed is None:
            self._listed = {listed for listed, _, _ in self.files()}
        if key in self._listed:
            raise XentError(f"{self.path(key)} is listed but cannot be found; check its storage")

    @abstractmethod
    def put(self, files: Iterable[tuple[str, Any]], buffers: Buffers, large: bool = False) -> None:
        """Write each buffer, before asking for the next. `large` is true of the tensor."""

    @abstractmethod
    def replace(self, key: str, data: bytes, synced: bool = True) -> None:
        """Write a small file whole or not at all."""

    @abstractmethod
    def remove(self, keys: list[str]) -> None: ...

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def files(self) -> Iterator[tuple[str, int, str]]:
        """The key, size and version of every file below, but for scratch files."""
