"""Folders at any fsspec URL.

Keys are literal. fsspec's `rm`, `cat`, `get` and `copy` take `*`, `?` and `[1]` for patterns, so none
of them is ever called.
"""

import errno
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from xentcli.errors import XentError
from xentcli.printable import redacted
from xentcli.stores.buffers import Buffers
from xentcli.stores.io.folders.protocol import Folder, NoListingError, Request
from xentcli.stores.io.headers import note
from xentcli.stores.paths import is_scratch

# Requests in flight for each thread.
CONCURRENCY = 32
CONCURRENT_COPIES = 128
KEYS_PER_S3_DELETE = 1000
# The tries at a request while S3 is busy or failing. Together they take about half a minute.
TRIES = 10
TRANSIENT_CODES = ("InternalError", "ServiceUnavailable", "SlowDown", "RequestTimeout", "500", "503")
LOST_RACE_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey", "404")
WEB, S3 = ("http", "https"), ("s3", "s3a")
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

        # Other processes write here too, so a cached listing would be stale.
        store = fsspec.filesystem(protocol, use_listings_cache=False, **options.get(protocol, {}))
    except (ImportError, TypeError, ValueError) as error:
        if protocol == "s3":
            raise XentError("s3:// needs s3fs; install xent's s3 extra, or pip install s3fs") from error
        raise XentError(f"{protocol}:// cannot be opened: {error}; install its fsspec package") from error
    if protocol == "s3":
        store.retries = TRIES
    return store


def _s3_code(error: BaseException) -> str | None:
    """s3fs turns S3's errors into Python's, and keeps the original as the cause."""
    response = getattr(error.__cause__, "response", None)
    return response["Error"].get("Code") if isinstance(response, dict) else None


class RemoteFolder(Folder):
    @property
    def _protocol(self) -> str:
        return self.root.partition("://")[0]

    @contextmanager
    def _store(self) -> Iterator[Any]:
        if self._protocol not in WEB and redacted(self.root) != self.root:
            raise XentError(
                f"{self.root}: only an http or https address may hold credentials; "
                "give them in the store's own variables or files"
            )
        store = _filesystem(self._protocol)
        try:
            yield store
        except XentError:
            raise
        except Exception as error:  # Each store's client has exceptions of its own.
            cause, remedy = str(error) or type(error).__name__, "check the address, bucket and credentials"
            if _s3_code(error) in TRANSIENT_CODES:
                remedy = "the store is busy or failing, so try later"
            # Not chained: a traceback would show the client's own message, with any credentials in the URL.
            raise XentError(f"{self.root}: {cause}; {remedy}") from None

    def _replies(self, store: Any, requests: list[Request]) -> list[Any]:
        """Returns bytes or an exception for each request."""
        paths, starts = [self.path(r.key) for r in requests], [r.start or None for r in requests]
        ends = [None if r.size is None or r.start < 0 else r.start + r.size for r in requests]
        replies = store.cat_ranges(paths, starts, ends, on_error="return")
        return [_asked_for(*pair) for pair in zip(requests, replies, strict=True)]

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        found = self._fetch_documents(requests)
        if requests:
            digest = hash(found)
            note(self.path(requests[0].key), lambda: hash(self._fetch_documents(requests)) == digest)
        return iter(found)

    def _fetch_documents(self, requests: list[Request]) -> tuple[bytes | None, ...]:
        with self._store() as store:
            replies = self._replies(store, requests)
            # Without the right to list a bucket, S3 answers "forbidden" for every absent key.
            readable = [None if isinstance(reply, PermissionError) else reply for reply in replies]
            if None in readable and bytes in map(type, readable) and not self._is_listable():
                replies = readable
            return tuple(map(_data, replies))

    def fetch_chunks(self, requests: list[Request]) -> Iterator[Any]:
        for first in range(0, len(requests), CONCURRENCY):
            with self._store() as store:
                found = list(map(_data, self._replies(store, requests[first : first + CONCURRENCY])))
            yield from found

    def put(self, files: Iterable[tuple[str, Any]], buffers: Buffers, large: bool = False) -> None:
        contents = {self.path(key): bytes(data) for key, data in files}
        with self._store() as store, buffers.waiting():
            store.pipe(contents, **({"batch_size": CONCURRENCY} if store.async_impl else {}))

    def replace(self, key: str, data: bytes) -> None:
        self.put([(key, data)], Buffers())

    def swap(self, key: str, old: str | None, new: str) -> bool:
        """Writes `new` if the file still holds `old`, where None means absent. On S3 this is atomic."""
        if self._protocol in S3:
            with self._store() as store:
                done = _swap_on_s3(store, self.path(key), old, new)
            if done is not None:
                # If the answer to our write was lost, its retry is refused although the write succeeded.
                return done or self.get(key) == new.encode()
        if self.get(key) != (None if old is None else old.encode()):
            return False
        self.replace(key, new.encode())
        return True

    def copy_to(self, other: "RemoteFolder") -> None:
        """Copies all the files on the server, without downloading them."""
        with self._store() as store, ThreadPoolExecutor(CONCURRENT_COPIES) as pool:
            list(pool.map(lambda key: store.cp_file(self.path(key), other.path(key)), self.file_keys()))

    def clear(self) -> None:
        """Removes all the files, and checks that they are gone."""
        self.remove(keys := sorted(self.file_keys()))
        if keys and (left := next(self.file_keys(), None)):
            raise XentError(f"{self.path(left)} is still there after it was deleted; remove it")

    def remove(self, keys: list[str]) -> None:
        paths = [self.path(key) for key in keys]
        with self._store() as store, ThreadPoolExecutor(CONCURRENCY) as pool:
            if self._protocol in S3:
                for first in range(0, len(paths), KEYS_PER_S3_DELETE):
                    _remove_from_s3(store, paths[first : first + KEYS_PER_S3_DELETE])
            else:
                list(pool.map(lambda path: _remove_one(store, path), paths))

    @contextmanager
    def _listing(self) -> Iterator[Any]:
        with self._store() as store:
            try:
                yield store
            except Exception as error:
                refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.ENOSYS
                # A web server lists a folder, if at all, as a page of links.
                if refused or self._protocol in WEB:
                    raise NoListingError.of(self.root) from None
                raise

    def _is_listable(self) -> bool:
        try:
            self.subfolders()
        except NoListingError:
            return False
        return True

    def subfolders(self) -> list[str]:
        with self._listing() as store:
            entries = store.ls(self.root, detail=True)
        names = (
            each["name"].rstrip("/").rpartition("/")[2] for each in entries if each["type"] == "directory"
        )
        return [name for name in names if not is_scratch(name)]

    def files(self) -> Iterator[tuple[str, int, str]]:
        with self._listing() as store:
            prefix = store._strip_protocol(self.root).rstrip("/") + "/"
            found = {
                path.removeprefix(prefix): entry
                for path, entry in store.find(self.root, detail=True).items()
                if path.startswith(prefix) and not path.endswith("/")
            }
        if not found and self._protocol in WEB:
            raise NoListingError.of(self.root)
        for key, entry in found.items():
            if not any(map(is_scratch, key.split("/"))):
                version = next((entry[field] for field in VERSION_FIELDS if field in entry), "")
                yield key, entry["size"], str(version)


def _asked_for(request: Request, reply: Any) -> Any:
    """Cuts the reply to the requested range, since a web server may send the whole file."""
    if isinstance(reply, bytes) and request.size is not None and len(reply) > request.size:
        return reply[request.start :][: request.size]
    return reply


def _data(reply: Any) -> Any:
    # s3fs also raises FileNotFoundError for a missing bucket, which must not count as an absent file.
    is_absent = isinstance(reply, FileNotFoundError | NotADirectoryError)
    if is_absent and _s3_code(reply) in (None, "NoSuchKey", "404"):
        return None
    if isinstance(reply, BaseException):
        raise reply
    return reply


def _remove_one(store: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        store.rm_file(path)


def _swap_on_s3(store: Any, path: str, old: str | None, new: str) -> bool | None:
    """Returns None if the provider has no conditional writes."""
    bucket, key, _ = store.split_path(path)
    condition = {"IfNoneMatch": "*"}
    try:
        if old is not None:
            # Get the ETag before comparing the text, so that a write in between makes ours fail.
            condition = {"IfMatch": store.call_s3("head_object", Bucket=bucket, Key=key)["ETag"]}
            if store.cat_file(path) != old.encode():
                return False
        store.call_s3("put_object", Bucket=bucket, Key=key, Body=new.encode(), **condition)
    except OSError as error:
        if _s3_code(error) == "NotImplemented":
            return None
        if isinstance(error, FileExistsError) or _s3_code(error) in LOST_RACE_CODES:
            return False
        raise
    return True


def _remove_from_s3(store: Any, paths: list[str]) -> None:
    """S3 answers a bulk delete with success and a list of failures, which s3fs itself would drop."""
    buckets, keys = zip(*(store.split_path(path)[:2] for path in paths), strict=True)
    failures = [{"Key": key} for key in keys]
    for tried in range(TRIES):
        request = {"Objects": [{"Key": failure["Key"]} for failure in failures], "Quiet": True}
        reply = store.call_s3("delete_objects", Bucket=buckets[0], Delete=request)
        failures = [failure for failure in reply.get("Errors", []) if failure.get("Code") != "NoSuchKey"]
        if not failures:
            return
        if lasting := [failure for failure in failures if failure.get("Code") not in TRANSIENT_CODES]:
            break
        time.sleep(0.1 * 1.7**tried)
    failure, remedy = (lasting or failures)[0], "allow that, or write elsewhere" if lasting else "try later"
    cause = failure.get("Message") or failure.get("Code")
    raise XentError(f"s3://{buckets[0]}/{failure.get('Key')} cannot be deleted ({cause}); {remedy}")
