"""Whatever a header holds, opening and reading gives a result or a XentError, in little memory."""

import copy
import json
import random
import struct
import tracemalloc
import zipfile
from ast import literal_eval
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path

import pytest
from stores import forms
from stores.forms import BLOSC, BYTES, CRC32C, ZSTD, sample, sharded, transpose

import xentcli
from xentcli.ops.info import info

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
ROUNDS, MOST_MEMORY = 60, 32 << 20
ARRAY = sample((4, 6))
PAIR = {"x": ARRAY, "y": ARRAY}
# fmt: off
ODD_VALUES = [
    None, True, -1, 0, 1, 3, 2**31, 2**63, 10**400, 1.5, float("inf"),
    "", "x", "a\nb", "\0", "\ud800", "../x", "0x", "=", "bytes", "shuffle",
    "|O", "<U0", "<V2", "|V9", "<f16", ">c8", "(2,)f4", "BF16", "F8_E4M3", "string",
    [], [0], [0, 0], [1, 1], [-1, 2], [2**40, 1], [[]], [["a", "<f4"]], [1] * 40, {}, {"id": "delta"},
    {"name": "zstd"}, {"name": "numcodecs.delta"}, {"name": "sharding_indexed"}, {"id": "lzma", "format": 3},
]
# fmt: on


def plain_json(data):
    return json.loads(data), lambda value: json.dumps(value).encode()


def npy_header(data):
    def packed(value):
        text = ascii(value).encode()
        return data[:8] + struct.pack("<H", len(text)) + text + data[128:]

    return literal_eval(data[10:128].decode()), packed


def safetensors_header(data):
    end = 8 + int.from_bytes(data[:8], "little")

    def packed(value):
        text = json.dumps(value).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return json.loads(data[8:end]), packed


def v2():
    return forms.write_v2("x.zarr", ARRAY, (2, 3), {"id": "blosc"})


def v3():
    codecs = [transpose((1, 0)), BYTES, BLOSC, CRC32C]
    return forms.write_v3("x.zarr", ARRAY, (2, 3), codecs, dimension_names=["a", "b"], attributes={"c": 1})


def shards():
    return forms.write_v3("x.zarr", ARRAY, (4, 6), [sharded((2, 3), [BYTES, ZSTD], [BYTES])])


# How to make an input, which of its files to change, and how to get at the fields in that file.
TARGETS = {
    "npy": (lambda: forms.write_npy("x.npy", ARRAY), "x.npy", npy_header),
    "npz": (lambda: forms.write_npz("x.npz", {"x": ARRAY}), "x.npz", None),
    "compressed npz": (lambda: forms.write_npz("x.npz", {"x": ARRAY}, True), "x.npz", None),
    "safetensors": (
        lambda: forms.write_safetensors("x.safetensors", PAIR, {"format": "pt"}),
        "x.safetensors",
        safetensors_header,
    ),
    "model index": (lambda: forms.write_model("x", PAIR), "x/model.safetensors.index.json", plain_json),
    "zarr v2": (v2, "x.zarr/.zarray", plain_json),
    "zarr v3": (v3, "x.zarr/zarr.json", plain_json),
    "zarr shards": (shards, "x.zarr/zarr.json", plain_json),
    "zarr group": (lambda: forms.write_group("x.zarr", PAIR), "x.zarr/zarr.json", plain_json),
    "zipped zarr": (lambda: forms.zipped(shards(), zipfile.ZIP_DEFLATED), "x.zarr.zip", None),
    "blosc chunk": (v2, "x.zarr/0.0", None),
    "shard": (shards, "x.zarr/c/0/0", None),
}


def fields(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from fields(value[key])


def with_odd_field(data, unpack, rng):
    value, pack = unpack(data)
    top = [value]
    holder, key = rng.choice(list(fields(top)))
    if holder is not top and rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return pack(top[0])


def with_odd_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        odd = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\0", b"\xff" * 4, b"9", b"[" * 3000, b""])
        start = rng.randrange(len(data))
        data[start : start + (len(odd) if 0 < len(odd) < 9 else 1)] = odd
    return data


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MOST_MEMORY


@pytest.mark.parametrize("target", TARGETS)
def test_any_header_gives_a_result_or_an_error(target):
    write, file, unpack = TARGETS[target]
    name, rng, failures = write(), random.Random(target), 0
    data = Path(file).read_bytes()
    options = {"memory": "8MiB", "threads": 1, "as_given": True}
    # Imports are not part of the bound.
    xentcli.merge([name], output="o.zarr", dry_run=True, **options)
    for number in range(ROUNDS):
        odd = with_odd_field(data, unpack, rng) if unpack and number % 4 else with_odd_bytes(data, rng)
        Path(file).write_bytes(odd)
        try:
            with in_little_memory():
                # An array of absent chunks may truly be huge.
                if any(prod(tensor["shape"]) >= 1000 for tensor in info([name])["tensors"]):
                    continue
                xentcli.merge([name], output=True, **options)
        except xentcli.XentError as error:
            assert str(error).startswith((name, "memory")), (error, odd)
            failures += 1
            continue
        with suppress(xentcli.XentError):
            xentcli.merge([name], output="o.zarr", zarr_format=rng.choice([2, 3]), dry_run=True, **options)
    assert failures > ROUNDS // 10
