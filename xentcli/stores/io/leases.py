"""Locks on an object store, which cannot tell that a process has ended.

A lease is an object that its holder keeps rewriting. One that has stopped changing is a killed job's,
and may be taken. No clocks are compared. On the holder's own machine a local lock tells at once.
"""

import os
import re
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count

from xentcli.errors import XentError
from xentcli.stores.io.folders.remote import RemoteFolder
from xentcli.stores.io.locks import Lock, SharedLocks
from xentcli.stores.paths import beside

RENEW_SECONDS, EXPIRY_SECONDS, POLL_SECONDS = 2.0, 20.0, 0.2
# A lease holds its holder's random name, a count of renewals, and the URL of the lease that is renewed. A job
# with many outputs renews only its first lease.
CONTENT = re.compile(r"([0-9a-f]{16}) [0-9]+ (.+)")


def _read(url: str) -> str | None:
    root, _, key = url.rpartition("/")
    data = RemoteFolder(root).get(key)
    return None if data is None else data.decode(errors="replace")


def _local_lock(holder: str) -> Lock:
    return Lock(os.path.join(tempfile.gettempdir(), holder))


def _is_held(content: str) -> bool:
    if not (found := CONTENT.fullmatch(content)):
        return False
    holder, renewed = found.groups()
    with suppress(OSError, XentError):
        if os.path.exists((local := _local_lock(holder)).path):
            is_free = local.acquire()
            local.release()
            return not is_free
    first, expiry = _read(renewed) or "", time.monotonic() + EXPIRY_SECONDS
    while first.startswith(holder) and time.monotonic() < expiry:
        time.sleep(POLL_SECONDS)
        if (now := _read(renewed) or "") != first:
            return now.startswith(holder)
    return False


class Lease:
    def __init__(self, path: str) -> None:
        self.url = beside(path, "xent-lock")
        root, _, self._key = self.url.rpartition("/")
        self._folder, self._holder = RemoteFolder(root), os.urandom(8).hex()
        self._local: Lock | None = None
        self._renewer: threading.Thread | None = None
        self._released = threading.Event()
        self._content: str | None = None

    def acquire(self, shared: SharedLocks) -> bool:
        """Returns False if another job holds it. Release `shared` leases in reverse order."""
        if (found := _read(self.url)) and _is_held(found):
            return False
        content = shared.get("lease", f"{self._holder} 0 {self.url}")
        if "lease" not in shared:
            with suppress(OSError, XentError):
                self._local = _local_lock(self._holder)
                self._local.acquire()
        # The holder may have let go while we watched it.
        if not any(self._folder.swap(self._key, old, content) for old in dict.fromkeys([found, None])):
            self.release()
            return False
        self._content = content
        if "lease" not in shared:
            shared["lease"] = content
            self._renewer = threading.Thread(target=self._renew, daemon=True)
            self._renewer.start()
        return True

    def _renew(self) -> None:
        for number in count(1):
            if self._released.wait(RENEW_SECONDS):
                return
            content = f"{self._holder} {number} {self.url}"
            with suppress(XentError):
                # Read again, since a write whose answer was lost may have arrived.
                found = _read(self.url)
                if found and found.startswith(self._holder):
                    self._folder.swap(self._key, found, content)

    def release(self) -> None:
        self._released.set()
        if self._renewer:
            self._renewer.join()
        # A lease that cannot be removed will expire.
        with suppress(XentError):
            if self._content and (_read(self.url) or "").startswith(self._content.partition(" ")[0]):
                self._folder.remove([self._key])
        if self._local:
            self._local.release()
