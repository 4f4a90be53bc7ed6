"""Folders at any fsspec URL."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from xentcli.errors import XentError
from xentcli.stores.buffers import Buffers
from xentcli.stores.io.folders.protocol import Folder, Request
from xentcli.stores.paths import is_scratch

# Requests in flight for each thread.
CONCURRENCY = 32
VERSION_FIELDS = ("ETag", "etag", "LastModified", "last_modified", "mtime", "updated", "created")


@cache
def _filesystem(protocol: str) -> Any:
    options: dict[str, Any] = {
        # To split a download, s3fs would first ask for the size of every chunk.
        "s3": {"config_kwargs": {"max_pool_connections": 256}, "max_concurrency": 1},
        "file": {"auto_mkdir": True},
    }
    try:
        import fsspec

        # Other processes write here too, so a remembered listing would lie.
        return fsspec.filesystem(protocol, use_listings_cache=False, **options.get(protocol, {}))
    except (ImportError, ValueError) as error:
        if protocol == "s3":
            raise XentError("s3:// needs s3fs; install xent's s3 extra, or pip install s3fs") from error
        raise XentError(f"{protocol}:// cannot be opened: {error}; install its fsspec package") from error


class RemoteFolder(Folder):
    @contextmanager
    def _store(self) -> Iterator[Any]:
        store = _filesystem(self.root.partition("://")[0])
        try:
            yield store
        except Exception as error:  # Each store's client has exceptions of its own.
            cause = str(error) or type(error).__name__
            raise XentError(f"{self.root}: {cause}; check the address, bucket and credentials") from error

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        for first in range(0, len(requests), CONCURRENCY):
            batch = requests[first : first + CONCURRENCY]
            paths, starts = [self.path(r.key) for r in batch], [r.start or None for r in batch]
            ends = [None if r.size is None or r.start < 0 else r.start + r.size for r in batch]
            with self._store() as store:
                replies = [_data(reply) for reply in store.cat_ranges(paths, starts, ends, on_error="return")]
            yield from replies

    def put(self, files: Iterable[tuple[str, Any]], buffers: Buffers, large: bool = False) -> None:
        contents = {self.path(key): bytes(data) for key, data in files}
        with self._store() as store, buffers.waiting():
            store.pipe(contents, **({"batch_size": CONCURRENCY} if store.async_impl else {}))

    def replace(self, key: str, data: bytes, synced: bool = True) -> None:
        self.put([(key, data)], Buffers())

    def remove(self, keys: list[str]) -> None:
        if keys:
            with self._store() as store, suppress(FileNotFoundError):
                store.rm([self.path(key) for key in keys])

    def subfolders(self) -> list[str]:
        with self._store() as store:
            entries = store.ls(self.root, detail=True)
        names = (
            entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory"
        )
        return [name for name in names if not is_scratch(name)]

    def files(self) -> Iterator[tuple[str, int, str]]:
        with self._store() as store:
            prefix = store._strip_protocol(self.root).rstrip("/") + "/"
            found = store.find(self.root, detail=True)
        for path, entry in found.items():
            if path.startswith(prefix) and not path.endswith("/") and not is_scratch(path.rpartition("/")[2]):
                version = next((entry[field] for field in VERSION_FIELDS if field in entry), "")
                yield path.removeprefix(prefix), entry["size"], str(version)


def _data(reply: Any) -> Any:
    if isinstance(reply, FileNotFoundError | NotADirectoryError):
        return None
    if isinstance(reply, Exception):
        raise reply
    return reply
