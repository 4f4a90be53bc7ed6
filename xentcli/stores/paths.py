"""What can be told from a path or URL."""

import os
from collections.abc import Iterator

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def is_url(name: str) -> bool:
    return "://" in name


def absolute(name: str) -> str:
    """Links are resolved in all but the last component, which publishing replaces."""
    if is_url(name):
        return name.rstrip("/")
    folder, last = os.path.split(name.rstrip("/") or name)
    return os.path.realpath(name) if last in ("", ".", "..") else os.path.join(os.path.realpath(folder), last)


def suffix(name: str) -> str:
    return os.path.splitext(name.rstrip("/"))[1].lower()


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, up to the bucket or to the folder below the root."""
    while (path := path.rpartition("/")[0]) and not path.endswith((":/", ":")):
        yield path


def contains(outer: str, inner: str) -> bool:
    return (inner + "/").startswith(outer + "/")


def is_zarr_folder(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, marker)) for marker in ZARR_MARKERS)


def is_scratch(name: str) -> bool:
    """True for the files and folders that jobs keep beside their outputs."""
    return name.startswith(".") and (name.endswith((".xent", ".draft")) or ".xent-" in name)


def beside(path: str, ending: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.{ending}"
