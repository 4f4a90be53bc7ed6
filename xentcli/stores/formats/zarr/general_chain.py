"""The v3 codecs that work on values, such as numcodecs' filters, through zarr-python."""

import json
import warnings
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from xentcli.dtypes import Array
from xentcli.stores.boxes import Shape
from xentcli.stores.chunks import Holes
from xentcli.stores.formats.zarr.chains import Chain, carrier
from xentcli.stores.formats.zarr.codecs import MOST_WIDENING, Codec, Steps, name_and_settings, require_codec

# zarr-python warns, for every chunk, that numcodecs' codecs are not in the specification.
warnings.filterwarnings("ignore", category=zarr.errors.ZarrUserWarning, message="(Numcodecs|Combining)")


def _require_codecs(codecs: list[Any]) -> None:
    """zarr-python would miss a codec that is not installed until it met a chunk."""
    for kind, settings in map(name_and_settings, codecs):
        if kind == "sharding_indexed":
            _require_codecs([*settings["codecs"], *settings["index_codecs"]])
        elif kind not in ("bytes", "transpose"):
            require_codec(kind.removeprefix("numcodecs."))


class GeneralChain(Chain):
    """Each chunk is an array of its own in a store in memory."""

    def __init__(self, codecs: list[Any], shape: Shape, fill: Array, steps: list[Codec]) -> None:
        super().__init__(shape, fill.dtype)
        self.steps = Steps(steps, MOST_WIDENING * self.nbytes, exact=False)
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
        _require_codecs(codecs)
        try:
            self._open({})
        except Exception as error:  # zarr-python has no one type for these.
            raise ValueError(f"the codecs: {error}") from None

    def _open(self, files: dict[str, Any]) -> Any:
        files["zarr.json"] = Buffer.from_bytes(self.document)
        return zarr.open_array(MemoryStore(files), mode="r+")

    def decode(self, data: Any, spare: Array | None, holes: list[Holes]) -> Array:
        if not len(data := self.steps.decode(data)):
            raise ValueError("it is empty")
        return np.asarray(self._open({self.key: Buffer.from_bytes(bytes(data))})[...]).view(self.dtype)

    def encode(self, chunk: Array) -> Any:
        files: dict[str, Any] = {}
        self._open(files).with_config({"write_empty_chunks": True})[...] = chunk.view(self.carrier)
        # Typed, because Blosc shuffles by the size of the elements that it is given.
        data = files[self.key].to_bytes()
        return self.steps.encode(data if len(data) != self.nbytes else np.frombuffer(data, self.carrier))
