"""Any other v3 codecs, such as filters and nested shards, through zarr-python."""

import json
import warnings
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from xentcli.dtypes import Array
from xentcli.stores.boxes import Shape
from xentcli.stores.formats.zarr.codecs import (
    Chain,
    Codec,
    carrier,
    check_blosc,
    name_and_settings,
    require_codec,
)

# zarr-python warns, for every chunk, that numcodecs' codecs are not in the specification.
warnings.filterwarnings("ignore", category=zarr.errors.ZarrUserWarning, message="(Numcodecs|Combining)")


def _require_codecs(name: str, codecs: list[Any]) -> None:
    """zarr-python would miss a codec that is not installed until it met a chunk."""
    for kind, settings in map(name_and_settings, codecs):
        if kind == "sharding_indexed":
            _require_codecs(name, [*settings["codecs"], *settings["index_codecs"]])
        elif kind not in ("bytes", "transpose"):
            require_codec(name, kind.removeprefix("numcodecs."))


class GeneralChain(Chain):
    """Each chunk is an array of its own in a store in memory."""

    def __init__(self, name: str, codecs: list[Any], shape: Shape, fill: Array, steps: list[Codec]) -> None:
        super().__init__(shape, fill.dtype)
        self.steps = steps
        self.carrier = carrier(fill.dtype)
        value = fill.view(self.carrier).item()
        self.key = "/".join(["c"] + ["0"] * len(shape))
        self.document = json.dumps(
            {
                "zarr_format": 3,
                "node_type": "array",
                "shape": shape,
                "data_type": self.carrier.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
                "chunk_key_encoding": {"name": "default"},
                "fill_value": [value.real, value.imag] if isinstance(value, complex) else value,
                "codecs": codecs,
            }
        ).encode()
        _require_codecs(name, codecs)
        try:
            self._open({})
        except Exception as error:  # zarr-python has no one type for these.
            raise ValueError(f"the codecs: {error}") from None

    def _open(self, files: dict[str, Any]) -> Any:
        files["zarr.json"] = Buffer.from_bytes(self.document)
        return zarr.open_array(MemoryStore(files), mode="r+")

    def decode(self, data: Any, spare: Array) -> Array:
        if not len(data):
            raise ValueError("it is empty")
        if self.steps and self.steps[-1]["id"] == "blosc":
            check_blosc(data)
        return np.asarray(self._open({self.key: Buffer.from_bytes(bytes(data))})[...]).view(self.dtype)

    def encode(self, chunk: Array) -> Any:
        files: dict[str, Any] = {}
        self._open(files).with_config({"write_empty_chunks": True})[...] = chunk.view(self.carrier)
        return files[self.key].to_bytes()
