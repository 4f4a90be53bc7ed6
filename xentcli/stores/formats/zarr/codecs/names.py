"""The codecs that xent knows, by what they do, and which of them can change a value."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from xentcli.errors import BadInputError

# A codec's configuration as numcodecs and Zarr v2 write it.
Codec: TypeAlias = dict[str, Any]

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
# These work on values, and may change their type.
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits", "zfpy", "pcodec")
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
EXACT = (*COMPRESSORS, *CHECKSUMS, "bytes", "transpose", "shuffle", "pcodec")


class MissingCodecError(Exception):
    """The data may be sound, but nothing here decodes it. The argument is the codec's name."""

    def refusal(self, name: str) -> BadInputError:
        return BadInputError(
            f"{name} needs the codec {self!s:.100}, which is not available here; "
            "save it with zstd or Blosc-lz4"
        )


def require_codec(kind: Any) -> None:
    from numcodecs.registry import codec_registry

    # By name, because numcodecs would also unpickle.
    if kind not in (*COMPRESSORS, *CHECKSUMS, *FILTERS, "shuffle") or kind not in codec_registry:
        raise MissingCodecError(kind)


def name_and_settings(codec: Any) -> tuple[str, dict[str, Any]]:
    """Of a v3 codec, or of any other extension point of v3."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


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
