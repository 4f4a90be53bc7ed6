"""Which codecs can give back another value than they were given."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xentcli.stores.formats.zarr.codecs.names import CHECKSUMS, COMPRESSORS, name_and_settings

EXACT = (*COMPRESSORS, *CHECKSUMS, "bytes", "transpose", "shuffle", "pcodec")


def _flattened(codecs: list[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for kind, settings in map(name_and_settings, codecs):
        if kind == "sharding_indexed":
            yield from _flattened(settings["codecs"])
        else:
            yield kind.removeprefix("numcodecs."), settings


def _is_exact(kind: str, settings: dict[str, Any], declared: str) -> bool:
    if kind == "packbits":
        return declared in ("bool", "|b1")
    if kind == "delta":
        # Differences of integers wrap around and back; those of floats are rounded.
        given = np.dtype(settings.get("dtype") or declared)
        stored = np.dtype(settings.get("astype") or given)
        return given.kind in "iu" and stored.kind == given.kind and stored.itemsize >= given.itemsize
    if kind == "astype":
        given, stored = np.dtype(settings.get("decode_dtype") or declared), np.dtype(settings["encode_dtype"])
        same_kind = np.dtype(declared).kind == given.kind == stored.kind
        return same_kind and stored.itemsize >= given.itemsize
    return kind in EXACT


def lossy_codec(document: dict[str, Any]) -> str | None:
    """The name of an array's first codec that is not known to keep every value."""
    codecs: list[tuple[str, dict[str, Any]]]
    if document["zarr_format"] == 2:
        steps = [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]
        codecs, declared = [(step["id"], step) for step in steps], document["dtype"]
    else:
        codecs, declared = list(_flattened(document["codecs"])), name_and_settings(document["data_type"])[0]
    for kind, settings in codecs:
        try:
            if not _is_exact(kind, settings, declared):
                return kind
        except (TypeError, KeyError):
            return kind
    return None
