"""Peak resident memory stays within --memory plus 150 MiB, on inputs larger than that."""

import json
import re
import shutil
import subprocess
import sys

import model_folders
import numpy as np
import oracle
import pytest
import zarr

import xentcli

BUDGET, ALLOWANCE = 32 << 20, 150 << 20
SHAPE = (1600, 40_000)
# A process inherits its parent's peak, so a small one starts the job and reports on it.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "xentcli", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    logits = np.tile(random.normal(size=(100, SHAPE[1])).astype(np.float32), (16, 1))
    assert logits.nbytes > BUDGET + ALLOWANCE
    np.save(folder / "wide.npy", logits)
    np.save(folder / "fortran.npy", logits.reshape(SHAPE[::-1]).T)
    np.save(folder / "short.npy", logits.reshape(-1, 4))
    np.save(folder / "pairs.npy", logits.reshape(-1, 2, 4))
    np.save(folder / "pairs_labels.npy", random.integers(0, 4, (logits.size // 8, 2), np.uint8))
    np.save(folder / "hidden.npy", logits[:20, : SHAPE[0]])
    np.save(folder / "labels.npy", random.integers(0, SHAPE[1], SHAPE[0]))
    np.save(folder / "short_labels.npy", random.integers(0, 4, logits.size // 4, np.uint8))
    zarr.create_array(folder / "columns.zarr", data=logits, chunks=(SHAPE[0], 500), compressors=None)
    zarr.create_array(folder / "one_chunk.zarr", data=logits, chunks=SHAPE, compressors=None)
    model_folders.save_model(folder / "model", model_folders.llama(4, SHAPE[1]), model_type="llama")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "line",
    [
        "loss wide.npy labels.npy --backprop OUT.npy --reduction mean",
        "loss fortran.npy labels.npy -o OUT.zarr",
        "loss short.npy short_labels.npy -o OUT.npy --worst 100",
        "loss pairs.npy pairs_labels.npy --write sequence_sum=OUT.zarr",
        "softmax columns.zarr -o OUT.zarr",
        "softmax one_chunk.zarr --top-k 5 -o OUT.npy",
        "compare wide.npy columns.zarr",
        "softmax hidden.npy --head wide.npy -o OUT.npy",
        "softmax wide.npy --head model --final-norm -o OUT.npy",
        "update wide.npy columns.zarr --op lerp --scale 0.5 -o OUT.npy",
    ],
)
def test_peak(data, tmp_path, line):
    arguments = [
        *line.replace("OUT", str(tmp_path / "out")).split(),
        "--memory",
        str(BUDGET),
        "--threads",
        "8",
    ]
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, *arguments, "--json"], cwd=data, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    summary, peak = done.stdout.splitlines()
    assert json.loads(summary)["bytes_read"] >= SHAPE[0] * SHAPE[1] * 4
    assert int(peak) <= BUDGET + ALLOWANCE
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
