"""Tensors written and read by other programs than xent."""

import json
import os
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import oracle
import pytest
import safetensors.numpy
import tensorstore
import zarr

import xentcli

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
BIG_ENDIAN = {"name": "bytes", "configuration": {"endian": "big"}}
ZSTD = {"name": "zstd", "configuration": {"level": 1}}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
BLOSC = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}}
CRC32C = {"name": "crc32c"}


def sample(shape, dtype="float32", seed=0):
    return oracle.stored(3 * np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def typed(array):
    """bfloat16 under the type by which other libraries know it."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == oracle.BFLOAT16 else array


def transpose(order):
    return {"name": "transpose", "configuration": {"order": list(order)}}


def sharded(chunks, codecs=(BYTES, ZSTD), index=(BYTES, CRC32C), location="end"):
    settings = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": index, "index_location": location}
    return {"name": "sharding_indexed", "configuration": settings}


def _tensorstore(name, driver, array, metadata):
    spec = {"driver": driver, "kvstore": f"file://{os.path.abspath(name)}/", "metadata": metadata}
    spec |= {"store_data_equal_to_fill_value": True, "context": {"file_io_sync": False}}
    array = typed(array)
    tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    return name


def write_v3(name, array, chunks, codecs=(BYTES,), **metadata):
    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    return _tensorstore(name, "zarr3", array, {"chunk_grid": grid, "codecs": codecs} | metadata)


def write_v2(name, array, chunks, compressor=None, **metadata):
    return _tensorstore(name, "zarr", array, {"chunks": chunks, "compressor": compressor} | metadata)


def write_npy(name, array):
    with open(name, "wb") as file:
        np.save(file, array)
    return name


def write_npz(name, members, compressed=False):
    (np.savez_compressed if compressed else np.savez)(name, **members)
    return name


def write_safetensors(name, members, metadata=None):
    members = {key: typed(np.array(array, order="C")) for key, array in members.items()}
    safetensors.numpy.save_file(members, name, metadata)
    return name


def write_group(name, members, zarr_format=3):
    zarr.open_group(name, mode="w", zarr_format=zarr_format)
    for key, array in members.items():
        if "/" in key:
            zarr.open_group(name).require_group(key.rpartition("/")[0])
        (write_v3 if zarr_format == 3 else write_v2)(f"{name}/{key}", array, halves(array))
    return name


def write_hdf5(name, members, chunked=False, **settings):
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, array in members.items():
            file.create_dataset(key, data=array, chunks=tuple(halves(array)) if chunked else None, **settings)
    return name


def zipped(folder, method=zipfile.ZIP_STORED, top=""):
    with zipfile.ZipFile(f"{folder}.zip", "w", method) as archive:
        for path in sorted(Path(folder).rglob("*")):
            archive.write(path, Path(top, path.relative_to(folder)))
    shutil.rmtree(folder)
    return f"{folder}.zip"


def write_model(name, members, shards=2):
    """A Hugging Face folder."""
    os.mkdir(name)
    Path(name, "config.json").write_text('{"model_type": "test"}')
    files = [f"model-{number}-of-{shards}.safetensors" for number in range(shards)]
    files = ["model.safetensors"] if shards == 1 else files
    places = {key: files[number % shards] for number, key in enumerate(members)}
    for file in set(places.values()):
        inside = {key: array for key, array in members.items() if places[key] == file}
        write_safetensors(f"{name}/{file}", inside, {"format": "pt"})
    if shards > 1:
        total = sum(array.nbytes for array in members.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        Path(name, "model.safetensors.index.json").write_text(json.dumps(index))
    return name


def halves(array):
    """Chunks that cut every axis but the last, which would change the order of sums."""
    return [max(1, (size + 1) // 2) for size in array.shape[:-1]] + [max(1, n) for n in array.shape[-1:]]


def _pattern(name, array, write, ending):
    """Uneven parts, one of them empty, whose natural order is not the alphabet's."""
    for number, part in zip((2, 9, 10), np.split(array, [1, 1]), strict=True):
        write(f"{name}_{number}{ending}", part)
    return f"{name}_*{ending}"


def _swapped(array):
    return array if array.dtype.kind == "V" else array.astype(array.dtype.newbyteorder(">"))


def _shards(name, array, **settings):
    chunks = [1] * (array.ndim - 1) + list(array.shape[-1:])
    return write_v3(name, array, halves(array), [sharded(chunks, **settings)])


def _among(array):
    """After a member that leaves it at an odd offset."""
    return {"other": np.zeros(3, np.uint8), "in/x": array}


# Each writes an array under a name without a suffix, and returns what to call it.
FORMS = {
    "npy": lambda n, a: write_npy(f"{n}.npy", a),
    "npy in capitals": lambda n, a: write_npy(f"{n}.NPY", a),
    "npy with brackets": lambda n, a: write_npy(f"{n}[0]*.npy", a),
    "npy fortran": lambda n, a: write_npy(f"{n}.npy", np.asfortranarray(a)),
    "npy big-endian": lambda n, a: write_npy(f"{n}.npy", _swapped(a)),
    "npz": lambda n, a: write_npz(f"{n}.npz", {"x": a}),
    "npz member": lambda n, a: write_npz(f"{n}.npz", _among(a)) + "/in/x",
    "npz compressed": lambda n, a: write_npz(f"{n}.npz", {"x": np.asfortranarray(_swapped(a))}, True),
    "safetensors": lambda n, a: write_safetensors(f"{n}.safetensors", {"x": a}),
    "safetensors member": lambda n, a: write_safetensors(f"{n}.safetensors", _among(a)) + "/in/x",
    "model": lambda n, a: write_model(n, {"x": a}, shards=1) + "/",
    "model member": lambda n, a: write_model(n, _among(a)) + "/in/x",
    "zarr v2": lambda n, a: write_v2(f"{n}.zarr", a, halves(a), {"id": "blosc"}),
    "zarr v2 fortran": lambda n, a: write_v2(
        f"{n}.zarr", a, halves(a), order="CF"[a.ndim > 1], dimension_separator="/"
    ),
    "zarr v3 without a suffix": lambda n, a: write_v3(n, a, halves(a)),
    "zarr v3 transposed": lambda n, a: write_v3(
        f"{n}.zarr", a, halves(a), [transpose(np.roll(range(a.ndim), 1).tolist()), BIG_ENDIAN, GZIP]
    ),
    "zarr shards": lambda n, a: _shards(f"{n}.zarr", a),
    "zarr group": lambda n, a: write_group(f"{n}.zarr", {"in/x": a}, 2),
    "zarr member": lambda n, a: write_group(f"{n}.zarr", _among(a)) + "/in/x",
    "zarr zipped": lambda n, a: zipped(write_v2(f"{n}.zarr", a, halves(a), {"id": "blosc"})),
    "zarr zipped member": lambda n, a: zipped(write_group(f"{n}.zarr", _among(a)), top=f"{n}.zarr") + "/in/x",
    "zarr deflated shards": lambda n, a: zipped(_shards(f"{n}.zarr", a), zipfile.ZIP_DEFLATED),
    "hdf5": lambda n, a: write_hdf5(f"{n}.h5", {"x": _swapped(a)}),
    "hdf5 compressed member": lambda n, a: (
        write_hdf5(f"{n}.hdf5", _among(_swapped(a)), True, compression="gzip", shuffle=True) + "/in/x"
    ),
    "pattern of npy": lambda n, a: _pattern(n, a, write_npy, ".npy"),
    "pattern of zarr": lambda n, a: _pattern(n, a, lambda n, a: write_v3(n, a, halves(a)), ".zarr"),
    "pattern of npz members": lambda n, a: (
        _pattern(n, a, lambda n, a: write_npz(n, _among(a), True), ".npz") + "/in/x"
    ),
}


def read(name):
    """An array, or a container's members."""
    if name.lower().endswith(".npy"):
        return np.load(name)
    if name.endswith(".safetensors"):
        return safetensors.numpy.load_file(name)
    if Path(name, "config.json").exists():
        return {key: a for file in Path(name).glob("*.safetensors") for key, a in read(str(file)).items()}
    version = 3 if Path(name, "zarr.json").exists() else 2
    if Path(name, ".zgroup").exists() or (version == 3 and document(name)["node_type"] == "group"):
        members = {}
        for key in (entry.name for entry in Path(name).iterdir() if entry.is_dir()):
            found = read(f"{name}/{key}")
            members |= {f"{key}/{k}": a for k, a in found.items()} if type(found) is dict else {key: found}
        return members
    spec = {"driver": "zarr3" if version == 3 else "zarr", "kvstore": f"file://{os.path.abspath(name)}/"}
    return tensorstore.open(spec | {"fill_missing_data_reads": False}).result().read().result()


def document(name):
    file = next(file for file in ("zarr.json", ".zarray") if Path(name, file).exists())
    return json.loads(Path(name, file).read_text())


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def values(name, like):
    """What xent reads."""
    return xentcli.update(np.zeros_like(like), name, op="assign", output=True).output


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@contextmanager
def refused(*words):
    """One line with these words in it, and no file made or changed."""
    before = snapshot()
    with pytest.raises(xentcli.XentError) as caught:
        yield
    message = str(caught.value)
    assert all(word in message for word in words), message
    assert "\n" not in message
    assert snapshot() == before
