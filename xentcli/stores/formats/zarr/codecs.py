"""The codecs that xent knows, and the steps from bytes to bytes that end every chain.

Steps are compressors, checksums, and v2's filters. None may make a chunk much larger than is expected.
Damage raises ValueError, or whatever the codec's library raises.
"""

import bz2
import inspect
import json
import lzma
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from xentcli.dtypes import BYTE, Array
from xentcli.errors import BadInputError
from xentcli.stores.io.reading import as_bytes

# A codec's configuration as numcodecs and Zarr v2 write it.
Codec: TypeAlias = dict[str, Any]

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
# These work on values, and may change their type.
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits", "zfpy", "pcodec")
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
EXACT = (*COMPRESSORS, *CHECKSUMS, "bytes", "transpose", "shuffle", "pcodec")
CHECKSUM_BYTES = 4
# A filter can widen each byte to a float64.
MOST_WIDENING = 8
# By the top three bits of the flags in a Blosc header.
BLOSC_LIBRARIES = ("blosclz", "lz4", "snappy", "zlib", "zstd")
BLOSC_STORED_AS_IS = 2
ZSTD_MAGIC, ZSTD_SKIPPABLE, ZSTD_BLOCK_BYTES = 0xFD2FB528, 0x184D2A50, 128 << 10
ZSTD_RUN, ZSTD_COMPRESSED = 1, 2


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
    """Splits a v3 codec, data type or key encoding, each of which may also be a bare name."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def v2_steps(document: dict[str, Any]) -> list[Codec]:
    return [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]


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
        codecs, declared = [(step["id"], step) for step in v2_steps(document)], document["dtype"]
    else:
        codecs, declared = list(_flattened(document["codecs"])), name_and_settings(document["data_type"])[0]
    for kind, settings in codecs:
        try:
            if not _is_exact(kind, settings, declared):
                return kind
        except (TypeError, KeyError):
            return kind
    return None


def _number(data: memoryview, start: int, length: int) -> int:
    if start + length > len(data):
        raise ValueError("it is cut short")
    return int.from_bytes(data[start : start + length], "little")


def _check_claim(claimed: int, most: int) -> None:
    if claimed > most:
        raise ValueError(f"it claims to hold {claimed} bytes, which is more than a chunk")


def _blosc(data: memoryview, size: int | None, most: int, out: Array | None) -> Any:
    from numcodecs import blosc

    # Blosc trusts its header, and would read past the end of a cut chunk. Some writers pad it.
    claimed, stored = _number(data, 4, 4), _number(data, 12, 4)
    if not 16 <= stored <= len(data):
        raise ValueError(f"{stored} bytes expected, {len(data)} found")
    _check_claim(claimed, most)
    library = dict(enumerate(BLOSC_LIBRARIES)).get(data[2] >> 5)
    if library == "snappy" and not data[2] & BLOSC_STORED_AS_IS and library not in blosc.list_compressors():
        raise MissingCodecError(f"Blosc-{library}")
    return blosc.decompress(data[:stored], out if claimed == size else None)


def _lz4(data: memoryview, size: int | None, most: int, out: Array | None) -> Any:
    from numcodecs import lz4

    _check_claim(claimed := _number(data, 0, 4), most)
    return lz4.decompress(data, out if claimed == size else None)


def _zstd_header(data: memoryview, start: int) -> tuple[int | None, int]:
    """The size that a frame states, if it does, and where its blocks begin (RFC 8878, 3.1.1.1)."""
    if _number(data, start, 4) != ZSTD_MAGIC:
        raise ValueError("it is not zstd data")
    flags = _number(data, start + 4, 1)
    single_segment = flags >> 5 & 1
    start += 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    length = (single_segment, 2, 4, 8)[flags >> 6]
    return _number(data, start, length) + 256 * (length == 2) if length else None, start + length


def _zstd_bound(data: memoryview) -> tuple[int, bool]:
    """The most that all the frames can hold, and whether they state that they hold just that."""
    total, stated, start = 0, True, 0
    while start < len(data):
        if _number(data, start, 4) & ~15 == ZSTD_SKIPPABLE:
            start += 8 + _number(data, start + 4, 4)
            continue
        checksum_bytes = _number(data, start + 4, 1) & 4
        claimed, start = _zstd_header(data, start)
        bound, last = 0, 0
        while not last:
            header = _number(data, start, 3)
            last, kind, length = header & 1, header >> 1 & 3, header >> 3
            bound += ZSTD_BLOCK_BYTES if kind == ZSTD_COMPRESSED else length
            start += 3 + (1 if kind == ZSTD_RUN else length)
        total, stated = total + (bound if claimed is None else claimed), stated and claimed is not None
        start += checksum_bytes
    return total, stated


def _zstd(data: memoryview, size: int | None, most: int, out: Array | None) -> Any:
    from numcodecs import zstd

    if _number(data, 0, 4) != ZSTD_MAGIC or size is None or _zstd_header(data, 0)[0] != size:
        bound, stated = _zstd_bound(data)
        if stated or size is None:
            # Without a stated size, the last block counts as full.
            _check_claim(bound, most + ZSTD_BLOCK_BYTES * (not stated))
            return zstd.decompress(data)
    # numcodecs refuses frames that overflow the destination, or that state no size and leave it short.
    return zstd.decompress(data, np.empty(size, BYTE) if out is None else out)


def _new_stream(step: Codec) -> Any:
    if step["id"] == "lzma":
        raw = step.get("format") == lzma.FORMAT_RAW
        return (
            lzma.LZMADecompressor(lzma.FORMAT_RAW, None, step["filters"]) if raw else lzma.LZMADecompressor()
        )
    if step["id"] == "bz2":
        return bz2.BZ2Decompressor()
    return zlib.decompressobj(zlib.MAX_WBITS + 16 * (step["id"] == "gzip"))


def _streams(step: Codec, data: Any, size: int | None, most: int) -> bytes:
    """gzip, zlib, bz2 and LZMA state no size, and may be several streams followed by padding."""
    pieces: list[bytes] = []
    length = 0
    while not pieces or (data and data[0] and length != size):
        stream = _new_stream(step)
        pieces.append(stream.decompress(data, most + 1 - length))
        if (length := length + len(pieces[-1])) > most:
            raise ValueError(f"it holds over {most} bytes, which is more than a chunk")
        if not stream.eof:
            raise ValueError("it is cut short")
        data = stream.unused_data
    return b"".join(pieces)


def _decompress(step: Codec, data: Any, size: int | None, most: int, out: Array | None) -> Any:
    """`size` is the exact result's, where that is known; `out` has that size, and may be used for it."""
    sized = {"blosc": _blosc, "lz4": _lz4, "zstd": _zstd}.get(step["id"])
    return sized(memoryview(data), size, most, out) if sized else _streams(step, data, size, most)


@cache
def _numcodec(step: str) -> Any:
    from numcodecs.registry import codec_registry

    settings = json.loads(step)
    kind = settings.pop("id")
    if kind in COMPRESSORS:
        # Another library's hints on how to compress do not change what the bytes mean.
        known = inspect.signature(codec_registry[kind]).parameters
        settings = {key: value for key, value in settings.items() if key in known}
    return codec_registry[kind](**settings)


def _flat_bytes(data: Any) -> Array:
    return as_bytes(data) if isinstance(data, np.ndarray) else np.frombuffer(data, BYTE)


def _with_room(size: int) -> int:
    """Allows for headers and padding, and for data that does not compress."""
    return size + size // 4 + 4096


class Steps:
    def __init__(self, codecs: list[Codec], most: int, exact: bool) -> None:
        """`codecs` are in the order of encoding. The first takes `most` bytes or, unless `exact`, fewer."""
        self.codecs = codecs
        self._keys = [json.dumps(step) for step in codecs]
        # What goes into each: its size where that is fixed, and a bound.
        self._sizes: list[tuple[int | None, int]] = []
        for step, key in zip(codecs, self._keys, strict=True):
            require_codec(kind := step["id"])
            if kind not in COMPRESSORS:
                _numcodec(key)
            self._sizes.append((most if exact else None, _with_room(most)))
            most = most * (MOST_WIDENING if kind in FILTERS else 1) + CHECKSUM_BYTES * (kind in CHECKSUMS)
            exact = exact and kind in (*CHECKSUMS, "shuffle")
        self.fixed_size = most if exact else None
        self.most_bytes = _with_room(most)

    def decode(self, data: Any, spare: Array | None = None) -> Any:
        """The result may lie in `spare`, which is as large as it should be."""
        for position in reversed(range(len(self.codecs))):
            if (step := self.codecs[position])["id"] in COMPRESSORS:
                out = as_bytes(spare) if position == 0 and spare is not None else None
                data = _flat_bytes(_decompress(step, data, *self._sizes[position], out))
            else:
                data = _flat_bytes(_numcodec(self._keys[position]).decode(data))
        return data

    def encode(self, data: Any) -> Array:
        for key in self._keys:
            data = _numcodec(key).encode(data)
        return _flat_bytes(data)
