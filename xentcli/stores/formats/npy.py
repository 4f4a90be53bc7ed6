"""NumPy's .npy files."""

import os
import warnings
from ast import literal_eval
from math import prod
from typing import IO, NamedTuple

import numpy as np

from xentcli.dtypes import BFLOAT16, DType, is_bfloat16, is_number
from xentcli.errors import BadInputError, UsageError
from xentcli.stores.boxes import Shape, checked_shape
from xentcli.stores.formats.flat import FlatSink, FlatSource
from xentcli.stores.io.writing import create_file
from xentcli.stores.protocol import Container, Output, OutputSpec

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 16
# The format asks for a multiple of 64.
ALIGNMENT = 64


class Header(NamedTuple):
    size: int
    shape: Shape
    stored: DType
    fortran: bool


def read_header(file: IO[bytes], file_bytes: int, name: str) -> Header:
    start = file.read(8)
    if len(start) < 8 or start[:6] != MAGIC or start[6] not in (1, 2, 3):
        raise BadInputError(f"{name} is not a .npy file, or is cut short; save it with numpy.save")
    length_bytes = 2 if start[6] == 1 else 4
    length = int.from_bytes(file.read(length_bytes), "little")
    if length > MAX_HEADER_BYTES:
        raise BadInputError(
            f"{name} claims a header of {length} bytes, past the limit of 64 KiB; save it again"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = literal_eval(file.read(length).decode())
            shape, descr, fortran = fields["shape"], fields["descr"], bool(fields["fortran_order"])
            stored = np.lib.format.descr_to_dtype(descr)
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError, OverflowError):
        raise BadInputError(f"{name}: its header is damaged or cut short; save it again") from None
    if stored.hasobject:
        # Refused when it is used, so that it does not stand in the way of an archive's other members.
        return Header(0, checked_shape(shape, name), stored, fortran)
    if is_bfloat16(stored) and stored.subdtype is None:
        stored = BFLOAT16
    if stored.subdtype is not None or not stored.itemsize:
        raise BadInputError(f"{name} has dtype {stored}; save it as plain numbers")
    header = Header(8 + length_bytes + length, checked_shape(shape, name), stored, fortran)
    expected, found = prod(header.shape) * stored.itemsize, file_bytes - header.size
    if found != expected:
        cause = (
            "it is cut short, so copy or save it again" if found < expected else "save one array to a file"
        )
        raise BadInputError(f"{name}: {expected} bytes of data expected, {max(found, 0)} found; {cause}")
    return header


def open_npy(name: str, path: str) -> Container:
    with open(path, "rb") as file:
        header = read_header(file, os.fstat(file.fileno()).st_size, name)
    return Container(name, {"": FlatSource(name, path, *header)}, path)


class NpyOutput(Output):
    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(name := spec.name)
        if len(spec.wanted) != 1:
            raise UsageError(
                f"{name} can hold one array, not {len(spec.wanted)}; write .safetensors or .zarr"
            )
        (wanted,) = spec.wanted.values()
        if wanted.like.opaque or not is_number(wanted.dtype):
            raise BadInputError(
                f"{wanted.like.name} has dtype {wanted.like.opaque or wanted.dtype}, which can be copied "
                f"only within its own format; write {name} in that format"
            )
        stored, fortran = wanted.dtype, False
        if spec.layout.in_place:
            assert isinstance(wanted.like, FlatSource)
            stored, fortran = stored.newbyteorder(wanted.like.stored.byteorder), wanted.like.fortran
        descr = "<V2" if is_bfloat16(stored) else stored.str
        text = f"{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {wanted.shape}, }}"
        text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
        self.header = MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
        self.sink = FlatSink(name, self.place, "", len(self.header), wanted.shape, stored, fortran)
        self.sinks = {"": self.sink}

    def create(self) -> None:
        create_file(self.place.root, self.header, self.sink.nbytes)
