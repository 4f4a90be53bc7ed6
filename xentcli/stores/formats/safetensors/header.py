"""A safetensors header as a compact table, which all files of one layout share."""

import os
from array import array
from itertools import islice
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from xentcli.dtypes import BFLOAT16, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape, checked_shape
from xentcli.stores.formats.safetensors.json_cursor import JSON_ERRORS, JsonCursor

MAX_HEADER_BYTES = 32 << 20
# In one file, or in all the files of a model folder.
MAX_TENSORS = 250_000
CODES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "BF16": BFLOAT16, "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip
DTYPES: dict[str, DType] = {code: np.dtype(dtype) for code, dtype in CODES.items()}  # type: ignore[call-overload]


class Kind(NamedTuple):
    """What many tensors of a file have in common."""

    code: str
    shape: Shape
    nbytes: int


class Table:
    """The tensors of a file, in the order of their data."""

    def __init__(self, names: list[str], kinds: list[Kind], starts: "array[int]") -> None:
        self.rows = {name: row for row, name in enumerate(names)}
        # By row. Starts count from the end of the header.
        self.kinds, self.starts = kinds, starts


class Header(NamedTuple):
    table: Table
    data_start: int
    metadata: Any


# The checkpoints of one model have equal tables, so a merge of a thousand holds only one.
_tables_in_use: WeakValueDictionary[int, Table] = WeakValueDictionary()


def _shared(table: Table) -> Table:
    known = _tables_in_use.setdefault(hash((*table.rows, *table.kinds)), table)
    return known if vars(known) == vars(table) else table


def too_many_tensors(name: str) -> BadInputError:
    return BadInputError(f"{name} has over {MAX_TENSORS:,} tensors, the limit; split it into several models")


def read_header(name: str, path: str) -> Header:
    with open(path, "rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > file_bytes:
            raise BadInputError(
                f"{name} is not a safetensors file, or is cut short: it claims a header of {length} "
                f"bytes and has {file_bytes} in all; download or save it again"
            )
        if length > MAX_HEADER_BYTES:
            raise BadInputError(f"{name} has a header past the limit of 32 MiB; split it into shards")
        cursor = JsonCursor(file.read(length))
    try:
        table, metadata = _parse(name, cursor)
    except JSON_ERRORS:
        raise BadInputError(f"{name}: its header is damaged; download or save it again") from None
    expected, found = sum(kind.nbytes for kind in table.kinds), file_bytes - 8 - length
    if expected != found:
        raise BadInputError(
            f"{name}: {expected} bytes of data expected, {found} found; download or save it again"
        )
    return Header(_shared(table), 8 + length, metadata)


def _parse(name: str, cursor: JsonCursor) -> tuple[Table, Any]:
    names: list[str] = []
    kinds: list[Kind] = []
    distinct: dict[Kind, Kind] = {}
    starts, metadata = array("q"), None
    for count, key in enumerate(cursor.keys()):
        if count > MAX_TENSORS:
            raise too_many_tensors(name)
        if key == "__metadata__":
            metadata = _metadata(name, cursor)
            continue
        entry = cursor.value()
        start, stop = entry["data_offsets"]
        if type(start) is not int or type(stop) is not int or stop < start:
            raise ValueError
        kind = _kind(f"{name}/{key}", entry, stop - start)
        names.append(key)
        kinds.append(distinct.setdefault(kind, kind))
        starts.append(start)
    cursor.expect_end()
    if len(names) > MAX_TENSORS:
        raise too_many_tensors(name)

    order = np.lexsort(([kind.nbytes for kind in kinds], starts)).tolist()
    table = Table(
        [names[i] for i in order], [kinds[i] for i in order], array("q", (starts[i] for i in order))
    )
    end = 0
    for kind, start in zip(table.kinds, table.starts, strict=True):
        if start != end:
            raise ValueError
        end += kind.nbytes
    if len(table.rows) < len(names):
        raise ValueError
    return table, metadata


def _metadata(name: str, cursor: JsonCursor) -> Any:
    """The format allows only strings here. Other values are let through while they are few and small."""
    if not cursor.is_at("{"):
        return cursor.value()
    metadata, others = {}, 0
    for key in islice(keys := cursor.keys(), MAX_TENSORS // 10):
        others += not cursor.is_at('"')
        metadata[key] = cursor.value(4096 if others <= 100 else 0)
    if next(keys, None) is not None:
        raise BadInputError(f"{name} has over {MAX_TENSORS // 10:,} keys of metadata, the limit; save fewer")
    return metadata


def _kind(name: str, entry: dict[str, Any], nbytes: int) -> Kind:
    shape, code = checked_shape(entry["shape"], name), entry["dtype"]
    if not isinstance(code, str):
        raise TypeError
    if code in DTYPES and (expected := prod(shape) * DTYPES[code].itemsize) != nbytes:
        raise BadInputError(f"{name}: {expected} bytes of data expected, {nbytes} found; save it again")
    return Kind(code, shape, nbytes)
