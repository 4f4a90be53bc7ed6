"""What tensors hold, and which backends can run."""

import math
from collections.abc import Sequence

from xentcli.backends import describe_backends
from xentcli.dtypes import FLOAT32, Array, dtype_name, is_bfloat16, widen
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError
from xentcli.stores.inputs import is_pattern, open_container, open_parts, require_numbers
from xentcli.stores.io.failures import named_failure
from xentcli.stores.patterns import expand
from xentcli.stores.protocol import Source


def _sources(name: str) -> list[tuple[str, Source]]:
    if is_pattern(name):
        try:
            parts = open_parts(name, "tensor")
        except BadInputError:
            # Containers, or parts that do not go together, are described one by one.
            if not (matches := expand(name)):
                raise
            return [entry for match in matches for entry in _sources(match)]
        apart = parts.ragged or not parts.sources[0].shape
        return [(source.name, source) for source in parts.sources] if apart else [(name, parts.joined())]
    container = open_container(name, "tensor")
    if (lone := container.members.get("")) is not None and lone.dtype.hasobject:
        require_numbers(lone)
    return [(f"{container.name}/{key}" if key else container.name, s) for key, s in container.chosen.items()]


def _fill_value(fill: Array) -> bool | float | str:
    """Values that JSON has no number for become text, spelt as in Zarr's own metadata."""
    value: bool | float | complex = (
        widen(fill.reshape(1), FLOAT32) if is_bfloat16(fill.dtype) else fill
    ).item()
    if isinstance(value, complex):
        return str(value)
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else "-" * (value < 0) + "Infinity"


def _describe(name: str, source: Source) -> Summary:
    zarr = None if source.opaque else source.zarr
    chunks = zarr.chunks if zarr else source.chunks
    return {
        "name": name,
        "shape": list(getattr(source, "declared_shape", source.shape)),
        "dtype": source.opaque or dtype_name(source.dtype),
        "chunks": chunks and list(chunks),
        "shards": zarr and zarr.shards and list(zarr.shards),
        "dimension_names": source.dimension_names and list(source.dimension_names),
        "fill_value": zarr and _fill_value(zarr.fill),
    }


def info(names: Sequence[str]) -> Summary:
    if not names:
        return {"backends": describe_backends()}
    with named_failure():
        return {"tensors": [_describe(label, source) for name in names for label, source in _sources(name)]}
