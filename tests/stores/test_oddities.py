"""What NumPy or zarr-python reads is read, and one odd member spoils no other."""

import bz2
import gzip
import json
import lzma
import os
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numcodecs
import numpy as np
import oracle
import pytest
import zarr
from stores import forms
from stores.forms import BYTES, ZSTD, refused, sample, sharded

import xentcli
from xentcli.ops.info import info

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
ARRAY = sample((8, 6))
COMPRESS = {"gzip": gzip.compress, "zlib": zlib.compress, "bz2": bz2.compress, "lzma": lzma.compress} | {
    kind: numcodecs.get_codec({"id": kind}).encode for kind in ("zstd", "lz4", "blosc")
}


def assert_read(name, array=ARRAY):
    oracle.assert_same_bits(forms.values(name, array), array)


def one_chunk(compressor, data):
    forms.write_v2("x.zarr", ARRAY, ARRAY.shape)
    forms.edit_json("x.zarr/.zarray", compressor=compressor)
    Path("x.zarr/0.0").write_bytes(data)
    return "x.zarr"


@pytest.mark.filterwarnings("ignore:Reading")
def test_a_header_from_python_2():
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (8L, 6L), }\n"
    Path("x.npy").write_bytes(
        b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + ARRAY.tobytes()
    )
    assert_read("x.npy", np.load("x.npy"))


def test_bytes_after_an_array_are_doubted_and_never_lost():
    data = Path(forms.write_npy("x.npy", ARRAY)).read_bytes()
    Path("x.npy").write_bytes(data + b"a note")
    with refused("x.npy", "6 bytes after"):
        xentcli.softmax("x.npy", output=True)
    oracle.assert_close(xentcli.softmax("x.npy", output=True, as_given=True).output, oracle.softmax(ARRAY))
    with refused("x.npy", "would lose"):
        xentcli.update("x.npy", ARRAY, op="add", in_place=True, as_given=True)
    Path("x.npy").write_bytes(data * 2)
    with refused("x.npy", "several arrays"):
        xentcli.softmax("x.npy", output=True)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_an_archive_with_a_stub_a_comment_and_other_files(method, monkeypatch):
    array = sample((300, 200))
    Path("x.npz").write_bytes(b"a stub that unpacks what follows")
    # The array's sizes and the directory's place then go into zip64's fields.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    with zipfile.ZipFile("x.npz", "a", method) as archive:
        archive.writestr("notes.txt", "no array")
        archive.writestr("broken.npy", "no array")
        archive.write(forms.write_npy("plain.npy", array), "é")
        archive.write("plain.npy", "packed.npy", zipfile.ZIP_BZIP2)
        archive.comment = b"a comment"
    for axis in (0, 1):
        found = xentcli.softmax("x.npz/é", axis=axis, output=True, memory="512KiB", threads=2)
        oracle.assert_close(found.output, oracle.softmax(array, axis=axis))
    with refused("x.npz/packed", "method 12", "unpack"):
        xentcli.softmax("x.npz/packed", output=True)
    with refused("x.npz/broken", "not a .npy"):
        xentcli.softmax("x.npz/broken", output=True)
    with refused("x.npz/broken", "not a .npy"):
        xentcli.update("x.npz", "x.npz", op="add", exclude=["broken", "packed"], output="out.safetensors")


@pytest.mark.parametrize("kind", ["blosc", "gzip", "zlib", "bz2"])
def test_padding_after_a_chunk(kind):
    assert_read(one_chunk({"id": kind}, COMPRESS[kind](ARRAY.tobytes()) + bytes(16)))


@pytest.mark.parametrize("kind", ["zstd", "gzip", "bz2", "lzma"])
def test_a_chunk_of_several_frames(kind):
    frames = [COMPRESS[kind](half.tobytes()) for half in np.split(ARRAY, 2)]
    assert_read(one_chunk({"id": kind, "another_librarys_hint": 1}, b"".join(frames)))
    Path("x.zarr/0.0").write_bytes(frames[0])
    with refused("x.zarr/0.0", "damaged"):
        xentcli.softmax("x.zarr", output=True)


def streamed_zstd(size):
    """A frame that states no size, and holds runs of zeros."""
    blocks = [(128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"] * (size >> 17)
    return b"\x28\xb5\x2f\xfd\x00\x58" + b"".join(blocks) + b"\x01\x00\x00"


@pytest.mark.parametrize("kind", [*COMPRESS, "zstd streamed", "zstd later", "zip"])
def test_a_chunk_is_never_inflated_past_its_size(kind):
    size = 4 << 20
    if kind == "zip":
        name = forms.zipped(one_chunk(None, bytes(size)), zipfile.ZIP_DEFLATED)
    else:
        data = COMPRESS[kind](bytes(size)) if kind in COMPRESS else streamed_zstd(size)
        first = COMPRESS["zstd"](ARRAY.tobytes()) if kind == "zstd later" else b""
        name = one_chunk({"id": kind.split()[0]}, first + data)
    tracemalloc.start()
    try:
        with pytest.raises(xentcli.XentError, match=r"0\.0 is damaged"):
            xentcli.softmax(name, output=True)
        # LZMA reserves its whole dictionary, but touches only what it has written.
        assert tracemalloc.get_traced_memory()[1] < size * (2.5 if kind == "lzma" else 0.75)
    finally:
        tracemalloc.stop()


def test_snappy_is_missing_not_damaged():
    forms.write_v2("x.zarr", np.zeros((64, 64), "f4"), (64, 64), {"id": "blosc", "cname": "snappy"})
    with refused("x.zarr needs the codec Blosc-snappy"):
        xentcli.softmax("x.zarr", output=True)
    # Blosc stores so small a chunk as it is, which takes no snappy.
    forms.write_v2("y.zarr", ARRAY, (1, 6), {"id": "blosc", "cname": "snappy"})
    xentcli.softmax("y.zarr", output="p.zarr")
    oracle.assert_close(forms.read("p.zarr"), oracle.softmax(ARRAY))


def test_odd_members_of_a_group_are_listed_and_kept():
    forms.write_group("g.zarr", {"x": ARRAY, "foreign": ARRAY}, 2)
    forms.edit_json("g.zarr/foreign/.zarray", compressor={"id": "imagecodecs_jpegxl"})
    zarr.create_array("g.zarr/lossy", data=ARRAY, zarr_format=2, filters=[numcodecs.Delta("f4")])
    assert len(info(["g.zarr"])["tensors"]) == 3
    with refused("g.zarr/foreign", "imagecodecs_jpegxl"):
        xentcli.update("g.zarr", "g.zarr", op="add", in_place=True)
    before = [Path(f"g.zarr/{key}/0.0").read_bytes() for key in ("foreign", "lossy")]
    xentcli.update("g.zarr", "g.zarr", op="add", exclude=["foreign", "lossy"], in_place=True)
    assert [Path(f"g.zarr/{key}/0.0").read_bytes() for key in ("foreign", "lossy")] == before
    assert_read("g.zarr/x", 2 * ARRAY)


@pytest.mark.parametrize("node", ["g.zarr", "g.zarr/x"])
def test_an_unknown_field_is_refused_unless_it_may_be_ignored(node):
    forms.write_group("g.zarr", {"x": ARRAY})
    for value in (1, {"name": "x"}, {"must_understand": True}):
        forms.edit_json(f"{node}/zarr.json", novelty=value)
        with refused(f"{node}/zarr.json", "novelty"):
            xentcli.softmax("g.zarr", output=True)
    forms.edit_json(f"{node}/zarr.json", novelty={"must_understand": False})
    assert_read("g.zarr")


def test_chunks_under_other_keys_are_refused():
    forms.write_v2("labels.zarr", np.ones((8, 2), int), (4, 2), dimension_separator="/")
    logits, document = sample((8, 2, 3)), forms.document("labels.zarr")
    del document["dimension_separator"]
    Path("labels.zarr/.zarray").write_text(json.dumps(document))
    with refused("labels.zarr has chunks such as", "the first 0.0"):
        xentcli.loss(logits, "labels.zarr", as_given=True)
    params = forms.write_npy("params.npy", np.ones((8, 2), int))
    with refused("separator"):
        xentcli.update(params, "labels.zarr", op="assign", in_place=True)
    # A member that is only kept would be rewritten as zeros.
    forms.write_group("g.zarr", {"x": ARRAY}, 2)
    os.rename("labels.zarr", "g.zarr/kept")
    with refused("g.zarr/kept", "separator"):
        xentcli.update("g.zarr", "g.zarr", op="add", exclude=["kept"], in_place=True)
    # All of class 0, or only the last chunk stored, beside a note: both are ordinary.
    array = zarr.create_array("zeros.zarr", shape=(8, 2), chunks=(4, 2), dtype=int)
    Path("zeros.zarr/notes.txt").touch()
    assert xentcli.loss(logits, "zeros.zarr").warnings == []
    array[-1] = 1
    assert xentcli.loss(logits, "zeros.zarr").warnings == []


@pytest.mark.parametrize(
    "codecs",
    [[sharded((4, 40), [sharded((2, 20))])], [sharded((2, 20), [BYTES]), ZSTD]],
    ids=["nested", "whole"],
)
def test_absent_chunks_inside_nested_shards_are_counted(codecs):
    logits = sample((9, 37))
    logits[2:4, :20] = logits[8:, 20:] = 0
    layout = {"chunks": (8, 40), "serializer": codecs[0], "compressors": codecs[1:]}
    zarr.create_array("x.zarr", data=logits, **layout)
    for number, options in enumerate([{}, {"chunks": (3, 7)}]):
        result = xentcli.softmax("x.zarr", output=f"{number}.zarr", missing="fill", **options)
        assert result.missing_chunks == 2
        oracle.assert_close(forms.read(f"{number}.zarr"), oracle.softmax(logits))
    zarr.open_array("x.zarr")[2:4] = logits[2:4] = 0
    skipped = xentcli.softmax("x.zarr", output=True, missing="skip")
    oracle.assert_close(skipped.output, oracle.softmax(logits) * logits.any(-1, keepdims=True))
    assert skipped.missing_chunks == 3
    xentcli.update("x.zarr", logits, op="add", in_place=True)
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[...], 2 * logits)


@pytest.mark.parametrize("shards", [None, (10, 4)])
def test_many_absent_chunks_take_little_memory(shards):
    array = zarr.create_array("x.zarr", shape=(50_000, 4), chunks=(1, 1), shards=shards, dtype="f4")
    array[31_234, 1] = array[0, 3] = 5
    tracemalloc.start()
    try:
        result = xentcli.softmax("x.zarr", indices=True, memory="8MiB", missing="fill")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert result.missing_chunks == 200_000 - 2
    assert {int(row): result.indices[row] for row in result.indices.nonzero()[0]} == {0: 3, 31_234: 1}


def test_a_zipped_store_as_zarr_python_writes_it():
    """It writes a name again when an entry changes, and the last one counts."""
    with zarr.storage.ZipStore("x.zarr.zip", mode="w") as store, pytest.warns(match="Duplicate"):
        array = zarr.open_group(store).create_array("in/x", shape=(8, 6), chunks=(2, 6), dtype="f4")
        array[:6] = 1
        array[:6] = ARRAY[:6]
    for name in ("x.zarr.zip", "x.zarr.zip/in", "x.zarr.zip/in/x"):
        result = xentcli.softmax(name, output=True, missing="fill")
        oracle.assert_close(result.output[:6], oracle.softmax(ARRAY[:6]))
        assert result.missing_chunks == 1
    with refused("x.zarr.zip", "cannot write zipped Zarr"):
        xentcli.update("x.zarr.zip/in/x", ARRAY, op="add", in_place=True)
    # The directory's name for a chunk is changed, so that the chunk would seem absent.
    before, _, after = Path("x.zarr.zip").read_bytes().rpartition(b"c/2/0")
    os.remove("x.zarr.zip")
    Path("x.zarr.zip").write_bytes(before + b"c/2/9" + after)
    with refused("x.zarr.zip", "damaged"):
        xentcli.softmax("x.zarr.zip", output=True)


@pytest.mark.parametrize("setting", [None, True])
def test_bloscs_threads_stay_as_the_caller_set_them(monkeypatch, setting):
    monkeypatch.setattr(numcodecs.blosc, "use_threads", setting)
    xentcli.softmax(one_chunk({"id": "blosc"}, COMPRESS["blosc"](ARRAY.tobytes())), output="p.zarr")
    assert numcodecs.blosc.use_threads is setting
