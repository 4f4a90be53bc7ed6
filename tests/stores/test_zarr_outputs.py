import json
import os
from pathlib import Path

import numpy as np
import oracle
import pytest
import xarray
import zarr
from stores import forms
from stores.forms import BLOSC, BYTES, GZIP, ZSTD, document, refused, sample, sharded

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
each_format = pytest.mark.parametrize("zarr_format", [2, 3])
SHAPE, CHUNKS = (6, 5, 8), (4, 2, 8)
LOGITS = sample(SHAPE)
# Whole chunks of the outputs are 0, which is the fill value.
LABELS = np.where(np.arange(6)[:, None] < 4, -100, np.arange(30).reshape(6, 5) % 8)


def compressor(name):
    array = zarr.open_array(name)
    if not array.compressors:
        return "none"
    codec = array.compressors[0]
    settings = codec.get_config() if array.metadata.zarr_format == 2 else codec.to_dict()
    return settings.get("id") or settings["name"]


@each_format
@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
def test_outputs_open_elsewhere_with_the_same_values(zarr_format, compression):
    layout = {"zarr_format": zarr_format, "compression": compression, "chunks": "4,2,-1"}
    unnamed = forms.write_v3("x.zarr", LOGITS, CHUNKS)

    def jobs(at, **layout):
        loss = xentcli.loss(
            unnamed, LABELS, output=at("loss"), backprop=at("grad"), dtype="float16", **layout
        )
        top = xentcli.softmax(LOGITS, top_k=3, output=at("top"), indices=at("classes"), **layout)
        argmax = xentcli.softmax(LOGITS, indices=at("argmax"), **layout)
        return {"loss": loss.output, "grad": loss.backprop, "top": top.output, "classes": top.indices} | {
            "argmax": argmax.indices
        }

    jobs("out.zarr/{}".format, **layout)
    dataset = xarray.open_zarr("out.zarr", consolidated=False, chunks=None)
    for key, expected in jobs(lambda key: True).items():
        array = zarr.open_group("out.zarr")[key]
        for actual in (array[...], forms.read(f"out.zarr/{key}"), dataset[key].values):
            oracle.assert_same_bits(actual, expected)
        assert (array.metadata.zarr_format, array.chunks) == (zarr_format, (4, 2, *expected.shape[2:]))
        assert array.nchunks_initialized == array.nchunks
        assert compressor(f"out.zarr/{key}") == compression.replace("lz4", "blosc")


@each_format
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (5, 3)])
def test_every_dtype_and_degenerate_shape_opens_in_tensorstore(zarr_format, shape):
    for dtype in ("bfloat16", "float64", "complex128", "int8", "uint64", "bool"):
        array = sample(shape, dtype) if "float" in dtype else np.abs(sample(shape)).astype(dtype)
        xentcli.update(array, array, op="assign", output=dtype + ".zarr", zarr_format=zarr_format)
        oracle.assert_same_bits(forms.read(dtype + ".zarr"), array)
        oracle.assert_same_bits(forms.values(dtype + ".zarr", array), array)


def test_the_default_is_v3_uncompressed_in_whole_rows():
    logits = np.zeros((3000, 1000), np.float32)
    for memory, rows in (("512MiB", 1048), ("16MiB", 262)):
        plan = xentcli.softmax(logits, output="p.zarr", memory=memory, dry_run=True).plan
        assert plan["tensors"][0]["chunks"] == (rows, 1000)
    xentcli.softmax(LOGITS, output="p.zarr")
    assert document("p.zarr")["codecs"] == [BYTES]


@each_format
def test_outputs_follow_an_xarray_input(zarr_format):
    attributes = {"model": "tiny", "nested": {"step": 3}}
    dataset = xarray.Dataset({"logits": (("batch", "time", "token"), LOGITS, attributes)})
    dataset = dataset.assign_coords(step=("time", np.arange(5)))
    encoding = {"logits": {"chunks": (4, 2, 3), "_FillValue": 0.0}}
    dataset.to_zarr("d.zarr", zarr_format=zarr_format, encoding=encoding, consolidated=True)
    xentcli.loss("d.zarr/logits", LABELS, output="d.zarr/loss", backprop="d.zarr/grad")
    xentcli.softmax("d.zarr/logits", top_k=2, output="d.zarr/top")
    found, expected = xarray.open_zarr("d.zarr", consolidated=True, chunks=None), oracle.loss(LOGITS, LABELS)
    oracle.assert_close(found.loss.values, expected.output)
    oracle.assert_close(found.grad.values, expected.backprop)
    for key, last, width in (("loss", (), ()), ("grad", ("token",), (3,)), ("top", ("top_2",), (2,))):
        assert (found[key].dims, found[key].attrs) == (("batch", "time", *last), attributes)
        assert found[key].encoding["chunks"] == (4, 2, *width)
        assert compressor(f"d.zarr/{key}") == compressor("d.zarr/logits") != "none"


@each_format
def test_a_compressor_carries_over_to_the_other_format(zarr_format):
    nearest = {
        "zlib": "zlib" if zarr_format == 2 else "gzip",
        "lz4": "blosc",
        "lzma": "zstd",
        "blosc": "blosc",
    }
    inputs = {}
    for kind, expected in nearest.items():
        settings = {"id": kind} | {"zlib": {"level": -1}, "blosc": {"shuffle": -1}}.get(kind, {})
        zarr.create_array(kind, data=LOGITS, zarr_format=2, compressors=settings)
        inputs[kind] = expected
    for codec in (ZSTD, GZIP, BLOSC):
        inputs[forms.write_v3(f"v3-{codec['name']}", LOGITS, CHUNKS, [BYTES, codec])] = codec["name"]
    for name, expected in inputs.items():
        xentcli.softmax(name, output=f"{name}.zarr", zarr_format=zarr_format)
        assert compressor(f"{name}.zarr") == expected
        oracle.assert_close(forms.read(f"{name}.zarr"), oracle.softmax(LOGITS))


def test_shards_are_followed_if_eight_fit():
    logits = sample((600, 256))
    forms.write_v3("x.zarr", logits, (512, 256), [sharded((64, 256))])
    for memory, shards in (("4MiB", (512, 256)), ("3MiB", None)):
        xentcli.softmax("x.zarr", output="p.zarr", memory=memory, overwrite=True)
        array = zarr.open_array("p.zarr")
        assert (array.chunks, array.shards, compressor("p.zarr")) == ((64, 256), shards, "zstd")
        oracle.assert_close(array[...], oracle.softmax(logits))


def test_chunks_of_the_wrong_rank_are_refused():
    with refused("chunks has 2 entries", "3 axes"):
        xentcli.softmax(LOGITS, output="p.zarr", chunks="2,2")


@each_format
def test_missing_groups_take_the_format_above_and_are_consolidated(zarr_format):
    forms.write_group("g.zarr", {"old/x": LOGITS, "foreign": LOGITS}, zarr_format)
    zarr.consolidate_metadata("g.zarr", "old")
    zarr.consolidate_metadata("g.zarr")
    xentcli.softmax(LOGITS, output="g.zarr/new/deep/p")
    xentcli.softmax(LOGITS, indices="g.zarr/old/x", overwrite=True)
    root = zarr.open_consolidated("g.zarr")
    assert root["new/deep/p"].metadata.zarr_format == root["new/deep"].metadata.zarr_format == zarr_format
    oracle.assert_close(root["new/deep/p"][...], oracle.softmax(LOGITS))
    for array in (root["old/x"], zarr.open_consolidated("g.zarr/old")["x"]):
        np.testing.assert_array_equal(array[...], LOGITS.argmax(-1))
    assert not Path("g.zarr/new/.zmetadata").exists()
    with refused(f"Zarr v{zarr_format} group", "zarr_format"):
        xentcli.softmax(LOGITS, output="g.zarr/q", zarr_format=5 - zarr_format)


def test_a_sibling_with_an_unknown_codec_stays_listed():
    zarr.consolidate_metadata(forms.write_group("g.zarr", {"foreign": LOGITS}, 2))
    forms.edit_json("g.zarr/foreign/.zarray", compressor={"id": "imagecodecs_jpegxl"})
    xentcli.softmax(LOGITS, output="g.zarr/p")
    listed = json.loads(Path("g.zarr/.zmetadata").read_text())["metadata"]
    assert {"foreign/.zarray", "p/.zarray"} <= listed.keys()


def test_plain_folders_above_do_not_become_groups():
    xentcli.softmax(LOGITS, output="a/b.zarr/c/p")
    assert os.listdir("a") == ["b.zarr"]
    assert zarr.open_group("a/b.zarr")["c/p"].shape == SHAPE
