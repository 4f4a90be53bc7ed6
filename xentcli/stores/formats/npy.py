"""NumPy's .npy files."""

import io
import os
import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from xentcli.dtypes import BFLOAT16, DType, is_bfloat16, is_number
from xentcli.errors import BadInputError, UsageError
from xentcli.stores.boxes import Shape, checked_shape
from xentcli.stores.formats.flat import FlatSink, FlatSource
from xentcli.stores.io.durable import opened
from xentcli.stores.io.reading import read_bytes
from xentcli.stores.io.writing import create_file
from xentcli.stores.protocol import Container, Output, OutputSpec

MAGIC = b"\x93NUMPY"
USUAL_HEADER_BYTES, MAX_HEADER_BYTES = 128, 1 << 16
# The format asks for a multiple of 64.
ALIGNMENT = 64


@lru_cache(maxsize=1024)
def _parsed(header: bytes) -> tuple[Shape, bool, DType]:
    """Cached, since parsing dominates the opening of a file, and a pattern's files share few headers."""
    # Version 3 differs from 2 only in how the names of fields are encoded.
    parse = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        shape, fortran, stored = parse(io.BytesIO(header[8:]), max_header_size=MAX_HEADER_BYTES)
    return shape, fortran, BFLOAT16 if is_bfloat16(stored) and stored.subdtype is None else stored


class NpySource(FlatSource):
    def __init__(self, name: str, path: str, read: Callable[[int], bytes], size: int, start: int = 0) -> None:
        """The header and data take `size` bytes from `start` on. `read(n)` returns the first n of them."""
        header = read(USUAL_HEADER_BYTES)
        if len(header) < 12 or header[:6] != MAGIC or header[6] not in (1, 2, 3):
            raise BadInputError(f"{name} is not a .npy file, or is cut short; save it with numpy.save")
        # Check the header's length here, since NumPy does so only after reading it all.
        length_end = 10 if header[6] == 1 else 12
        if (length := length_end + int.from_bytes(header[8:length_end], "little")) > MAX_HEADER_BYTES:
            raise BadInputError(
                f"{name} claims a header of {length} bytes, past the limit of 64 KiB; save it again"
            )
        header = header[:length] if length <= len(header) else read(length)
        try:
            shape, fortran, stored = _parsed(header)
        except Exception:  # NumPy passes on whatever Python's parser raises.
            raise BadInputError(f"{name}: its header is damaged or cut short; save it again") from None
        if stored.subdtype is not None or not stored.itemsize:
            raise BadInputError(f"{name} has dtype {stored}; save it as plain numbers")
        super().__init__(name, path, start + length, checked_shape(shape, name), stored, fortran)
        # The bytes that follow the array. Pickled objects have no fixed size, and are refused when used.
        self.surplus = 0 if stored.hasobject else size - length - self.nbytes
        if self.surplus < 0:
            raise BadInputError(
                f"{name}: {self.nbytes} bytes of data expected, {max(size - length, 0)} found; "
                "it is cut short, so copy or save it again"
            )

    @property
    def doubts(self) -> tuple[str, ...]:
        if not self.surplus:
            return ()
        return (
            f"{self.name} has {self.surplus:,} bytes after its array, so the shape in its header may be "
            "wrong; save it again",
        )


def open_npy(name: str, path: str) -> Container:
    with opened(path) as descriptor:
        size = os.fstat(descriptor).st_size
        source = NpySource(name, path, partial(read_bytes, descriptor), size)
        if source.surplus and read_bytes(descriptor, len(MAGIC), size - source.surplus) == MAGIC:
            raise BadInputError(f"{name} holds several arrays, one after another; save one array to a file")
    return Container(name, {"": source}, path)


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
        self.sink = FlatSink(name, self.place, "", len(self.header), wanted.shape, stored)
        self.sink.fortran = fortran
        self.sinks = dict.fromkeys(spec.wanted, self.sink)

    def create(self) -> None:
        create_file(self.place.root, self.header, self.sink.nbytes)
