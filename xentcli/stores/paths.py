"""What can be told from a path or URL."""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

DIGITS = re.compile(r"([0-9]+)")
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
ZARR_DOCUMENTS = (*ZARR_MARKERS, ".zattrs", ".zmetadata")
# File systems allow names of 255 bytes, and `.NAME.xent-journal.draft` adds 20 to NAME.
LONGEST_WHOLE_NAME, SHORTENED_NAME = 235, 200
# The suffixes of files that hold a model's weights, or an optimiser's state.
WEIGHT_SUFFIXES = (
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp", ".gguf", ".onnx", ".onnx_data", ".h5",
    ".hdf5", ".keras", ".msgpack", ".ot", ".pb", ".tflite", ".mlmodel", ".pdparams", ".nemo", ".flashpack",
    ".npy", ".npz",
)  # fmt: skip
# Files with these names have such suffixes too, but hold a trainer's or tokeniser's state.
OTHER_STATE = r"training_args|scheduler|scaler|rng_state|random_states|sampler|dl_state|tokeni[sz]er|vocab"


def is_url(name: str) -> bool:
    return "://" in name


def absolute(name: str, resolve: Callable[[str], str] = os.path.realpath) -> str:
    """Makes a path absolute. A link in the last component is not resolved, since publishing replaces it."""
    if is_url(name):
        return name.rstrip("/")
    folder, slash, last = (name.rstrip("/") or name).rpartition("/")
    return resolve(name) if last in ("", ".", "..") else f"{resolve(folder + slash).rstrip('/')}/{last}"


def suffix(name: str) -> str:
    """Returns the suffix in lower case, with its dot. A hidden file's leading dot does not count."""
    stem, dot, ending = name.rstrip("/").rpartition("/")[2].rpartition(".")
    return (dot + ending).lower() if stem else ""


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sorting key under which 2 comes before 10."""
    parts: list[Any] = DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def ancestors(path: str) -> Iterator[str]:
    """Yields the folders above a path, nearest first, up to the bucket or the folder below the root."""
    while (path := path.rpartition("/")[0]) and not path.endswith((":/", ":")):
        yield path


def splits(key: str) -> Iterator[tuple[str, str]]:
    """Yields each split into a folder and the rest: "a/b" gives ("", "a/b") and ("a", "b")."""
    parts = key.split("/") if key else []
    return (("/".join(parts[:depth]), "/".join(parts[depth:])) for depth in range(len(parts)))


def contains(outer: str, inner: str) -> bool:
    return (inner + "/").startswith(outer + "/")


def is_zarr_folder(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, marker)) for marker in ZARR_MARKERS)


def is_scratch(name: str) -> bool:
    """True for the files and folders that jobs keep beside their outputs."""
    return name.startswith(".") and (name.endswith((".xent", ".draft")) or ".xent-" in name)


def beside(path: str, ending: str) -> str:
    """The hidden sibling `.NAME.ending`. A checksum stands in for the end of a name that is too long."""
    folder, _, name = path.rpartition("/")
    if len(encoded := os.fsencode(name)) > LONGEST_WHOLE_NAME:
        name = f"{encoded[:SHORTENED_NAME].decode(errors='ignore')}~{zlib.crc32(encoded):08x}"
    return f"{folder}/.{name}.{ending}"


def holds_weights(path: str) -> bool:
    return suffix(path) in WEIGHT_SUFFIXES and not re.match(OTHER_STATE, os.path.basename(path))
