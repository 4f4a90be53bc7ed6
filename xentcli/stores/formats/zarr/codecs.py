"""From a chunk's stored bytes to its values and back."""

import json
from abc import ABC, abstractmethod
from functools import cache
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from xentcli.dtypes import BYTE, Array, DType, is_bfloat16
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape
from xentcli.stores.io.reading import as_bytes

# A codec's configuration as numcodecs and Zarr v2 write it.
Codec: TypeAlias = dict[str, Any]
Endian: TypeAlias = Literal["<", ">"]

ENDIANS: dict[str, Endian] = {"little": "<", "big": ">"}
COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
FILTERS = (
    "shuffle",
    "delta",
    "fixedscaleoffset",
    "quantize",
    "bitround",
    "astype",
    "packbits",
    "zfpy",
    "pcodec",
)
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def carrier(dtype: DType) -> DType:
    """A type that codecs know, and that has a byte order."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


def unknown_codec(name: str, codec: Any) -> BadInputError:
    return BadInputError(f"{name} needs the codec {codec}, which is unknown here; save it with zstd or Blosc")


def require_codec(name: str, kind: Any) -> None:
    from numcodecs.registry import codec_registry

    # By name, because numcodecs would also unpickle.
    if kind not in COMPRESSORS + CHECKSUMS + FILTERS or kind not in codec_registry:
        raise unknown_codec(name, kind)


@cache
def _codec(step: str) -> Any:
    import numcodecs
    import numcodecs.blosc

    # Blocks already run on every core, and Blosc's own threads sit behind one global lock.
    numcodecs.blosc.use_threads = False
    return numcodecs.get_codec(json.loads(step))


class Chain(ABC):
    # Those that act on bytes, in the order of encoding.
    steps: list[Codec]
    # The stored bytes are the values, in C order and native byte order.
    plain = False

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.nbytes = prod(shape) * dtype.itemsize

    @abstractmethod
    def decode(self, data: Any, spare: Array) -> Array:
        """The values, in any layout; they may lie in `data`, or in `spare`, which is one chunk."""

    @abstractmethod
    def encode(self, chunk: Array) -> Any: ...

    def fixed_size(self) -> int:
        if any(step["id"] not in CHECKSUMS for step in self.steps):
            raise ValueError("a compressed shard index")
        return self.nbytes + 4 * len(self.steps)


def check_blosc(data: Any) -> int:
    """Returns the decoded size. Blosc trusts its header, and would read past a cut chunk."""
    header = bytes(data[:16])
    if len(header) < 16 or (claimed := int.from_bytes(header[12:], "little")) != len(data):
        raise ValueError(f"{claimed if len(header) == 16 else 'over 16'} bytes expected, {len(data)} found")
    return int.from_bytes(header[4:8], "little")


def _zstd_size(data: Any) -> int | None:
    """The first frame's content size, if it states one (RFC 8878, 3.1.1.1)."""
    header = bytes(data[:18])
    if header[:4] != ZSTD_MAGIC or len(header) < 6:
        return None
    flags = header[4]
    single = flags >> 5 & 1
    start, length = 6 - single + (0, 1, 2, 4)[flags & 3], (single, 2, 4, 8)[flags >> 6]
    return int.from_bytes(header[start : start + length], "little") + 256 * (length == 2) if length else None


class DirectChain(Chain):
    def __init__(
        self, name: str, shape: Shape, dtype: DType, endian: Endian, order: Shape, steps: list[Codec]
    ) -> None:
        super().__init__(shape, dtype)
        self.stored, self.order, self.steps = carrier(dtype).newbyteorder(endian), order, steps
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._inverse = tuple(order.index(axis) for axis in range(len(order)))
        self._keys = [json.dumps(step) for step in steps]
        self.plain = not steps and self.stored.isnative and order == tuple(sorted(order))
        for step, key in zip(steps, self._keys, strict=True):
            require_codec(name, step["id"])
            _codec(key)

    def decode(self, data: Any, spare: Array) -> Array:
        for position in reversed(range(len(self.steps))):
            kind, codec = self.steps[position]["id"], _codec(self._keys[position])
            size = check_blosc(data) if kind == "blosc" else _zstd_size(data) if kind == "zstd" else None
            if kind == "lz4":
                size = int.from_bytes(bytes(data[:4]), "little")
            if size is not None and size > 8 * self.nbytes + 4096:
                raise ValueError(f"it claims to hold {size} bytes, not {self.nbytes}")
            # A decoder fills a destination that is too large without complaint.
            exact = position == 0 and size == self.nbytes
            data = _flat_bytes(codec.decode(data, as_bytes(spare)) if exact else codec.decode(data))
        if len(data) != self.nbytes:
            raise ValueError(f"{self.nbytes} bytes expected, {len(data)} found")
        values = np.ndarray(self._stored_shape, self.stored, data).transpose(self._inverse)
        if is_bfloat16(self.dtype):
            return values.astype(np.uint16, copy=False).view(self.dtype)
        return values

    def encode(self, chunk: Array) -> Any:
        values = chunk.view(carrier(self.dtype)).transpose(self.order)
        data = np.ascontiguousarray(values, self.stored).reshape(-1)
        for key in self._keys:
            data = _codec(key).encode(data)
        return _flat_bytes(data)


def _flat_bytes(data: Any) -> Array:
    return as_bytes(data) if isinstance(data, np.ndarray) else np.frombuffer(data, BYTE)


def v2_chain(name: str, document: dict[str, Any], shape: Shape, stored: DType) -> Chain:
    steps = [
        *(document.get("filters") or []),
        *([document["compressor"]] if document.get("compressor") else []),
    ]
    order = tuple(range(len(shape)))[:: {"C": 1, "F": -1}[document.get("order", "C")]]
    endian: Endian = ">" if stored.str[0] == ">" else "<"
    return DirectChain(name, shape, stored.newbyteorder("="), endian, order, steps)


def _step(kind: str, settings: dict[str, Any]) -> Codec | None:
    """A v3 codec from bytes to bytes as a step; None for any other."""
    kind = kind.removeprefix("numcodecs.")
    if kind == "blosc" and isinstance(shuffle := settings.get("shuffle"), str):
        settings = settings | {"shuffle": BLOSC_SHUFFLES.index(shuffle)}
        settings.pop("typesize", None)
    return settings | {"id": kind} if kind in (*COMPRESSORS, *CHECKSUMS, "shuffle") else None


def name_and_settings(codec: Any) -> tuple[str, dict[str, Any]]:
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def axis_order(transposes: list[dict[str, Any]], rank: int) -> Shape:
    """What these transposes come to, one after another."""
    order = tuple(range(rank))
    for settings in transposes:
        if sorted(settings["order"]) != list(range(rank)):
            raise ValueError("the transpose order")
        order = tuple(order[axis] for axis in settings["order"])
    return order


def open_chain(name: str, codecs: list[Any], shape: Shape, fill: Array) -> Chain:
    """For a v3 list of codecs."""
    named = [name_and_settings(codec) for codec in codecs]
    steps = [step for kind, settings in named if (step := _step(kind, settings))]
    kinds = [kind for kind, _ in named[: len(named) - len(steps)]]
    if kinds != ["transpose"] * (len(kinds) - 1) + ["bytes"]:
        from xentcli.stores.formats.zarr.general_codecs import GeneralChain

        return GeneralChain(name, codecs, shape, fill, steps)
    order = axis_order([settings for _, settings in named[: len(kinds) - 1]], len(shape))
    endian = ENDIANS[named[len(kinds) - 1][1].get("endian", "little")]
    return DirectChain(name, shape, fill.dtype, endian, order, steps)
