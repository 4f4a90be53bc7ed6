"""Zarr as other programs write it."""

import os
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import oracle
import pytest
import zarr
from stores import forms
from stores.forms import BIG_ENDIAN, BLOSC, BYTES, CRC32C, GZIP, ZSTD, refused, sample, sharded, transpose

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
SHAPE, CHUNKS, INNER = (7, 5, 9), (4, 4, 6), (2, 1, 3)
TURN = transpose((2, 0, 1))
TENSORSTORE = {
    "plain": {},
    "zstd and checksum": {"codecs": [BYTES, ZSTD, CRC32C]},
    "blosc": {"codecs": [BYTES, BLOSC]},
    "big-endian": {"codecs": [BIG_ENDIAN]},
    "two transposes": {"codecs": [TURN, transpose((1, 0, 2)), BYTES, GZIP]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "configuration": {"separator": "/"}}},
    "shards": {"codecs": [sharded(INNER, [TURN, BIG_ENDIAN, BLOSC])]},
    "index first": {"codecs": [sharded(INNER, [BYTES], [BIG_ENDIAN], "start")]},
    "nested shards": {"codecs": [sharded((2, 4, 6), [sharded((2, 4, 3))])]},
    "transposed shards": {"codecs": [TURN, sharded((3, 2, 1))]},
}


def extra(name, **settings):
    return {"name": f"numcodecs.{name}", "configuration": settings}


V2_COMPRESSORS = [
    numcodecs.get_codec({"id": kind}) for kind in ("zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
]
ZARR_PYTHON = {
    **{f"v2 {c.codec_id}": {"zarr_format": 2, "compressors": c} for c in V2_COMPRESSORS},
    "v2 big-endian fortran": {"zarr_format": 2, "dtype": ">f4", "order": "F"},
    "v2 filters": {"zarr_format": 2, "filters": [numcodecs.AsType("f8", "f4"), numcodecs.Shuffle(8)]},
    "default": {},
    "shards": {"chunks": INNER, "shards": CHUNKS},
    "numcodecs": {"compressors": [extra("shuffle", elementsize=4), extra("zlib"), extra("fletcher32")]},
    "filter": {"filters": [extra("astype", encode_dtype="f8", decode_dtype="f4")]},
    "transposed filter": {"filters": [TURN, extra("astype", encode_dtype="f8", decode_dtype="f4")]},
}


def assert_read_and_rewritten(array):
    """Also in place, which must encode the same way again."""
    xentcli.softmax("x.zarr", output="p.zarr")
    oracle.assert_close(forms.read("p.zarr"), oracle.softmax(array))
    assert forms.values("x.zarr", array).tobytes() == array.tobytes()
    before = forms.document("x.zarr")
    xentcli.update("x.zarr", array, op="add", in_place=True)
    assert forms.document("x.zarr") == before
    return oracle.update(array, array, "add")


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(layout, "float32") for layout in TENSORSTORE]
    + [
        (layout, "bfloat16") for layout in ("plain", "blosc", "big-endian", "two transposes", "nested shards")
    ],
)
def test_tensorstore(layout, dtype):
    forms.write_v3("x.zarr", array := sample(SHAPE, dtype), CHUNKS, **TENSORSTORE[layout])
    doubled = assert_read_and_rewritten(array)
    oracle.assert_same_bits(forms.read("x.zarr"), doubled)


@pytest.mark.parametrize("layout", ZARR_PYTHON)
def test_zarr_python(layout):
    settings = {"shape": SHAPE, "chunks": CHUNKS, "dtype": "f4"} | ZARR_PYTHON[layout]
    zarr.create_array("x.zarr", **settings)[...] = array = sample(SHAPE)
    doubled = assert_read_and_rewritten(array)
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[...], doubled)


@pytest.mark.parametrize("dtype", ["bfloat16", "<V2", "|V2"])
def test_v2_bfloat16(dtype):
    forms.write_v2("x.zarr", sample((1,), "bfloat16"), [1])
    forms.edit_json("x.zarr/.zarray", dtype=dtype)
    Path("x.zarr/0").write_bytes(bytes.fromhex("2842"))
    assert forms.values("x.zarr", np.zeros(1)).tolist() == [42]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stale_consolidated_metadata_is_not_believed(zarr_format):
    zarr.consolidate_metadata(forms.write_group("g.zarr", {"x": sample((2, 2))}, zarr_format))
    shutil.rmtree("g.zarr/x")
    array = sample(SHAPE, "float64")
    (forms.write_v3 if zarr_format == 3 else forms.write_v2)("g.zarr/x", array, CHUNKS)
    np.testing.assert_array_equal(forms.values("g.zarr", array), array)


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", "NaN", np.nan),
        ("float16", "-Infinity", -np.inf),
        ("float32", "0x40490000", 3.140625),
        ("bfloat16", 1.5, 1.5),
        ("bfloat16", "0x4228", 42),
        ("int64", 2**63 - 1, 2**63 - 1),
        ("bool", True, True),
        ("complex64", [1, "Infinity"], complex(1, np.inf)),
    ],
)
def test_fill_values(dtype, fill, expected):
    array = np.zeros(2, oracle.FLOATS.get(dtype, dtype))
    forms.write_v3("x.zarr", array, [1])
    forms.edit_json("x.zarr/zarr.json", fill_value=fill)
    os.remove("x.zarr/c/1")
    found = xentcli.update(array, "x.zarr", op="assign", output=True, as_given=True).output
    np.testing.assert_array_equal(forms.typed(found).astype(type(expected)), [0, expected])


HOLED = {
    "v2": {"zarr_format": 2},
    "v3": {},
    "uncompressed": {"compressors": None},
    "inside shards": {"shards": (8, 40)},
    "whole shards": {"shards": (2, 40)},
}


def holed(name, array, **layout):
    """Three chunks, a shard's worth and one more, are left out because they hold the fill value."""
    array[2:4] = array[6:8, 20:] = 0
    zarr.create_array(name, shape=array.shape, dtype=array.dtype, chunks=(2, 20), **layout)[...] = array
    return array


@pytest.mark.parametrize("layout", HOLED)
def test_absent_chunks_are_counted_once_and_refused_by_default(layout):
    logits = holed("x.zarr", sample((9, 37)), **HOLED[layout])
    for number, options in enumerate([{}, {"chunks": (3, 7)}, {"axis": 0, "chunks": (1, 1)}]):
        result = xentcli.softmax("x.zarr", output=f"{number}.zarr", missing="fill", **options)
        assert (result.missing_chunks, result.warnings) == (3, [])
        oracle.assert_close(
            forms.read(f"{number}.zarr"), oracle.softmax(logits, axis=options.get("axis", -1))
        )
    with refused("x.zarr lacks chunks", "missing='fill'"):
        xentcli.compare(logits, "x.zarr")


def test_absent_chunks_in_transposed_shards():
    logits = sample((4, 40))
    logits[:2, 20:] = 0
    forms.write_v3("x.zarr", logits, (4, 40), [transpose((1, 0)), sharded((20, 2), [BYTES], [BYTES])])
    # The third of the index's four entries, which are in the transposed order.
    data = (shard := Path("x.zarr/c/0/0")).read_bytes()
    shard.write_bytes(data[:-32] + b"\xff" * 16 + data[-16:])
    result = xentcli.softmax("x.zarr", output=True, missing="fill")
    assert result.missing_chunks == 1
    oracle.assert_close(result.output, oracle.softmax(logits))


def test_absent_chunks_are_normal_in_labels_and_params():
    labels = holed("labels.zarr", np.ones((9, 37), int))
    logits = sample((9, 37, 2))
    for shift in (False, True):
        result = xentcli.loss(
            logits, "labels.zarr", output=True, backprop=True, reduction="mean", shift=shift, strict=True
        )
        oracle.assert_loss(result, oracle.loss(logits, labels, reduction="mean", shift=shift))
        assert result.missing_chunks == 3
    assert (
        xentcli.update("labels.zarr", "labels.zarr", op="add", output=True, strict=True).missing_chunks == 6
    )


def test_absent_chunks_in_a_pattern():
    logits = np.concatenate([holed(f"x{number}.zarr", sample((9, 37), seed=number)) for number in range(3)])
    result = xentcli.softmax("x*.zarr", output=True, missing="fill")
    assert result.missing_chunks == 9
    oracle.assert_close(result.output, oracle.softmax(logits))


def test_an_uncompressed_chunk_may_be_larger_than_the_budget():
    logits = np.tile(sample((11, 2100)), (100, 1))
    forms.write_v3("x.zarr", logits, (1024, 2100))
    os.remove("x.zarr/c/1/0")
    logits[1024:] = 0
    result = xentcli.softmax("x.zarr", output=True, memory="4MiB", missing="fill")
    assert result.missing_chunks == 1
    np.testing.assert_array_equal(result.output, xentcli.softmax(logits, output=True).output)
    os.truncate("x.zarr/c/0/0", 4000)
    with refused("x.zarr/c/0/0", "4000 found"):
        xentcli.softmax("x.zarr", output="p.npy")


@pytest.mark.parametrize("codec", ["made_up", "numcodecs.made_up", "numcodecs.pickle", "pickle"])
def test_an_unknown_codec_is_named_before_any_work(codec):
    unknown, name = {"name": codec, "configuration": {}}, codec.removeprefix("numcodecs.")
    forms.write_v3("v3.zarr", sample(SHAPE), CHUNKS)
    for codecs in ([unknown], [BYTES, unknown], [unknown, BYTES], [sharded(INNER, [BYTES, unknown])]):
        forms.edit_json("v3.zarr/zarr.json", codecs=codecs)
        with refused("v3.zarr", f"codec {name}"):
            xentcli.softmax("v3.zarr", output="p.npy", dry_run=True)
    forms.write_v2("v2.zarr", sample(SHAPE), CHUNKS)
    forms.edit_json("v2.zarr/.zarray", compressor={"id": name})
    with refused("v2.zarr", f"codec {name}"):
        xentcli.softmax("v2.zarr", output="p.npy", dry_run=True)


WIDEN = extra("astype", encode_dtype="f8")
FILTERED = {
    "before a transpose": [WIDEN, TURN, BYTES],
    "before big-endian bytes": [extra("astype", encode_dtype=">f8"), BIG_ENDIAN, ZSTD],
    "before shards": [WIDEN, sharded(INNER, [BYTES, ZSTD])],
    "in shards": [sharded(INNER, [WIDEN, TURN, BYTES])],
}


@pytest.mark.parametrize("codecs", FILTERED.values(), ids=list(FILTERED))
def test_a_filter_anywhere_among_the_codecs(codecs):
    array = sample(SHAPE)
    zarr.create(SHAPE, chunks=CHUNKS, dtype=array.dtype, codecs=codecs, store="x.zarr")[...] = array
    # zarr-python has filled in the settings that may be left out.
    forms.edit_json("x.zarr/zarr.json", codecs=codecs)
    doubled = assert_read_and_rewritten(array)
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[...], doubled)


def test_a_lossy_filter_before_shards_is_not_written_in_place():
    codecs = [extra("quantize", digits=1), sharded(INNER)]
    zarr.create(SHAPE, chunks=CHUNKS, dtype="f4", codecs=codecs, store="x.zarr")[...] = array = sample(SHAPE)
    with refused("x.zarr", "codec quantize"):
        xentcli.update("x.zarr", array, op="add", in_place=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_mask_of_packed_bits(zarr_format):
    mask, packing = sample(SHAPE) > 0, numcodecs.PackBits() if zarr_format == 2 else extra("packbits")
    zarr.create_array("x.zarr", data=mask, chunks=CHUNKS, filters=[packing], zarr_format=zarr_format)
    np.testing.assert_array_equal(forms.values("x.zarr", mask), mask)
