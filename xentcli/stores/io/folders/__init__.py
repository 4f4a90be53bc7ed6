"""Trees of files under string keys, on a local disk or an object store."""

from xentcli.stores.io.folders.local import LocalFolder
from xentcli.stores.io.folders.protocol import Folder, NoListingError, Request
from xentcli.stores.paths import is_url

__all__ = ["Folder", "LocalFolder", "NoListingError", "Request", "open_folder"]


def open_folder(root: str) -> Folder:
    if is_url(root):
        from xentcli.stores.io.folders.remote import RemoteFolder

        return RemoteFolder(root)
    return LocalFolder(root)
