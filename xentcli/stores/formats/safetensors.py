"""safetensors files: a JSON header, then each tensor's bytes with no gaps.

A header is kept as a compact table, and a source is made when it is needed.
"""

import json
import os
from array import array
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
# The limit for all the files of a model folder together.
MAX_TENSORS = 250_000
CODES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "BF16": BFLOAT16, "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip
DTYPES: dict[str, DType] = {code: np.dtype(dtype) for code, dtype in CODES.items()}  # type: ignore[call-overload]


class TensorKind(NamedTuple):
    """What many tensors of a file have in common."""

    code: str
    shape: Shape
    nbytes: int


class TensorTable:
    """The tensors of a file, in the order of their data."""

    def __init__(self, names: list[str], kinds: list[TensorKind], starts: "array[int]") -> None:
        self.rows = {name: row for row, name in enumerate(names)}
        # By row. Starts count from the end of the header.
        self.kinds, self.starts = kinds, starts


# The checkpoints of one model have equal tables, so a merge of a thousand holds only one.
_tables_in_use: WeakValueDictionary[int, TensorTable] = WeakValueDictionary()


def _shared(table: TensorTable) -> TensorTable:
    known = _tables_in_use.setdefault(hash((*table.rows, *table.kinds)), table)
    return known if vars(known) == vars(table) else table


def too_many_tensors(name: str) -> BadInputError:
    return BadInputError(f"{name} has over {MAX_TENSORS:,} tensors, the limit; split it into several models")


def has_too_many_values(text: bytes) -> bool:
    """Whether parsing this JSON could pass the bound on memory. Each value follows one of these marks."""
    return sum(map(text.count, b",[{")) > MAX_HEADER_VALUES


def _read_header(name: str, path: str) -> tuple[TensorTable, int, Any]:
    """The tensors, where their data starts, and the metadata."""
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
        metadata = entries.pop("__metadata__", None)
        table = _table(name, entries)
    except JSON_ERRORS:
        raise BadInputError(f"{name}: its header is damaged; download or save it again") from None
    expected, found = sum(kind.nbytes for kind in table.kinds), file_bytes - 8 - length
    if expected != found:
        raise BadInputError(
            f"{name}: {expected} bytes of data expected, {found} found; download or save it again"
        )
    return _shared(table), 8 + length, metadata


def _table(name: str, entries: dict[str, Any]) -> TensorTable:
    names = sorted(entries, key=lambda key: entries[key]["data_offsets"])
    kinds: list[TensorKind] = []
    distinct: dict[TensorKind, TensorKind] = {}
    starts, end = array("q"), 0
    for key in names:
        start, stop = entries[key]["data_offsets"]
        if type(start) is not int or type(stop) is not int or start != end or stop < start:
            raise ValueError
        kind = _kind(f"{name}/{key}", entries.pop(key), stop - start)
        kinds.append(distinct.setdefault(kind, kind))
        starts.append(start)
        end = stop
    return TensorTable(names, kinds, starts)


def _kind(name: str, entry: dict[str, Any], nbytes: int) -> TensorKind:
    shape, code = checked_shape(entry["shape"], name), entry["dtype"]
    if not isinstance(code, str):
        raise TypeError
    if code in DTYPES and (expected := prod(shape) * DTYPES[code].itemsize) != nbytes:
        raise BadInputError(f"{name}: {expected} bytes of data expected, {nbytes} found; save it again")
    return TensorKind(code, shape, nbytes)


class OpaqueMember(FlatSource):
    """float8 and its like, as bytes that can only be copied."""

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


class Shard(NamedTuple):
    """One file's tensors."""

    name: str
    path: str
    data_start: int
    table: TensorTable
    # Comes before their names, in a container of several files.
    prefix: str = ""

    def find(self, member: str) -> Source | None:
        key = member.removeprefix(self.prefix)
        if not member.startswith(self.prefix) or (row := self.table.rows.get(key)) is None:
            return None
        offset = self.data_start + self.table.starts[row]
        return _source(f"{self.name}/{key}", self.path, offset, self.table.kinds[row])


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
        return (shard.prefix + key for shard in self.shards for key in shard.table.rows)

    def __len__(self) -> int:
        return sum(len(shard.table.rows) for shard in self.shards)


class SafetensorsFile(Container):
    def __init__(self, name: str, path: str, prefix: str = "") -> None:
        note_file(path)
        table, data_start, self.metadata = _read_header(name, path)
        self.shard = Shard(name, path, data_start, table, prefix)
        super().__init__(name, ShardMembers([self.shard]), path)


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
            start, self.data_bytes = (
                self.data_bytes,
                self.data_bytes + prod(tensor.shape) * tensor.dtype.itemsize,
            )
            entries[key] = {"dtype": code, "shape": shape, "data_offsets": [start, self.data_bytes]}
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
        self.layout = FileLayout(spec.name, self.place, "", named, getattr(spec.origin, "metadata", None))
        self.sinks = {key: self.layout.sinks[key or spec.role] for key in spec.wanted}

    def create(self) -> None:
        self.layout.create(self.place.root)
