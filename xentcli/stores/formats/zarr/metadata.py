"""What an array's document says: its type, its grid, the keys of its chunks and their codecs.

Invalid metadata raises ValueError or the like, and an unavailable codec raises MissingCodecError.
"""

import base64
import re
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import BFLOAT16, BYTE, Array, DType, is_bfloat16, is_float, is_number, narrow
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, checked_shape
from xentcli.stores.formats.zarr.chains import (
    INDEX_DTYPE,
    Chain,
    DirectChain,
    Endian,
    FilterChain,
    ShardChain,
    carrier,
)
from xentcli.stores.formats.zarr.codecs import (
    BYTE_CODECS,
    FILTERS,
    Codec,
    MissingCodecError,
    from_v3,
    name_and_settings,
)
from xentcli.stores.formats.zarr.nodes import Document, Node, parsing
from xentcli.stores.formats.zarr.ome import Level

MAX_CHUNK_BYTES = 1 << 40
V2_DIMENSIONS = "_ARRAY_DIMENSIONS"
NUMBER_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
POSITION = re.compile(r"0|[1-9][0-9]{0,17}")
V3_SERIALIZERS = {"numcodecs.zfpy", "numcodecs.pcodec"}
V3_FILTERS = {f"numcodecs.{kind}" for kind in FILTERS} - V3_SERIALIZERS
DTYPE_SETTINGS = ("dtype", "astype", "encode_dtype", "decode_dtype")
# A v3 filter may leave out the setting that names the type of the values which it is given.
GIVEN_DTYPE_SETTINGS = {"fixedscaleoffset": "dtype", "quantize": "dtype", "astype": "decode_dtype"}
ENDIANS: dict[str, Endian] = {"little": "<", "big": ">"}


class ArrayMetadata(Node):
    # In a sharded array, these two describe the chunks inside the shards.
    chunks: Shape
    chain: Chain
    sharding: ShardChain | None = None
    # What the group above says of the array, if that is an OME-Zarr image.
    level: Level | None = None
    # `Source` explains these two. An opaque array has no chain, fill value or keys.
    opaque: str | None = None
    refusal: str | None = None

    def __init__(self, name: str, document: Document, attributes: Document | None = None) -> None:
        super().__init__(document, attributes)
        self.shape = checked_shape(document["shape"], name)
        declared = document["dtype" if self.format == 2 else "data_type"]
        declared = declared["name"] if isinstance(declared, dict) else declared
        if not declared:
            raise ValueError("no data type")
        stored = _number_type(declared, self.format)
        try:
            if stored is not None:
                self._parse(name, stored)
                return
        except MissingCodecError as error:
            self.refusal = str(error.refusal(name))
        self.opaque, self.dtype = str(declared), BYTE
        self.chunks = tuple(max(1, size) for size in self.shape)

    def _parse(self, name: str, stored: DType) -> None:
        document = self.document
        self.dtype = stored.newbyteorder("=")
        self.fill = _fill_value(document.get("fill_value"), self.dtype)
        self.prefix: list[str]
        if self.format == 2:
            self.prefix, self.separator = [], document.get("dimension_separator") or "."
            order = tuple(range(len(self.shape)))[:: {"C": 1, "F": -1}[document.get("order", "C")]]
            codecs = [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]
            step = self._grid(document["chunks"], name)
            self.chain = DirectChain(step, self.dtype, ">" if stored.str[0] == ">" else "<", order, codecs)
        else:
            grid, (encoding, keys) = document["chunk_grid"], name_and_settings(document["chunk_key_encoding"])
            if grid["name"] != "regular" or document.get("storage_transformers"):
                raise BadInputError(f"{name} has an irregular grid or a storage transformer; save it without")
            self.prefix, separator = {"default": (["c"], "/"), "v2": ([], ".")}[encoding]
            self.separator = keys.get("separator", separator)
            step = self._grid(grid["configuration"]["chunk_shape"], name)
            self.chain = _v3_chain(document["codecs"], step, self.fill)
        if isinstance(self.chain, ShardChain) and not self.chain.pipeline.codecs:
            self.sharding, self.chain = self.chain, self.chain.chain
        self.chunks = self.chain.shape
        if self.separator not in (".", "/"):
            raise ValueError("the key separator")

    def _grid(self, sizes: Any, name: str) -> Shape:
        step = checked_shape(sizes, name)
        # An empty axis may have chunks of length 0.
        step = tuple(size or int(not length) for size, length in zip(step, self.shape, strict=True))
        if not 0 < prod(step) * self.dtype.itemsize <= MAX_CHUNK_BYTES:
            raise ValueError("the chunk shape")
        return step

    @property
    def shards(self) -> Shape | None:
        return self.sharding.shape if self.sharding else None

    @property
    def file_shape(self) -> Shape:
        """The shape of the shard or chunk that one file holds."""
        return self.sharding.shape if self.sharding else self.chunks

    @property
    def chains(self) -> list[Chain]:
        """A chunk's chain and, if the chunk is itself a shard, the chains nested in it."""
        chains = [self.chain]
        while isinstance(chains[-1], ShardChain):
            chains.append(chains[-1].chain)
        return chains

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        names = self.document.get("dimension_names") or self.attributes.get(V2_DIMENSIONS)
        if not isinstance(names, list) or len(names) != len(self.shape):
            return None
        return tuple(name if isinstance(name, str) and name else None for name in names)

    def key(self, cell: Box) -> str:
        """The key of the file that holds this cell of the grid of files."""
        numbers = [str(start // (stop - start)) for start, stop in cell]
        return str(self.separator.join(self.prefix + numbers) or "0")

    def position(self, key: str) -> Shape | None:
        """Where a file lies in the grid of files; None if no chunk or shard has that key."""
        if not self.shape:
            return () if key == self.key(()) else None
        parts = key.split(self.separator)
        prefix, numbers = parts[: -len(self.shape)], parts[-len(self.shape) :]
        fits = prefix == self.prefix and len(numbers) == len(self.shape)
        return tuple(map(int, numbers)) if fits and all(map(POSITION.fullmatch, numbers)) else None


def _number_type(declared: Any, zarr_format: int) -> "DType | None":
    if declared in ("bfloat16", "<V2", "|V2"):
        return BFLOAT16
    rule = NUMBER_NAME if zarr_format == 3 else r"[<>|](b1|[iu][1248]|f[248]|c8|c16)"
    return np.dtype(declared) if isinstance(declared, str) and re.fullmatch(rule, declared) else None


@np.errstate(all="ignore")
def _fill_value(value: Any, dtype: DType) -> Array:
    if dtype.kind == "c" and isinstance(value, list):
        parts = [_fill_value(part, np.dtype(f"f{dtype.itemsize // 2}")) for part in value]
        return np.stack(parts).view(dtype).reshape(())
    if isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype)
    if isinstance(value, str) and is_bfloat16(dtype) and value.endswith("="):
        return np.frombuffer(base64.b64decode(value), dtype).reshape(())
    if is_float(dtype):
        return narrow(np.array([float(0 if value in (None, "") else value)]), dtype).reshape(())
    return np.array(value or 0, dtype).reshape(())


def parse_array(name: str, node: Node) -> ArrayMetadata:
    node.require_understood(name)
    with parsing(f"{name}/{node.marker}"):
        return ArrayMetadata(name, node.document, node.attributes)


def _transposes(order: Shape) -> list[Any]:
    return [] if order == tuple(sorted(order)) else [{"name": "transpose", "configuration": {"order": order}}]


def _shard_chain(
    settings: dict[str, Any], order: Shape, shape: Shape, fill: Array, codecs: list[Codec]
) -> ShardChain:
    """A transpose before a shard is applied to its chunks and its index instead."""
    chunks = tuple(size for _, size in sorted(zip(order, settings["chunk_shape"], strict=True)))
    if any(type(n) is not int or n < 1 or size % n for size, n in zip(shape, chunks, strict=True)):
        raise ValueError("the shard shape")
    counts = tuple(size // n for size, n in zip(shape, chunks, strict=True))
    index_codecs = [*_transposes((*order, len(order))), *settings["index_codecs"]]
    return ShardChain(
        shape,
        _v3_chain([*_transposes(order), *settings["codecs"]], chunks, fill),
        _v3_chain(index_codecs, (*counts, 2), np.zeros((), INDEX_DTYPE)),
        {"start": False, "end": True}[settings.get("index_location", "end")],
        fill,
        codecs,
    )


@np.errstate(all="ignore")
def _filter_chain(codec: Codec, order: Shape, shape: Shape, fill: Array, later: list[Any]) -> FilterChain:
    given = carrier(fill.dtype)
    if (key := GIVEN_DTYPE_SETTINGS.get(codec["id"])) and not codec.get(key):
        codec[key] = given.str
    # In v3 only the serializer has a byte order.
    codec |= {key: np.dtype(codec[key]).newbyteorder("=").str for key in DTYPE_SETTINGS if codec.get(key)}
    dtype = np.dtype(codec.get("astype") or codec.get("encode_dtype") or given)
    filtered = tuple(shape[axis] for axis in order)
    if codec["id"] == "packbits":
        # Its first byte counts the bits of padding.
        dtype, filtered = BYTE, (1 + -(-prod(shape) // 8),)
    if not is_number(dtype):
        raise ValueError("the type that a filter stores")
    chain = _v3_chain(later, filtered, fill.view(given).astype(dtype))
    return FilterChain(DirectChain(shape, fill.dtype, "<", order, [codec]), dtype, chain)


def _v3_chain(listed: list[Any], shape: Shape, fill: Array) -> Chain:
    named, order = [name_and_settings(codec) for codec in listed], tuple(range(len(shape)))
    while named[0][0] == "transpose":
        if sorted(axes := named.pop(0)[1]["order"]) != sorted(order):
            raise ValueError("the transpose order")
        order = tuple(order[axis] for axis in axes)
    if named[0][0] in V3_FILTERS:
        return _filter_chain(from_v3(*named[0]), order, shape, fill, listed[len(listed) - len(named) + 1 :])
    (serializer, settings), *later = named
    if serializer not in ("bytes", "sharding_indexed", *V3_SERIALIZERS):
        raise MissingCodecError(serializer.removeprefix("numcodecs."))
    codecs = [from_v3(*each) for each in later]
    if unknown := [codec["id"] for codec in codecs if codec["id"] not in BYTE_CODECS]:
        raise MissingCodecError(unknown[0])
    if serializer == "sharding_indexed":
        return _shard_chain(settings, order, shape, fill, codecs)
    codecs = codecs if serializer == "bytes" else [from_v3(serializer, settings), *codecs]
    return DirectChain(shape, fill.dtype, ENDIANS[settings.get("endian") or "little"], order, codecs)
