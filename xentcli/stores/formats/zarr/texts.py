"""Reading a coordinate of strings or dates, such as the names of the classes, to compare it with another."""

import numpy as np
from numcodecs import VLenUTF8

from xentcli.dtypes import Array, DType
from xentcli.stores.formats.zarr.codecs import MissingCodecError, Steps, name_and_settings
from xentcli.stores.formats.zarr.metadata import byte_step
from xentcli.stores.formats.zarr.nodes import Node
from xentcli.stores.io.folders import Folder

MOST_TEXTS, MOST_CHUNK_BYTES = 1 << 18, 32 << 20


def read_texts(folder: Folder, node: Node) -> Array | None:
    """None for an array that is too long, has several axes, or is stored in an unusual way."""
    try:
        return _read(folder, node)
    except (ValueError, TypeError, LookupError, RuntimeError, MissingCodecError):
        return None


def _read(folder: Folder, node: Node) -> Array | None:
    document = node.document
    (length,) = document["shape"]
    dtype: DType
    if node.format == 2:
        (step,), dtype, prefix = document["chunks"], np.dtype(document["dtype"]), ""
        codecs = [document.get("compressor")]
    else:
        (step,) = document["chunk_grid"]["configuration"]["chunk_shape"]
        kind, settings = name_and_settings(document["data_type"])
        dtype = np.dtype(object if kind == "string" else f"<U{settings['length_bytes'] // 4}")
        prefix = "c" + name_and_settings(document["chunk_key_encoding"])[1].get("separator", "/")
        codecs = [byte_step(*name_and_settings(codec)) for codec in document["codecs"]]
    if max(length, step) > MOST_TEXTS:
        return None
    steps, values = Steps(list(filter(None, codecs)), MOST_CHUNK_BYTES, exact=False), []
    for number in range(-(-length // step)):
        if (stored := folder.get(f"{prefix}{number}")) is None:
            return None
        data = bytes(steps.decode(stored))
        if dtype.hasobject and int.from_bytes(data[:4], "little") != step:
            return None
        chunk = VLenUTF8().decode(data) if dtype.hasobject else np.frombuffer(data, dtype)
        values += chunk.astype(str).tolist() if dtype.kind in "SM" else chunk.tolist()
    return np.array(values[:length], object)
