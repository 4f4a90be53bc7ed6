"""The metadata of arrays and groups, in both versions of the format."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, TypeAlias

import numpy as np

from xentcli.dtypes import BFLOAT16, BYTE, Array, DType, is_bfloat16, is_float, is_number, narrow
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, checked_shape
from xentcli.stores.formats.zarr.codecs import Chain, axis_order, name_and_settings, open_chain, v2_chain
from xentcli.stores.io.folders import Folder, Request

Document: TypeAlias = dict[str, Any]
METADATA_KEYS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
MAX_METADATA_BYTES = 32 << 20
MAX_CHUNK_BYTES = 1 << 40
V2_DIMENSIONS = "_ARRAY_DIMENSIONS"
NUMBER_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
CHUNK_KEY = re.compile(r"c([./][0-9]+)*|[0-9]+([./][0-9]+)*")
INDEX_DTYPE: DType = np.dtype("uint64")


def encode_json(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode()


class Node:
    """An array's or a group's document, and its attributes, which v2 keeps apart."""

    def __init__(self, document: Document, attributes: Document | None = None) -> None:
        self.document = document
        self.format: int = document["zarr_format"]
        if self.format not in (2, 3):
            raise ValueError(f"zarr_format {self.format}")
        self.attributes = dict((document.get("attributes") if self.format == 3 else attributes) or {})
        self.is_array = "shape" in document if self.format == 2 else document["node_type"] != "group"

    def documents(self) -> dict[str, Document]:
        """By file name, with the one that makes the node exist last."""
        if self.format == 3:
            return {"zarr.json": self.document}
        return ({".zattrs": self.attributes} if self.attributes else {}) | {self.marker: self.document}

    @property
    def marker(self) -> str:
        return "zarr.json" if self.format == 3 else ".zarray" if self.is_array else ".zgroup"


def new_group(zarr_format: int, attributes: Document) -> Node:
    if zarr_format == 2:
        return Node({"zarr_format": 2}, attributes)
    return Node({"zarr_format": 3, "node_type": "group", "attributes": attributes})


class ArrayMetadata(Node):
    chain: Chain
    prefix: list[str]
    # With shards: their shape, the codecs of their index, and its place.
    shards: Shape | None = None
    index_chain: Chain
    index_at_end = True

    def __init__(self, name: str, document: Document, attributes: Document | None = None) -> None:
        super().__init__(document, attributes)
        self.shape = checked_shape(document["shape"], name)
        declared = document["dtype" if self.format == 2 else "data_type"]
        declared = declared["name"] if isinstance(declared, dict) else declared
        if not declared:
            raise ValueError("no data type")
        stored = _number_type(declared, self.format)
        self.opaque = None
        if stored is None:
            self.opaque = str(declared)
            self.dtype, self.chunks = BYTE, tuple(max(1, size) for size in self.shape)
            return
        self.dtype = stored.newbyteorder("=")
        self.fill = _fill_value(document.get("fill_value"), self.dtype)
        if self.format == 2:
            self.chunks = self._grid(document["chunks"], name)
            self.prefix, self.separator = [], document.get("dimension_separator") or "."
            self.chain = v2_chain(name, document, self.chunks, stored)
        else:
            self._parse_v3(name)
        if self.separator not in (".", "/"):
            raise ValueError("the key separator")

    def _grid(self, sizes: Any, name: str) -> Shape:
        step = checked_shape(sizes, name)
        # An empty axis may have chunks of length 0.
        step = tuple(size or int(not length) for size, length in zip(step, self.shape, strict=True))
        if not 0 < prod(step) * self.dtype.itemsize <= MAX_CHUNK_BYTES:
            raise ValueError("the chunk shape")
        return step

    def _parse_v3(self, name: str) -> None:
        grid, keys, codecs = (self.document[key] for key in ("chunk_grid", "chunk_key_encoding", "codecs"))
        keys = {"name": keys} if isinstance(keys, str) else keys
        if grid["name"] != "regular" or self.document.get("storage_transformers"):
            raise BadInputError(f"{name} has an irregular grid or a storage transformer; save it without")
        self.prefix, separator = {"default": (["c"], "/"), "v2": ([], ".")}[keys["name"]]
        self.separator = keys.get("configuration", {}).get("separator", separator)
        self.chunks = self._grid(grid["configuration"]["chunk_shape"], name)
        *before, (last, settings) = map(name_and_settings, codecs)
        if last == "sharding_indexed" and all(kind == "transpose" for kind, _ in before):
            order = axis_order([settings for _, settings in before], len(self.shape))
            codecs = self._parse_shards(name, settings, order)
        self.chain = open_chain(name, codecs, self.chunks, self.fill)

    def _parse_shards(self, name: str, sharding: Document, order: Shape) -> list[Any]:
        """Returns the codecs of a chunk. To transpose a shard is to transpose its chunks and index."""
        inner = [size for _, size in sorted(zip(order, sharding["chunk_shape"], strict=True))]
        self.shards, self.chunks = self.chunks, self._grid(inner, name)
        if any(outer % inner for outer, inner in zip(self.shards, self.chunks, strict=True)):
            raise ValueError("the shard shape")
        counts = tuple(outer // inner for outer, inner in zip(self.shards, self.chunks, strict=True))
        index_codecs = [*_transposes((*order, len(order))), *sharding["index_codecs"]]
        self.index_chain = open_chain(name, index_codecs, (*counts, 2), np.zeros((), INDEX_DTYPE))
        self.index_bytes = self.index_chain.fixed_size()
        self.index_at_end = {"start": False, "end": True}[sharding.get("index_location", "end")]
        return [*_transposes(order), *sharding["codecs"]]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        names = self.document.get("dimension_names") or self.attributes.get(V2_DIMENSIONS)
        if not isinstance(names, list) or len(names) != len(self.shape):
            return None
        return tuple(name if isinstance(name, str) and name else None for name in names)

    def key(self, cell: Box) -> str:
        """Of the file that holds this cell of the grid of shards, or else of chunks."""
        numbers = [str(start // (stop - start)) for start, stop in cell]
        return str(self.separator.join(self.prefix + numbers) or "0")


def _transposes(order: Shape) -> list[Document]:
    return [] if order == tuple(sorted(order)) else [{"name": "transpose", "configuration": {"order": order}}]


def _number_type(declared: Any, zarr_format: int) -> "DType | None":
    if declared in ("bfloat16", "<V2", "|V2"):
        return BFLOAT16
    rule = NUMBER_NAME if zarr_format == 3 else r"[<>|](b1|[iu][1248]|f[248]|c8|c16)"
    return np.dtype(declared) if isinstance(declared, str) and re.fullmatch(rule, declared) else None


@np.errstate(all="ignore")
def _fill_value(value: Any, dtype: DType) -> Array:
    assert is_number(dtype)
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


@contextmanager
def _parsing(file: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{'no ' if isinstance(error, KeyError) else ''}{error}".partition("\n")[0]
        raise BadInputError(f"{file} is not valid Zarr metadata ({cause:.200}); save it again") from None


def parse_array(name: str, node: Node) -> ArrayMetadata:
    with _parsing(f"{name}/{node.marker}"):
        return ArrayMetadata(name, node.document, node.attributes)


def read_node(name: str, folder: Folder) -> Node | None:
    """The array or group at the folder's root, from its own files: consolidated copies go stale."""
    replies = folder.fetch([Request(key) for key in METADATA_KEYS])
    texts = {key: text for key, text in zip(METADATA_KEYS, replies, strict=True) if text is not None}
    marker = next((key for key in texts if key != ".zattrs"), None)
    if marker is None:
        return None
    if max(map(len, texts.values())) > MAX_METADATA_BYTES:
        raise BadInputError(f"{name} has metadata past the limit of 32 MiB; store less in its attributes")
    with _parsing(f"{name}/.zattrs"):
        attributes = None if marker == "zarr.json" else dict(json.loads(bytes(texts.get(".zattrs", b"{}"))))
    with _parsing(f"{name}/{marker}"):
        node = Node(json.loads(bytes(texts[marker])), attributes)
        if node.marker != marker:
            raise ValueError("its format or shape")
    return node
