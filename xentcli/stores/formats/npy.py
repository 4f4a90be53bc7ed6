"""NumPy's .npy files."""

import io
import os
import warnings
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import NamedTuple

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


class NpyHeader(NamedTuple):
    size: int
    shape: Shape
    stored: DType
    fortran: bool
    # The bytes that follow the array.
    surplus: int = 0


@lru_cache(maxsize=1024)
def _parsed(version: int, header: bytes) -> tuple[Shape, bool, DType]:
    """Parsing is most of what opening a file takes, and the files of a pattern share few headers."""
    # Version 3 differs from 2 only in how the names of fields are encoded.
    parse = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        return parse(io.BytesIO(header), max_header_size=MAX_HEADER_BYTES)


def read_header(read: Callable[[int], bytes], file_bytes: int, name: str) -> NpyHeader:
    """`read` gives the file's next bytes, and is never asked for any beyond the header."""
    start = read(12)
    if len(start) < 12 or start[:6] != MAGIC or start[6] not in (1, 2, 3):
        raise BadInputError(f"{name} is not a .npy file, or is cut short; save it with numpy.save")
    # NumPy checks the length only after it has read that much.
    length_end = 10 if start[6] == 1 else 12
    if (size := length_end + int.from_bytes(start[8:length_end], "little")) > MAX_HEADER_BYTES:
        raise BadInputError(
            f"{name} claims a header of {size} bytes, past the limit of 64 KiB; save it again"
        )
    header = start[8:] + read(max(0, size - 12))
    try:
        shape, fortran, stored = _parsed(start[6], header)
    except Exception:  # NumPy passes on whatever Python's parser raises.
        raise BadInputError(f"{name}: its header is damaged or cut short; save it again") from None
    if stored.hasobject:
        # Refused when it is used, so that it does not stand in the way of an archive's other members.
        return NpyHeader(0, checked_shape(shape, name), stored, fortran)
    if is_bfloat16(stored) and stored.subdtype is None:
        stored = BFLOAT16
    if stored.subdtype is not None or not stored.itemsize:
        raise BadInputError(f"{name} has dtype {stored}; save it as plain numbers")
    shape = checked_shape(shape, name)
    expected, found = prod(shape) * stored.itemsize, file_bytes - size
    if found < expected:
        raise BadInputError(
            f"{name}: {expected} bytes of data expected, {max(found, 0)} found; "
            "it is cut short, so copy or save it again"
        )
    return NpyHeader(size, shape, stored, fortran, found - expected)


class NpySource(FlatSource):
    def __init__(self, name: str, path: str, header: NpyHeader, start: int = 0) -> None:
        super().__init__(name, path, start + header.size, header.shape, header.stored, header.fortran)
        self.surplus = header.surplus

    @property
    def doubts(self) -> tuple[str, ...]:
        if not self.surplus:
            return ()
        return (
            f"{self.name} has {self.surplus:,} bytes after its array, so the shape in its header may be "
            "wrong; save it again",
        )


def open_npy(name: str, path: str) -> Container:
    with open(path, "rb", buffering=512) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        header = read_header(file.read, file_bytes, name)
        if os.pread(file.fileno(), len(MAGIC), file_bytes - header.surplus) == MAGIC:
            raise BadInputError(f"{name} holds several arrays, one after another; save one array to a file")
    return Container(name, {"": NpySource(name, path, header)}, path)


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
            assert isinstance(wanted.like, NpySource)
            if wanted.like.surplus:
                raise BadInputError(f"{name} has bytes after its array, which --in-place would lose; use -o")
            stored, fortran = stored.newbyteorder(wanted.like.stored.byteorder), wanted.like.fortran
        descr = "<V2" if is_bfloat16(stored) else stored.str
        text = f"{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {wanted.shape}, }}"
        text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
        self.header = MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
        self.sink = FlatSink(name, self.place, "", len(self.header), wanted.shape, stored, fortran)
        self.sinks = {"": self.sink}

    def create(self) -> None:
        create_file(self.place.root, self.header, self.sink.nbytes)
