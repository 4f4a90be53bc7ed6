"""The codecs that turn a chunk's bytes into other bytes: compressors, checksums and filters.

Decoding is bounded, so that damaged data cannot grow far past the size of a chunk. Damage raises ValueError,
or whatever the codec's library raises.
"""

import bz2
import inspect
import json
import lzma
import zlib
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from xentcli.dtypes import BYTE, Array, DType, as_bytes
from xentcli.errors import BadInputError

# A codec's configuration as numcodecs and Zarr v2 write it.
Codec: TypeAlias = dict[str, Any]

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
# These take bytes of any kind.
BYTE_CODECS = (*COMPRESSORS, *CHECKSUMS, "shuffle")
# These work on values, and may change their type.
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits", "zfpy", "pcodec")
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
EXACT = (*BYTE_CODECS, "pcodec")
CHECKSUM_BYTES = 4
# A filter can widen each byte to a float64.
MOST_WIDENING = 8
# The top three bits of the flags in a Blosc header index this.
BLOSC_LIBRARIES = ("blosclz", "lz4", "snappy", "zlib", "zstd")
BLOSC_STORED_AS_IS = 2
ZSTD_MAGIC, ZSTD_SKIPPABLE, ZSTD_BLOCK_BYTES = 0xFD2FB528, 0x184D2A50, 128 << 10
ZSTD_REPEAT, ZSTD_COMPRESSED = 1, 2


class MissingCodecError(Exception):
    """The data may be sound, but nothing here decodes it. The argument is the codec's name."""

    def refusal(self, name: str) -> BadInputError:
        return BadInputError(
            f"{name} needs the codec {self!s:.100}, which is not available here; "
            "save it with zstd or Blosc-lz4"
        )


def name_and_settings(codec: Any) -> tuple[str, dict[str, Any]]:
    """Splits a v3 codec, data type or key encoding, each of which may also be a bare name."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def from_v3(name: str, settings: dict[str, Any]) -> Codec:
    kind = name.removeprefix("numcodecs.")
    if kind == "blosc" and isinstance(shuffle := settings.get("shuffle"), str):
        settings = settings | {"shuffle": BLOSC_SHUFFLES.index(shuffle)}
        settings.pop("typesize", None)
    return settings | {"id": kind}


def is_exact(codec: Codec, dtype: DType) -> bool:
    """Whether it is known to keep every value of an array of that dtype."""
    if (kind := codec["id"]) not in ("delta", "astype"):
        return kind in EXACT or (kind, dtype.kind) == ("packbits", "b")
    made = _numcodec(json.dumps(codec))
    given, stored = (made.dtype, made.astype) if kind == "delta" else (made.decode_dtype, made.encode_dtype)
    # Differences of integers wrap around and back; those of floats are rounded.
    kinds = "iu" if kind == "delta" else dtype.kind
    return given.kind == stored.kind and given.kind in kinds and stored.itemsize >= given.itemsize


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
    """Returns a frame's stated size or None, and where its blocks begin (RFC 8878, 3.1.1.1)."""
    if _number(data, start, 4) != ZSTD_MAGIC:
        raise ValueError("it is not zstd data")
    flags = _number(data, start + 4, 1)
    single_segment = flags >> 5 & 1
    start += 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    length = (single_segment, 2, 4, 8)[flags >> 6]
    return _number(data, start, length) + 256 * (length == 2) if length else None, start + length


def _zstd_bound(data: memoryview) -> tuple[int, bool]:
    """Returns a bound on the frames' decoded size, and whether every frame states its exact size."""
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
            start += 3 + (1 if kind == ZSTD_REPEAT else length)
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


# Each takes the data, the result's size if known, a bound on that size, and perhaps an output buffer.
SIZED_DECOMPRESSORS = {"blosc": _blosc, "lz4": _lz4, "zstd": _zstd}


def _new_stream(codec: Codec) -> Any:
    if codec["id"] == "lzma":
        raw = codec.get("format") == lzma.FORMAT_RAW
        return (
            lzma.LZMADecompressor(lzma.FORMAT_RAW, None, codec["filters"]) if raw else lzma.LZMADecompressor()
        )
    if codec["id"] == "bz2":
        return bz2.BZ2Decompressor()
    return zlib.decompressobj(zlib.MAX_WBITS + 16 * (codec["id"] == "gzip"))


def _streams(codec: Codec, data: Any, size: int | None, most: int) -> bytes:
    """Decodes gzip, zlib, bz2 or LZMA, which state no size and may be several streams plus padding."""
    pieces: list[bytes] = []
    length = 0
    while not pieces or (data and data[0] and length != size):
        stream = _new_stream(codec)
        pieces.append(stream.decompress(data, most + 1 - length))
        if (length := length + len(pieces[-1])) > most:
            raise ValueError(f"it holds over {most} bytes, which is more than a chunk")
        if not stream.eof:
            raise ValueError("it is cut short")
        data = stream.unused_data
    return b"".join(pieces)


@cache
def _numcodec(codec: str) -> Any:
    """Builds a codec from its configuration, which is JSON text so that it can be cached."""
    from numcodecs.registry import codec_registry

    settings = json.loads(codec)
    # Allow only known names, because numcodecs also has a codec that unpickles.
    if (kind := settings.pop("id")) not in (*BYTE_CODECS, *FILTERS) or kind not in codec_registry:
        raise MissingCodecError(kind)
    if kind in COMPRESSORS:
        # Drop settings that numcodecs lacks: other libraries' hints do not affect decoding.
        known = inspect.signature(codec_registry[kind]).parameters
        settings = {key: value for key, value in settings.items() if key in known}
    return codec_registry[kind](**settings)


def _flat_bytes(data: Any) -> Array:
    return as_bytes(data) if isinstance(data, np.ndarray) else np.frombuffer(data, BYTE)


def _with_room(size: int) -> int:
    """Allows for headers and padding, and for data that does not compress."""
    return size + size // 4 + 4096


class Pipeline:
    """Codecs, one after another."""

    def __init__(self, codecs: list[Codec], most: int, exact: bool) -> None:
        """`codecs` are in encoding order. The input has `most` bytes if `exact`, or else at most that."""
        self.codecs = codecs
        self._keys = [json.dumps(codec) for codec in codecs]
        # For each codec's input: its size if that is fixed, and a bound on it.
        self._sizes: list[tuple[int | None, int]] = []
        for codec, key in zip(codecs, self._keys, strict=True):
            # A compressor's settings matter only for writing, so wrong ones must not stop a reader.
            if (kind := codec["id"]) not in COMPRESSORS:
                _numcodec(key)
            self._sizes.append((most if exact else None, _with_room(most)))
            most = most * (MOST_WIDENING if kind in FILTERS else 1) + CHECKSUM_BYTES * (kind in CHECKSUMS)
            exact = exact and kind in (*CHECKSUMS, "shuffle")
        self.fixed_size = most if exact else None
        self.most_bytes = _with_room(most)

    def decode(self, data: Any, out: Array | None = None) -> Any:
        """The result may be placed in `out`, which must have the decoded size."""
        for position, codec in reversed(list(enumerate(self.codecs))):
            if decompress := SIZED_DECOMPRESSORS.get(codec["id"]):
                target = as_bytes(out) if position == 0 and out is not None else None
                data = decompress(memoryview(data), *self._sizes[position], target)
            elif codec["id"] in COMPRESSORS:
                data = _streams(codec, data, *self._sizes[position])
            else:
                data = _numcodec(self._keys[position]).decode(data)
            data = _flat_bytes(data)
        return data

    def encode(self, data: Any) -> Array:
        for key in self._keys:
            data = _numcodec(key).encode(data)
        return _flat_bytes(data)
