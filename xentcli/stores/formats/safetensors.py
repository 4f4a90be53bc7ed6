"""safetensors files: a JSON header, then each tensor's bytes with no gaps.

A header is kept as a compact index, and a source is made when it is needed.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from xentcli.dtypes import BFLOAT16, BYTE, DType, dtype_name
from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.boxes import Shape, checked_shape
from xentcli.stores.formats.flat import FlatSink, FlatSource
from xentcli.stores.formats.table import refuse_pointer
from xentcli.stores.io.headers import note_file
from xentcli.stores.io.writing import create_file
from xentcli.stores.protocol import Container, Output, OutputSpec, Place, Sink, Source, Wanted

# Parsed, each value of JSON takes up to 100 bytes, however short its text. A tensor has about eight.
MAX_HEADER_BYTES, MAX_HEADER_VALUES = 16 << 20, 1_000_000
CODES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "BF16": BFLOAT16, "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip
DTYPES: dict[str, DType] = {code: np.dtype(dtype) for code, dtype in CODES.items()}  # type: ignore[call-overload]


class TensorKind(NamedTuple):
    """A dtype, shape and size, which many tensors of a file can share."""

    code: str
    shape: Shape
    nbytes: int


class TensorIndex(dict[str, tuple[int, TensorKind]]):
    """A file's tensors in the order of their data, each with its start after the header."""


# The checkpoints of one model have equal indices, so a merge of a thousand holds only one.
_indices_in_use: WeakValueDictionary[int, TensorIndex] = WeakValueDictionary()


def has_too_many_values(text: bytes) -> bool:
    """Whether parsing this JSON could pass the bound on memory. Each value follows one of these marks."""
    return sum(map(text.count, b",[{")) > MAX_HEADER_VALUES


def _tensor_index(name: str, entries: dict[str, Any]) -> TensorIndex:
    """Empties `entries` as it goes, since they take ten times the memory of the index."""
    tensors, kinds, end = TensorIndex(), dict[TensorKind, TensorKind](), 0
    for key in sorted(entries, key=lambda key: entries[key]["data_offsets"]):
        entry = entries.pop(key)
        (start, stop), code = entry["data_offsets"], entry["dtype"]
        if (type(start), type(stop), type(code)) != (int, int, str) or not end == start <= stop:
            raise ValueError
        kind = TensorKind(code, checked_shape(entry["shape"], f"{name}/{key}"), stop - start)
        if code in DTYPES and (expected := prod(kind.shape) * DTYPES[code].itemsize) != kind.nbytes:
            raise BadInputError(
                f"{name}/{key}: {expected} bytes of data expected, {kind.nbytes} found; save it again"
            )
        tensors[key], end = (start, kinds.setdefault(kind, kind)), stop
    known = _indices_in_use.setdefault(hash((*tensors, *tensors.values())), tensors)
    return known if known == tensors else tensors


class OpaqueMember(FlatSource):
    """A tensor of float8 or another unsupported dtype, whose bytes can only be copied."""

    def __init__(self, name: str, path: str, offset: int, kind: TensorKind) -> None:
        shape = kind.shape if prod(kind.shape) == kind.nbytes else (kind.nbytes,)
        super().__init__(name, path, offset, shape, BYTE)
        self.opaque, self.declared_shape = kind.code, kind.shape


# Planning asks for each member several times.
@lru_cache(maxsize=4096)
def _source(name: str, path: str, offset: int, kind: TensorKind) -> Source:
    if kind.code not in DTYPES:
        return OpaqueMember(name, path, offset, kind)
    return FlatSource(name, path, offset, kind.shape, DTYPES[kind.code])


class Shard:
    """One file's header."""

    def __init__(self, name: str, path: str, prefix: str = "") -> None:
        """`prefix` comes before the names of its tensors, in a container of several files."""
        self.name, self.path, self.prefix = name, path, prefix
        note_file(path)
        with open(path, "rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            length = int.from_bytes(start := file.read(8), "little")
            if 8 + length > file_bytes:
                refuse_pointer(name, start + file.read(64))
                raise BadInputError(
                    f"{name} is not a safetensors file, or is cut short: it claims a header of {length} "
                    f"bytes and has {file_bytes} in all; download or save it again"
                )
            text = file.read(min(length, MAX_HEADER_BYTES))
        if length > MAX_HEADER_BYTES or has_too_many_values(text):
            raise BadInputError(
                f"{name} has a header past the limit of 16 MiB or {MAX_HEADER_VALUES:,} values; "
                "split it into shards"
            )
        try:
            entries = json.loads(text.decode())
            self.metadata = entries.pop("__metadata__", None)
            self.tensors, self.data_start = _tensor_index(name, entries), 8 + length
        except JSON_ERRORS:
            raise BadInputError(f"{name}: its header is damaged; download or save it again") from None
        expected, found = sum(kind.nbytes for _, kind in self.tensors.values()), file_bytes - self.data_start
        if expected != found:
            raise BadInputError(
                f"{name}: {expected} bytes of data expected, {found} found; download or save it again"
            )

    def find(self, member: str) -> Source | None:
        key = member.removeprefix(self.prefix)
        if not member.startswith(self.prefix) or key not in self.tensors:
            return None
        start, kind = self.tensors[key]
        return _source(f"{self.name}/{key}", self.path, self.data_start + start, kind)


class ShardMembers(Mapping[str, Source]):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        # Members are mostly asked for in order, so a search starts where the last one ended.
        self._recent = 0

    def __getitem__(self, member: str) -> Source:
        for number in range((recent := self._recent) - len(self.shards), recent):
            if (source := self.shards[number].find(member)) is not None:
                self._recent = number % len(self.shards)
                return source
        raise KeyError(member)

    def __iter__(self) -> Iterator[str]:
        return (shard.prefix + key for shard in self.shards for key in shard.tensors)

    def __len__(self) -> int:
        return sum(len(shard.tensors) for shard in self.shards)


def open_safetensors(name: str, path: str) -> Container:
    container = Container(name, ShardMembers([shard := Shard(name, path)]), path)
    container.metadata = shard.metadata
    return container


class FileLayout:
    """The header and the sinks of one file to be written."""

    def __init__(self, name: str, place: Place, file: str, wanted: dict[str, Wanted], metadata: Any) -> None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        entries: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
        self.data_bytes = 0
        # The widest types come first, so that every tensor is aligned.
        for key, tensor in sorted(wanted.items(), key=lambda item: -item[1].dtype.itemsize):
            if isinstance(tensor.like, OpaqueMember):
                code, shape = tensor.like.opaque, tensor.like.declared_shape
            elif tensor.dtype in codes and not tensor.like.opaque:
                code, shape = codes[tensor.dtype], tensor.shape
            else:
                kind = tensor.like.opaque or dtype_name(tensor.dtype)
                raise BadInputError(
                    f"{name}: safetensors cannot hold the {kind} of {tensor.like.name}; use Zarr"
                )
            end = self.data_bytes + prod(tensor.shape) * tensor.dtype.itemsize
            entries[key] = {"dtype": code, "shape": shape, "data_offsets": [self.data_bytes, end]}
            self.data_bytes = end
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + 8) % 64)
        self.header = len(text).to_bytes(8, "little") + text
        self.sinks: dict[str, Sink] = {}
        for key, tensor in wanted.items():
            offset = len(self.header) + entries[key]["data_offsets"][0]
            self.sinks[key] = FlatSink(f"{name}/{key}", place, file, offset, tensor.shape, tensor.dtype)

    def create(self, path: str) -> None:
        create_file(path, self.header, self.data_bytes)


class SafetensorsOutput(Output):
    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec.name)
        named = {key or spec.role: tensor for key, tensor in spec.wanted.items()}
        self.layout = FileLayout(spec.name, self.place, "", named, spec.origin and spec.origin.metadata)
        self.sinks = {key: self.layout.sinks[key or spec.role] for key in spec.wanted}

    def create(self) -> None:
        self.layout.create(self.place.root)
