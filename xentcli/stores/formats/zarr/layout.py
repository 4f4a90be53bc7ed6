"""The metadata of a new Zarr array, from the options and the input that it follows."""

import json
from math import inf, prod
from typing import Any

from xentcli.dtypes import DType, dtype_name, is_bfloat16
from xentcli.errors import BadInputError, UsageError
from xentcli.stores.boxes import Shape
from xentcli.stores.formats.attributes import for_another_quantity
from xentcli.stores.formats.zarr.codecs import BLOSC_SHUFFLES, CHECKSUMS, COMPRESSORS, Codec
from xentcli.stores.formats.zarr.metadata import V2_DIMENSIONS, ArrayMetadata
from xentcli.stores.formats.zarr.nodes import Document
from xentcli.stores.formats.zarr.ome import Level, unit_level
from xentcli.stores.protocol import Layout, Wanted

# Plain LZ4 is written as Blosc, since TensorStore rejects it.
BLOSC: Codec = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}
NAMED_COMPRESSORS: dict[str, Codec | None] = {"none": None, "zstd": {"id": "zstd", "level": 1}, "lz4": BLOSC}
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C = {"name": "crc32c"}
# A shard is held whole, twice, by each thread.
SHARDS_IN_BUDGET = 8


def _compressor(codecs: list[Codec], zarr_format: int) -> Codec | None:
    """Chooses the input's compressor, or the nearest that every reader of this format knows."""
    codec = next((codec for codec in codecs if codec["id"] in COMPRESSORS), None)
    if codec is None:
        return None
    kind, level = codec["id"], codec.get("level", 1)
    if kind in ("gzip", "zlib") and level == -1:
        level = 6  # zlib's default, which v3 and TensorStore want spelt out
    if kind == "blosc":
        codec = {key: value for key, value in codec.items() if value != "snappy"}  # numcodecs lacks it
        return {
            key: codec[key] if type(codec.get(key)) is type(usual) else usual for key, usual in BLOSC.items()
        }
    if kind in ("zstd", "gzip") or (zarr_format == 2 and kind in ("zlib", "bz2")):
        checked = {"checksum": True} if zarr_format == 3 and codec.get("checksum") else {}
        return {"id": kind, "level": level} | checked
    if kind == "zlib":
        return {"id": "gzip", "level": level}
    return NAMED_COMPRESSORS["lz4" if kind == "lz4" else "zstd"]


def _v3_codec(codec: Codec, dtype: DType) -> Document:
    settings = {key: value for key, value in codec.items() if key != "id"}
    if codec["id"] == "blosc":
        shuffle = dict(enumerate(BLOSC_SHUFFLES)).get(codec["shuffle"], "shuffle")
        settings |= {"shuffle": shuffle, "typesize": dtype.itemsize}
    elif codec["id"] == "zstd":
        settings.setdefault("checksum", False)
    return {"name": codec["id"], "configuration": settings}


def _v2_dtype(dtype: DType, order: str = "<") -> str:
    return "bfloat16" if is_bfloat16(dtype) else dtype.newbyteorder(">" if order == ">" else "<").str


def _followed(step: Shape, wanted: Wanted) -> Shape:
    """Maps an input's chunk shape to the output's axes. An axis of another length is one chunk."""
    pairs = zip(wanted.axes, wanted.shape, strict=True)
    return tuple(step[axis] if size == wanted.like.shape[axis] else size for axis, size in pairs)


def _grids(name: str, wanted: Wanted, layout: Layout) -> tuple[Shape, Shape | None]:
    """Chooses the output's chunk shape and shard shape."""
    like, given = wanted.like.zarr, layout.chunks
    if given is not None and len(given) == len(wanted.like.shape):
        given = tuple(given[axis] for axis in wanted.axes)
    if given is not None and len(given) == len(wanted.shape):
        pairs = zip(given, wanted.shape, strict=True)
        return tuple(max(1, size if asked == -1 else min(asked, size)) for asked, size in pairs), None
    if given is not None and not layout.mixed_ranks:
        raise UsageError(
            f"--chunks has {len(given)} entries, but {wanted.like.name} has {len(wanted.like.shape)} axes; "
            f"give one for each to write {name}"
        )
    if not wanted.follows_chunks:
        return wanted.default_chunks, None
    if like is None:
        return _followed(wanted.like.chunks, wanted) if wanted.like.chunks else wanted.default_chunks, None
    shards = like.shards and _followed(like.shards, wanted)
    fits = shards and prod(shards) * wanted.dtype.itemsize * SHARDS_IN_BUDGET <= layout.memory
    return _followed(like.chunks, wanted), shards if fits else None


def _dimension_names(wanted: Wanted) -> list[str]:
    """Names every axis, since xarray needs names, and only one length for each name in a group."""
    like = wanted.like
    names = like.dimension_names or (None,) * len(like.shape)

    def name_of(axis: int, size: int) -> str:
        if axis == wanted.ranked_axis:
            return f"top_{size}"
        if not (name := names[axis]) or size > like.shape[axis]:
            return f"dim_{axis}_{size}"
        return name if size == like.shape[axis] else f"{name}_{size}"

    return list(map(name_of, wanted.axes, wanted.shape))


def image_level(name: str, wanted: Wanted) -> Level:
    """The input's place in its OME-Zarr image, on the output's axes."""
    like = wanted.like
    level = (like.zarr and like.zarr.level) or (like.dimension_names and unit_level(like.dimension_names))
    if not level:
        raise BadInputError(
            f"--ome takes its axes from the input, but {like.name} is no level of a valid OME-Zarr 0.4 or "
            "0.5 image, and its axes are not named from t, c, z, y, x; name an image, or drop --ome"
        )
    whole_axes = [
        axis for axis, size in zip(wanted.axes, wanted.shape, strict=True) if size == like.shape[axis]
    ]
    if [level.types[axis] for axis in whole_axes].count("space") < 2:
        raise UsageError(
            f"{name} would have fewer than the two axes of space that an OME-Zarr image needs; "
            "check --axis, or write it as .npy"
        )
    return level.on_axes(wanted.axes)


def new_metadata(
    name: str, wanted: Wanted, layout: Layout, zarr_format: int, coordinates: list[str], level: Level | None
) -> ArrayMetadata:
    """`coordinates` are for xarray's attribute of that name, and `level` is the array's place in an image."""
    like, dtype = wanted.like.zarr, wanted.dtype
    followed = like.chain.pipeline.codecs if like else []
    chunks, shards = _grids(name, wanted, layout)
    compressor = (
        NAMED_COMPRESSORS[layout.compression] if layout.compression else _compressor(followed, zarr_format)
    )
    same = like is not None and wanted.same_quantity and like.format == zarr_format
    inherited = like.attributes if like else {}
    if not wanted.same_quantity:
        inherited = for_another_quantity(inherited)
    # xarray spells _FillValue differently in each format.
    dropped = (V2_DIMENSIONS,) if same else (V2_DIMENSIONS, "_FillValue")
    attributes = {key: value for key, value in inherited.items() if key not in dropped}
    attributes |= {"coordinates": " ".join(coordinates)} if coordinates else {}
    names = list(level.names) if level else _dimension_names(wanted)
    # xarray reads a v2 array's fill value as missing. Without one, an absent chunk reads as zeros.
    zero = {"b": False, "c": [0.0, 0.0], "i": 0, "u": 0}.get(dtype.kind, 0.0)
    fill: Any = None if zarr_format == 2 else "-Infinity" if wanted.blank == -inf else zero
    # A v2 output gets dimension names, and with those xarray would read a fill value as missing.
    keeps_fill = like and same and (zarr_format == 3 or V2_DIMENSIONS in like.attributes)
    if like and keeps_fill and like.dtype == dtype and like.document.get("dtype") not in ("<V2", "|V2"):
        fill = like.document.get("fill_value")
    document: Document = {"zarr_format": zarr_format, "shape": wanted.shape, "fill_value": fill}
    if zarr_format == 2:
        separator = "/" if level else like.separator if like and like.format == 2 else "."
        document |= {"dtype": _v2_dtype(dtype), "chunks": chunks, "order": "C", "filters": None}
        document |= {"compressor": compressor, "dimension_separator": separator}
        return ArrayMetadata(name, document, attributes | {V2_DIMENSIONS: names})
    codecs: list[Any] = [LITTLE_ENDIAN, *([_v3_codec(compressor, dtype)] if compressor else [])]
    codecs += [CRC32C] if {"id": "crc32c"} in followed else []
    if shards:
        inner = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": [LITTLE_ENDIAN, CRC32C]}
        codecs = [{"name": "sharding_indexed", "configuration": inner | {"index_location": "end"}}]
    document |= {
        "node_type": "array",
        "data_type": dtype_name(dtype),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shards or chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": codecs,
        "attributes": attributes,
    }
    return ArrayMetadata(name, document | ({"dimension_names": names} if names else {}))


def retyped(name: str, metadata: ArrayMetadata, dtype: DType) -> ArrayMetadata:
    """The same layout for another float dtype, for an update in place."""
    if dtype == metadata.dtype:
        return metadata
    if any(codec["id"] not in (*COMPRESSORS, *CHECKSUMS) for codec in metadata.chain.codecs):
        raise UsageError(f"{name} has filters that depend on its dtype; drop --dtype, or use -o")

    def resized(part: Document) -> Document:
        return part | {"typesize": dtype.itemsize} if "typesize" in part else part

    document = metadata.document.copy()
    if isinstance(fill := document.get("fill_value"), str) and (fill.startswith("0x") or fill.endswith("=")):
        document["fill_value"] = 0.0
    if metadata.format == 2:
        document["dtype"] = _v2_dtype(dtype, document["dtype"][0])
    else:
        document["data_type"] = dtype_name(dtype)
        document["codecs"] = json.loads(json.dumps(document["codecs"]), object_hook=resized)
    return ArrayMetadata(name, document, metadata.attributes)
