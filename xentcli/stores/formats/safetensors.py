"""safetensors files: a JSON header, then each tensor's bytes with no gaps."""

import json
import os
from math import prod
from typing import Any

import numpy as np

from xentcli.dtypes import BFLOAT16, BYTE, DType, dtype_name
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape, checked_shape
from xentcli.stores.formats.flat import FlatSink, FlatSource
from xentcli.stores.io.writing import create_file
from xentcli.stores.protocol import Container, Output, OutputSpec, Place, Sink, Source, Wanted

MAX_HEADER_BYTES = 32 << 20
CODES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "BF16": BFLOAT16, "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip
DTYPES: dict[str, DType] = {code: np.dtype(dtype) for code, dtype in CODES.items()}  # type: ignore[call-overload]


class _OpaqueMember(FlatSource):
    """float8 and its like, as bytes that can only be copied."""

    def __init__(self, name: str, path: str, offset: int, size: int, code: str, shape: Shape) -> None:
        super().__init__(name, path, offset, shape if prod(shape) == size else (size,), BYTE)
        self.opaque, self.declared_shape = code, shape


class SafetensorsFile(Container):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, {}, path)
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
            text = file.read(length)
        try:
            entries = json.loads(text)
            self.metadata: dict[str, str] | None = entries.pop("__metadata__", None)
            end = 0
            for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
                start, stop = entry["data_offsets"]
                if type(start) is not int or type(stop) is not int or start != end or stop < start:
                    raise ValueError
                self.members[key] = _member(f"{name}/{key}", path, 8 + length + start, stop - start, entry)
                end = stop
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise BadInputError(f"{name}: its header is damaged; download or save it again") from None
        if end != (found := file_bytes - 8 - length):
            raise BadInputError(
                f"{name}: {end} bytes of data expected, {found} found; download or save it again"
            )


def _member(name: str, path: str, offset: int, size: int, entry: dict[str, Any]) -> Source:
    shape, code = checked_shape(entry["shape"], name), entry["dtype"]
    if code not in DTYPES:
        return _OpaqueMember(name, path, offset, size, str(code), shape)
    member = FlatSource(name, path, offset, shape, DTYPES[code])
    if member.nbytes != size:
        raise BadInputError(f"{name}: {member.nbytes} bytes of data expected, {size} found; save it again")
    return member


class FileLayout:
    """The header and the sinks of one file to be written."""

    def __init__(self, name: str, place: Place, file: str, wanted: dict[str, Wanted], metadata: Any) -> None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        entries: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
        self.data_bytes = 0
        # The widest types come first, so that every tensor is aligned.
        for key, tensor in sorted(wanted.items(), key=lambda item: -item[1].dtype.itemsize):
            if isinstance(tensor.like, _OpaqueMember):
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
        self.sinks: dict[str, Sink] = {
            key: FlatSink(
                name, place, file, len(self.header) + entries[key]["data_offsets"][0], w.shape, w.dtype
            )
            for key, w in wanted.items()
        }

    def create(self, path: str) -> None:
        create_file(path, self.header, self.data_bytes)


class SafetensorsOutput(Output):
    def __init__(self, name: str, wanted: dict[str, Wanted], role: str, metadata: Any) -> None:
        super().__init__(name)
        self.layout = FileLayout(
            name, self.place, "", {key or role: w for key, w in wanted.items()}, metadata
        )
        self.sinks = {key: self.layout.sinks[key or role] for key in wanted}

    def create(self) -> None:
        self.layout.create(self.place.root)


def plan_safetensors(spec: OutputSpec) -> Output:
    return SafetensorsOutput(spec.name, spec.wanted, spec.role, getattr(spec.origin, "metadata", None))
