"""The layouts of model folders, and the cost of safetensors headers."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from stores import forms
from stores.forms import refused

import xentcli

ONES = np.ones((2, 3), np.float32)
CONFIG = '{\n  "torch_dtype":  "float32", "name": "float32",\n  "text_config": {"dtype": "float32"}\n}\n'


def write(folder, leading, shards=(), value=1):
    """One tensor in `leading`, or one in each of the shards that it is the index of."""
    os.makedirs(folder, exist_ok=True)
    places = {f"w{number}": file for number, file in enumerate(shards or [leading])}
    for key, file in places.items():
        forms.write_safetensors(f"{folder}/{file}", {key: ONES * value}, {"format": "pt", "by": "Zoë"})
    if shards:
        Path(folder, leading).write_text(json.dumps({"metadata": {"total_size": 48}, "weight_map": places}))
    Path(folder, "config.json").write_text(CONFIG)
    return list(places.values())


def assert_filled(folder, files, value):
    for file in files:
        (tensor,) = load_file(f"{folder}/{file}").values()
        np.testing.assert_array_equal(tensor, ONES * value)


@pytest.mark.parametrize(
    ("leading", "shards"),
    [
        ("model.fp16.safetensors", ()),
        ("adapter_model.safetensors", ()),
        ("diffusion_pytorch_model.safetensors", ()),
        ("consolidated.safetensors", ()),
        ("diffusion_pytorch_model.safetensors.index.json", ("a.safetensors", "b.safetensors")),
        (
            "model.safetensors.index.fp16.json",
            ("model.fp16-1-of-2.safetensors", "model.fp16-2-of-2.safetensors"),
        ),
        ("diffusion_pytorch_model.safetensors.fp16.index.json", ("a.safetensors", "b.safetensors")),
    ],
)
def test_each_name_of_weights_is_read_and_written_with_its_new_dtype(leading, shards):
    files = write("a", leading, shards)
    write("b", leading, shards, 3)
    for dtype in (None, "float16"):
        xentcli.merge(["a", "b"], output="out", dtype=dtype, strict=True, overwrite=True)
        assert_filled("out", files, 2)
        assert sorted(os.listdir("out")) == sorted(os.listdir("a"))
        expected = CONFIG.replace('"float32",', '"float16",', 1).replace('"float32"}', '"float16"}')
        assert Path("out/config.json").read_text() == (expected if dtype else CONFIG)
    if shards:
        assert json.loads(Path("out", leading).read_text())["metadata"]["total_size"] == 24


def test_the_plain_name_counts_before_a_variant():
    write("a", "model.fp16.safetensors", value=5)
    write("a", "model.safetensors")
    (warning,) = xentcli.update("a", "a", op="add", output="out").warnings
    assert "left out of the output: a/model.fp16.safetensors" in warning
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert_filled("out", ["model.safetensors"], 2)


@pytest.mark.parametrize("usual", [False, True])
def test_the_config_may_name_the_weights(usual):
    write("a", "mine.safetensors", value=3)
    if usual:
        write("a", "model.safetensors")
    Path("a/config.json").write_text('{"transformers_weights": "mine.safetensors"}')
    xentcli.update("a", "a", op="add", output="out")
    assert sorted(os.listdir("out")) == ["config.json", "mine.safetensors"]
    assert_filled("out", ["mine.safetensors"], 6)
    for named in ("../out/mine.safetensors", "adapter_model.bin", "absent.safetensors"):
        Path("a/config.json").write_text(json.dumps({"transformers_weights": named}))
        with refused(named):
            xentcli.update("a", "a", op="add", output="other")


@pytest.mark.parametrize("named", ["1.safetensors", "2.safetensors"])
def test_of_a_tensor_in_two_shards_the_last_counts_as_in_transformers(named):
    os.mkdir("a")
    forms.write_safetensors("a/1.safetensors", {"u": ONES, "w": ONES})
    forms.write_safetensors("a/2.safetensors", {"v": ONES, "w": 5 * ONES})
    places = {"u": "1.safetensors", "v": "2.safetensors", "w": named}
    Path("a/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert xentcli.update("a", "a", op="add", output="out", strict=True).tensors == 3
    assert list(load_file("out/1.safetensors")) == ["u"]
    np.testing.assert_array_equal(load_file("out/2.safetensors")["w"], 10 * ONES)
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == places | {"w": "2.safetensors"}


@pytest.mark.parametrize(
    ("listing", "content"),
    [
        ("model_index.json", {"unet": ["diffusers", "UNet"], "vae": [], "..": []}),
        ("modules.json", [{"path": "unet"}, {"path": "vae"}]),
    ],
)
def test_the_subfolders_that_a_model_lists_are_part_of_it(listing, content):
    for name, value in (("a", 1), ("b", 3)):
        write(
            f"{name}/unet",
            "diffusion_pytorch_model.safetensors.index.json",
            ("1.safetensors", "2.safetensors"),
            value,
        )
        write(f"{name}/vae", "model.safetensors", value=value)
        Path(name, listing).write_text(json.dumps(content))
        if listing == "modules.json":
            write(name, "model.safetensors", value=value)
    result = xentcli.update(
        "a", "b", op="lerp", scale=0.5, in_place=True, exclude="vae/*", dtype="float64", strict=True
    )
    assert result.kept == ["vae/w0"]
    assert_filled("a", ["unet/1.safetensors", "unet/2.safetensors"], 2)
    assert_filled("a", ["vae/model.safetensors"], 1)
    assert ["float64" in Path("a", part, "config.json").read_text() for part in ("unet", "vae")] == [
        True,
        False,
    ]
    assert xentcli.softmax("a/unet/w1", output=True).rows == 2


def with_header(name, text, data_bytes=0):
    Path(name).write_bytes(struct.pack("<Q", len(text)) + text + bytes(data_bytes))
    return name


def test_a_header_may_be_spaced_and_ordered_in_any_way():
    entries = {
        'é\n"': {"data_offsets": [8, 16], "shape": [1, 2], "dtype": "F32", "note": {"a": "ü"}},
        "__metadata__": {"long": "ß" * 10_000, "step": 3},
        "none": {"dtype": "F32", "shape": [0], "data_offsets": [8, 8]},
        "a": {"dtype": "F64", "shape": [], "data_offsets": [0, 8]},
    }
    name = with_header("x.safetensors", json.dumps(entries, indent=4, ensure_ascii=False).encode(), 16)
    assert list(xentcli.merge([name, name], output=True).output) == ["a", "none", 'é\n"']
    xentcli.merge([name], output="out.safetensors")
    data = Path("out.safetensors").read_bytes()
    assert json.loads(data[8:-16])["__metadata__"] == entries["__metadata__"]
    for damaged in (b"", b"[]", b'{"a":1}', b"{} x", b'{"\xff":{}}', b'{"__metadata__":{},}'):
        with_header(name, damaged)
        with refused("damaged"):
            xentcli.merge([name], output=True)


def many_tensors(prefix, count):
    entry = '"{}model.layers.{}.weight":{{"dtype":"U8","shape":[1],"data_offsets":[{},{}]}}'
    return ("{" + ",".join(entry.format(prefix, i, i, i + 1) for i in range(count)) + "}").encode()


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux's /proc")
def test_large_headers_are_refused_in_bounded_memory():
    lists = b"[" + b"[]," * ((16 << 20) // 3 - 20)
    with_header("entry.safetensors", b'{"a":' + lists)
    with_header("metadata.safetensors", b'{"__metadata__":{"a":' + lists)
    for name in "ab":
        with_header(f"{name}.safetensors", many_tensors(f"{name}.", 50_000), 50_000)
    script = """
import re, xentcli
for first in ("entry", "metadata", "a"):
    try:
        xentcli.update(f"{first}.safetensors", "b.safetensors", op="add", output=True, memory="64MiB")
    except xentcli.XentError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    *errors, peak = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert ["limit" in error for error in errors] == [True, True, False]
    assert "try strip_prefix b. strip_prefix a." in errors[2]
    assert int(peak) < (64 + 150) << 10
