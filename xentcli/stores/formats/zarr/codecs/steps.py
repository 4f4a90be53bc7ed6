"""The codecs from bytes to bytes that end every chain: compressors, checksums, and v2's filters."""

import inspect
import json
from functools import cache
from typing import Any

import numpy as np

from xentcli.dtypes import BYTE, Array
from xentcli.stores.formats.zarr.codecs.decompress import decompress
from xentcli.stores.formats.zarr.codecs.names import CHECKSUMS, COMPRESSORS, FILTERS, Codec, require_codec
from xentcli.stores.io.reading import as_bytes

CHECKSUM_BYTES = 4
# A filter can widen each byte to a float64.
MOST_WIDENING = 8


@cache
def _numcodec(step: str) -> Any:
    from numcodecs.registry import codec_registry

    settings = json.loads(step)
    kind = settings.pop("id")
    if kind in COMPRESSORS:
        # Another library's hints on how to compress do not change what the bytes mean.
        known = inspect.signature(codec_registry[kind]).parameters
        settings = {key: value for key, value in settings.items() if key in known}
    return codec_registry[kind](**settings)


def flat_bytes(data: Any) -> Array:
    return as_bytes(data) if isinstance(data, np.ndarray) else np.frombuffer(data, BYTE)


def with_room(size: int) -> int:
    """Allows for headers and padding, and for data that does not compress."""
    return size + size // 4 + 4096


class Steps:
    def __init__(self, codecs: list[Codec], most: int, exact: bool) -> None:
        """In the order of encoding. The first takes `most` bytes or, unless `exact`, fewer."""
        self.codecs = codecs
        self._keys = [json.dumps(step) for step in codecs]
        # What goes into each: its size where that is fixed, and a bound.
        self._sizes: list[tuple[int | None, int]] = []
        for step, key in zip(codecs, self._keys, strict=True):
            require_codec(kind := step["id"])
            if kind not in COMPRESSORS:
                _numcodec(key)
            self._sizes.append((most if exact else None, with_room(most)))
            most = most * (MOST_WIDENING if kind in FILTERS else 1) + CHECKSUM_BYTES * (kind in CHECKSUMS)
            exact = exact and kind in (*CHECKSUMS, "shuffle")
        self.fixed_size = most if exact else None
        self.most_bytes = with_room(most)

    def decode(self, data: Any, spare: Array | None = None) -> Any:
        """The result may lie in `spare`, which is as large as it should be."""
        for position in reversed(range(len(self.codecs))):
            if (step := self.codecs[position])["id"] in COMPRESSORS:
                out = as_bytes(spare) if position == 0 and spare is not None else None
                data = flat_bytes(decompress(step, data, *self._sizes[position], out))
            else:
                data = flat_bytes(_numcodec(self._keys[position]).decode(data))
        return data

    def encode(self, data: Any) -> Array:
        for key in self._keys:
            data = _numcodec(key).encode(data)
        return flat_bytes(data)
