"""Writing safetensors files."""

import json
from math import prod
from typing import Any

from xentcli.dtypes import dtype_name
from xentcli.errors import BadInputError
from xentcli.stores.formats.flat import FlatSink
from xentcli.stores.formats.safetensors.source import DTYPES, OpaqueMember
from xentcli.stores.io.writing import create_file
from xentcli.stores.protocol import Output, OutputSpec, Place, Sink, Wanted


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
