"""From the codecs that an array's metadata lists to the chain that applies them.

Metadata that makes no sense raises ValueError or the like, and a codec that is not here MissingCodecError.
"""

from typing import Any

import numpy as np

from xentcli.dtypes import Array, DType
from xentcli.stores.boxes import Shape
from xentcli.stores.formats.zarr.codecs.chain import Chain, DirectChain, Endian
from xentcli.stores.formats.zarr.codecs.names import (
    BLOSC_SHUFFLES,
    CHECKSUMS,
    COMPRESSORS,
    Codec,
    name_and_settings,
)
from xentcli.stores.formats.zarr.codecs.shards import INDEX_DTYPE, ShardChain, Sharding

ENDIANS: dict[str, Endian] = {"little": "<", "big": ">"}


def v2_chain(document: dict[str, Any], shape: Shape, stored: DType) -> Chain:
    steps = [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]
    order = tuple(range(len(shape)))[:: {"C": 1, "F": -1}[document.get("order", "C")]]
    return DirectChain(shape, stored.newbyteorder("="), ">" if stored.str[0] == ">" else "<", order, steps)


def byte_step(kind: str, settings: dict[str, Any]) -> Codec | None:
    """A v3 codec from bytes to bytes as a step; None for any other."""
    kind = kind.removeprefix("numcodecs.")
    if kind == "blosc" and isinstance(shuffle := settings.get("shuffle"), str):
        settings = settings | {"shuffle": BLOSC_SHUFFLES.index(shuffle)}
        settings.pop("typesize", None)
    return settings | {"id": kind} if kind in (*COMPRESSORS, *CHECKSUMS, "shuffle") else None


def _axis_order(transposes: list[dict[str, Any]], rank: int) -> Shape:
    """What these transposes come to, one after another."""
    order = tuple(range(rank))
    for settings in transposes:
        if sorted(settings["order"]) != list(range(rank)):
            raise ValueError("the transpose order")
        order = tuple(order[axis] for axis in settings["order"])
    return order


def _transposes(order: Shape) -> list[Any]:
    return [] if order == tuple(sorted(order)) else [{"name": "transpose", "configuration": {"order": order}}]


def _sharding(settings: dict[str, Any], order: Shape, shape: Shape, fill: Array) -> Sharding:
    """To transpose a shard is to transpose its chunks and its index."""
    chunks = tuple(size for _, size in sorted(zip(order, settings["chunk_shape"], strict=True)))
    if any(type(n) is not int or n < 1 or size % n for size, n in zip(shape, chunks, strict=True)):
        raise ValueError("the shard shape")
    counts = tuple(size // n for size, n in zip(shape, chunks, strict=True))
    index_codecs = [*_transposes((*order, len(order))), *settings["index_codecs"]]
    return Sharding(
        shape,
        v3_chain([*_transposes(order), *settings["codecs"]], chunks, fill),
        v3_chain(index_codecs, (*counts, 2), np.zeros((), INDEX_DTYPE)),
        {"start": False, "end": True}[settings.get("index_location", "end")],
    )


def v3_chain(codecs: list[Any], shape: Shape, fill: Array) -> Chain:
    named = [name_and_settings(codec) for codec in codecs]
    steps: list[Codec] = []
    while step := byte_step(*named[-1]):
        steps.insert(0, step)
        named.pop()
    *before, (last, settings) = named
    if last not in ("bytes", "sharding_indexed") or any(kind != "transpose" for kind, _ in before):
        from xentcli.stores.formats.zarr.codecs.general import GeneralChain

        return GeneralChain(codecs[: len(named)], shape, fill, steps)
    order = _axis_order([settings for _, settings in before], len(shape))
    if last == "sharding_indexed":
        return ShardChain(_sharding(settings, order, shape, fill), fill, steps)
    return DirectChain(shape, fill.dtype, ENDIANS[settings.get("endian") or "little"], order, steps)
