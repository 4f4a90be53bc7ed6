"""Damage is never read as data, and limits hold before anything is allocated."""

import json
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stores import forms
from stores.forms import BLOSC, BYTES, CRC32C, FORMS, GZIP, ZSTD, refused, sample, sharded

import xentcli
from xentcli.stores.buffers import Buffers
from xentcli.stores.inputs import open_parts

LOGITS = sample((8, 40))
CHAINS = {
    "plain": [BYTES],
    "zstd": [BYTES, ZSTD],
    "gzip": [BYTES, GZIP],
    "blosc": [BYTES, BLOSC],
    "blosc and checksum": [BYTES, BLOSC, CRC32C],
    "shard": [sharded((2, 40), [BYTES, BLOSC])],
    "shard without a checksum": [sharded((2, 40), [BYTES], [BYTES])],
    "shard with its index first": [sharded((2, 40), [BYTES, BLOSC], location="start")],
    "nested shard": [sharded((2, 40), [sharded((1, 40), [BYTES, BLOSC])])],
}


def assert_refused(name, *words):
    with refused(*words):
        xentcli.softmax(name, output="out/p.npy")


def npy(header, data=b""):
    Path("x.npy").write_bytes(b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode() + data)
    return "x.npy"


def npy_of_shape(shape, data=b""):
    return npy(str({"descr": "<f4", "fortran_order": False, "shape": shape}), data)


def safetensors(entries, data):
    header = json.dumps(entries).encode()
    Path("x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    return "x.safetensors"


@pytest.mark.parametrize("form", FORMS)
def test_any_file_cut_short_is_named(form):
    name = FORMS[form]("x", LOGITS)
    files = [path for path in Path().rglob("*") if path.is_file() and path.name != "config.json"]
    if form == "zarr member":
        files = [path for path in files if path.is_relative_to(name)]
    assert files
    for path in files:
        data = path.read_bytes().rstrip(b"\n")
        for length in (0, len(data) // 8, len(data) // 2, len(data) - 1):
            path.write_bytes(data[:length])
            with refused(str(path)):
                xentcli.softmax(name, output=True)
        path.write_bytes(data)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_cut_chunk_or_shard_is_named(chain):
    forms.write_v3("x.zarr", LOGITS, (4, 40), CHAINS[chain])
    data = (path := Path("x.zarr/c/1/0")).read_bytes()
    for length in (0, 1, 15, 17, len(data) // 2, len(data) - 16, len(data) - 1):
        path.write_bytes(data[:length])
        assert_refused("x.zarr", "x.zarr/c/1/0", "damaged")


@pytest.mark.parametrize("chain", ["plain", "zstd", "gzip", "blosc"])
@pytest.mark.parametrize("rows", [2, 8])
def test_a_chunk_of_another_size_is_named(chain, rows):
    forms.write_v3("x.zarr", LOGITS, (4, 40), CHAINS[chain])
    os.replace(forms.write_v3("other.zarr", LOGITS, (rows, 40), CHAINS[chain]) + "/c/0/0", "x.zarr/c/1/0")
    assert_refused("x.zarr", "x.zarr/c/1/0", f"640 bytes expected, {160 * rows} found")


@pytest.mark.parametrize("entry", [(10**6, 320), (0, 2**63), (2**64 - 1, 320), (0, 2**64 - 1), (0, 0)])
def test_a_shard_index_that_lies(entry):
    forms.write_v3("x.zarr", LOGITS, (4, 40), CHAINS["shard without a checksum"])
    path = Path("x.zarr/c/1/0")
    path.write_bytes(path.read_bytes()[:-16] + struct.pack("<QQ", *entry))
    assert_refused("x.zarr", "x.zarr/c/1/0", "damaged")


@pytest.mark.parametrize(
    ("write", "file"),
    [
        (lambda: forms.write_npz("x.npz", {"x": np.tile(LOGITS, (300, 1))}), "x.npz"),
        (lambda: forms.write_npz("x.npz", {"x": sample((300, 40))}, compressed=True), "x.npz"),
        (lambda: forms.write_v3("x.zarr", LOGITS, (8, 40), [BYTES, CRC32C]), "x.zarr/c/0/0"),
        (lambda: forms.zipped(forms.write_v3("x.zarr", sample((300, 40)), (300, 40))), "x.zarr.zip"),
        (lambda: FORMS["zarr deflated shards"]("x", sample((1, 9000))), "x.zarr.zip"),
        (
            lambda: forms.zipped(
                forms.write_v3("x.zarr", sample((300, 40)), (300, 40), [sharded((2, 40), [BYTES])])
            ),
            "x.zarr.zip",
        ),
        (lambda: forms.write_hdf5("x.h5", {"x": sample((1, 9000))}, True, compression="gzip"), "x.h5"),
        (lambda: forms.write_hdf5("x.h5", {"x": sample((1, 9000))}, True, fletcher32=True), "x.h5"),
    ],
)
def test_checksums_catch_a_flipped_bit(write, file):
    name = write()
    xentcli.softmax(name, output=True)
    data = bytearray(Path(file).read_bytes())
    data[len(data) // 2] ^= 1
    Path(file).write_bytes(data)
    assert_refused(name, file, "damaged")


def test_headers_that_lie_about_sizes():
    assert_refused(npy_of_shape((2, 2), bytes(12)), "x.npy", "16 bytes of data expected, 12 found")
    assert_refused(npy_of_shape((2**40, 2)), "x.npy", "0 found")
    assert_refused(npy_of_shape((-2, -2), bytes(16)), "x.npy", "no valid shape")
    for shape, offsets in (([2, 2], [0, 12]), ([2, 2], [0, 16]), ([2], [4, 12]), ([2**40], [0, 2**42])):
        entry = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        assert_refused(safetensors({"x": entry}, bytes(12)), "x.safetensors")
    overlapping = {key: {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]} for key in "xy"}
    assert_refused(safetensors(overlapping, bytes(12)) + "/x", "x.safetensors", "damaged")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_lies_about_sizes(method):
    npy_of_shape((2**40, 2), bytes(8192))
    with zipfile.ZipFile("x.npz", "w", method) as archive:
        archive.write("x.npy")
        archive.getinfo("x.npy").file_size += 2**43 - 8192
    assert_refused("x.npz", "x.npz", "damaged")


def test_a_model_folder_that_disagrees_with_its_index():
    name = forms.write_model("model", {"a": LOGITS, "b": LOGITS})
    shard, index = "model-1-of-2.safetensors", "model/model.safetensors.index.json"
    for places, cause in (
        ({"c": shard}, "lacks c"),
        ({"a": "gone"}, "gone is missing"),
        ({"a": "../x"}, index),
    ):
        forms.edit_json(index, weight_map=places)
        assert_refused(f"{name}/a", cause)


def test_limits():
    assert xentcli.softmax(npy_of_shape((1,) * 31 + (2,), bytes(8)), output=True).rows == 1
    assert_refused(npy_of_shape((1,) * 33, bytes(4)), "x.npy", "rank 33", "32")
    assert_refused(npy(" " * 70_000), "x.npy", "64 KiB")
    Path("x.safetensors").write_bytes(struct.pack("<Q", 33 << 20))
    os.truncate("x.safetensors", 34 << 20)
    with pytest.raises(xentcli.XentError, match=r"x\.safetensors .* 16 MiB"):
        xentcli.softmax("x.safetensors", output=True)
    os.rename("x.safetensors", forms.write_v2("large.zarr", LOGITS, (4, 40)) + "/.zattrs")
    with pytest.raises(xentcli.XentError, match=r"large\.zarr .* 32 MiB"):
        xentcli.softmax("large.zarr", output=True)
    os.remove("large.zarr/.zattrs")
    for shape, chunks, cause in (
        ((1, 2**31), (1, 40), "2^31"),
        ((2**50, 40), (4, 40), "2^53"),
        ((8, 40), (2**40, 40), "chunk shape"),
    ):
        forms.edit_json("large.zarr/.zarray", shape=shape, chunks=chunks)
        assert_refused("large.zarr", "large.zarr", cause)
    forms.edit_json("large.zarr/.zarray", chunks=(2**28, 40), compressor={"id": "zstd"})
    assert_refused("large.zarr", "memory")


def test_a_header_of_too_many_values_is_not_parsed():
    assert_refused(safetensors({"__metadata__": [[]] * 500_001}, b""), "x.safetensors", "1,000,000 values")
    forms.write_model("model", {"a": LOGITS, "b": LOGITS})
    forms.edit_json("model/model.safetensors.index.json", metadata=[[]] * 500_001)
    assert_refused("model/a", "index.json", "limit")


def test_no_flipped_bit_in_a_zip_directory_changes_a_value():
    expected = sample((2, 3))
    forms.write_v2("x.zarr", expected, (1, 3))
    data = Path(forms.zipped("x.zarr")).read_bytes()
    refusals = 0
    for place in range(data.index(b"PK\1\2"), len(data)):
        for bit in (0, 7):
            flipped, found = bytearray(data), np.empty_like(expected)
            flipped[place] ^= 1 << bit
            Path(name := f"{place}-{bit}.zip").write_bytes(flipped)
            try:
                assert open_parts(name, "logits").joined().read(((0, 2), (0, 3)), found, Buffers(), "") == []
                np.testing.assert_array_equal(found, expected)
            except xentcli.XentError:
                refusals += 1
    assert refusals > 100


def test_a_comment_that_swallows_the_other_entries():
    data = bytearray(Path(name := forms.zipped(forms.write_v2("x.zarr", LOGITS, (4, 40)))).read_bytes())
    data[data.index(b"PK\1\2") + 33] ^= 4
    Path(name).write_bytes(data)
    assert_refused(name, name, "damaged")


@pytest.mark.parametrize("rows", [b"0", b"4"])
def test_an_npz_member_whose_shape_is_damaged(rows):
    path = Path(forms.write_npz("x.npz", {"x": LOGITS}))
    path.write_bytes(path.read_bytes().replace(b"(8, 40)", b"(" + rows + b", 40)"))
    assert_refused("x.npz", "x.npz/x", "damaged")


@pytest.mark.parametrize(
    "file", ["x.safetensors", "x.npy", "x.h5", "x.bin", "model/model.safetensors", "x.zarr/0.0"]
)
def test_a_git_lfs_pointer_is_named(file):
    forms.write_model("model", {"x": LOGITS}, shards=1)
    forms.write_v2("x.zarr", LOGITS, (8, 40))
    Path(file).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1280\n")
    assert_refused(file.partition("/")[0], file, "Git LFS pointer")
