"""Peak resident memory is near what the plan projects, and so within --memory plus 150 MiB."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import model_folders
import numpy as np
import oracle
import pytest
import zarr
from numpy.lib.format import open_memmap

import xentcli

BUDGET, ALLOWANCE = 32 << 20, 150 << 20
SHAPE = (1200, 40_000)
# What a job's own imports, threads and allocator take beside its buffers.
SLACK = 12 << 20
# The peak of a dry run is that of a process which has done all but the blocks.
MEASURE = """
import json, re, sys, xentcli
command, inputs, options = json.loads(sys.argv[1])
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
projected, before = getattr(xentcli, command)(*inputs, **options, dry_run=True).plan["memory"], peak()
bytes_read = getattr(xentcli, command)(*inputs, **options).bytes_read
print(json.dumps([projected, before, peak(), bytes_read]))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    logits = np.tile(random.normal(size=(100, SHAPE[1])).astype(np.float32), (12, 1))
    assert logits.nbytes > BUDGET + ALLOWANCE
    np.save(folder / "wide.npy", logits)
    np.save(folder / "short.npy", logits.reshape(-1, 4))
    # Files of zeros take no time to write, and as much memory to read.
    open_memmap(folder / "fortran.npy", "w+", np.float32, SHAPE, fortran_order=True)
    open_memmap(folder / "pairs.npy", "w+", np.float32, (logits.size // 8, 2, 4))
    np.save(folder / "features.npy", logits.reshape(-1, 100))
    np.save(folder / "classes.npy", random.integers(0, 3, logits.size // 100))
    np.save(folder / "pairs_labels.npy", random.integers(0, 4, (logits.size // 8, 2), np.uint8))
    np.save(folder / "hidden.npy", logits[:20, : SHAPE[0]])
    np.save(folder / "ids.npy", np.arange(20))
    np.save(folder / "labels.npy", random.integers(0, SHAPE[1], SHAPE[0]))
    np.save(folder / "short_labels.npy", random.integers(0, 4, logits.size // 4, np.uint8))
    zarr.create_array(folder / "columns.zarr", data=logits, chunks=(SHAPE[0], 500), compressors=None)
    zarr.create_array(folder / "one_chunk.zarr", data=logits, chunks=SHAPE, compressors=None)
    model_folders.save_model(folder / "model", model_folders.llama(4, SHAPE[1]), model_type="llama")
    yield folder
    shutil.rmtree(folder)


JOBS = {
    "gradient": (
        "loss",
        ["wide.npy", "labels.npy"],
        {"backprop": "OUT.npy", "reduction": "mean", "threads": 8},
    ),
    "Fortran order": ("loss", ["fortran.npy", "labels.npy"], {"output": "OUT.zarr"}),
    "short rows": ("loss", ["short.npy", "short_labels.npy"], {"output": "OUT.npy", "worst": 100}),
    "short masked rows": ("loss", ["short.npy", "short_labels.npy"], {"label_mask": "short_labels.npy"}),
    "short sequences": ("loss", ["pairs.npy", "pairs_labels.npy"], {"write": {"sequence_sum": "OUT.zarr"}}),
    "columns": ("softmax", ["columns.zarr"], {"output": "OUT.zarr"}),
    "one chunk": ("softmax", ["one_chunk.zarr"], {"top_k": 5, "output": "OUT.npy"}),
    "compare": ("compare", ["wide.npy", "columns.zarr"], {}),
    "head": ("softmax", ["hidden.npy"], {"head": "wide.npy", "output": "OUT.npy"}),
    "a head's gradient": (
        "loss",
        ["hidden.npy", "ids.npy"],
        {"head": "wide.npy", "head_backprop": "OUT.npy"},
    ),
    "a head's steps": ("softmax", ["wide.npy"], {"head": "model", "final_norm": True, "output": "OUT.npy"}),
    "fit": ("fit", ["features.npy", "classes.npy"], {"max_passes": 2, "output": "OUT.safetensors"}),
    "update": ("update", ["wide.npy", "columns.zarr"], {"op": "lerp", "scale": 0.5, "output": "OUT.npy"}),
    "merge": ("merge", [["wide.npy", "wide.npy", "one_chunk.zarr"]], {"output": "OUT.npy"}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_near_the_projection(data, tmp_path, name):
    command, inputs, options = JOBS[name]
    job = json.dumps([command, inputs, {"memory": BUDGET, "threads": 2} | options])
    arguments = [sys.executable, "-c", MEASURE, job.replace("OUT", str(tmp_path / "out"))]
    projected, before, peak, bytes_read = json.loads(subprocess.check_output(arguments, cwd=data))
    assert bytes_read >= SHAPE[0] * SHAPE[1] * 4
    assert projected <= BUDGET
    assert projected / 2 - SLACK / 3 <= peak - before <= projected + SLACK
    assert peak <= BUDGET + ALLOWANCE
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_large_outputs_which_bypass_the_page_cache_are_right(data, tmp_path, name):
    logits = np.load(data / "wide.npy", mmap_mode="r")[:300, :39_999]
    xentcli.softmax(logits, output=tmp_path / name)
    written = np.load(tmp_path / name) if name == "out.npy" else zarr.open_array(tmp_path / name)[...]
    oracle.assert_same_bits(written, xentcli.softmax(logits, output=True).output)
    oracle.assert_close(written[-3:], oracle.softmax(logits[-3:]))


def test_too_little_names_a_size_that_is_enough(data):
    inputs = data / "columns.zarr", data / "labels.npy"
    with pytest.raises(xentcli.XentError, match="too small") as refusal:
        xentcli.loss(*inputs, memory="1MiB")
    needed = re.search(r"use memory='(\w+)'", str(refusal.value))[1]
    assert xentcli.loss(*inputs, memory=needed).rows == SHAPE[0]


def test_the_figures_of_many_classes_take_little_memory_each():
    """Plain dicts would take 250,000 classes past the bound."""
    classes, random = 8000, np.random.default_rng(0)
    states = random.normal(size=(classes, 2)).astype(np.float32)
    xentcli.loss(states[:9], np.arange(9), head=states, per_class=True)
    tracemalloc.start()
    try:
        result = xentcli.loss(states, random.permutation(classes), head=states, per_class=True)
        assert tracemalloc.get_traced_memory()[0] < 300 * len(result.per_class) == 300 * classes
    finally:
        tracemalloc.stop()
