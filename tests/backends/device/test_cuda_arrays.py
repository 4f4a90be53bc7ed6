"""CuPy arrays are used where they lie. These tests need a GPU."""

import numpy as np
import oracle
import pytest
from backends.device.blocks import assert_same_bits, random_block, run

import xentcli
from xentcli.dtypes import BFLOAT16, FLOAT32, FLOAT64


@pytest.fixture
def cupy(gpu):
    import cupy

    return cupy


def view_at(cupy, array, offset):
    """A copy on the GPU that starts `offset` elements into its allocation."""
    start = offset * array.itemsize
    memory = cupy.empty(start + array.nbytes, np.uint8)
    memory[start:].set(array.reshape(-1).view(np.uint8))
    return cupy.ndarray(array.shape, array.dtype, memory.data + start)


@pytest.mark.parametrize("offset", [0, 1, 3])
@pytest.mark.parametrize(
    ("shape", "tile_width"),
    [((131, 10, 1), 0), ((9, 1031, 1), 0), ((3, 50257, 1), 0), ((2, 300, 37), 0), ((9, 1031, 1), 400)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("op", ["softmax", "loss", "compare"])
def test_views_give_the_bits_of_host_arrays(gpu, cupy, op, dtype, shape, tile_width, offset):
    block = random_block(op, shape, dtype)
    on_gpu = run(gpu, block, tile_width, place=lambda array: view_at(cupy, array, offset))
    assert_same_bits(on_gpu, run(gpu, block, tile_width))


@pytest.mark.parametrize("offset", [0, 1])
def test_update_in_place_keeps_subnormals(gpu, cupy, offset):
    old = np.linspace(0, 1e-38, 20011, dtype=FLOAT32)
    params = view_at(cupy, old, offset)
    gpu.update("add", 1, FLOAT32, params, view_at(cupy, old, 2), params)
    np.testing.assert_array_equal(params.get(), old + old)


def test_work_on_the_callers_stream_comes_first(gpu, cupy):
    update, output = cupy.zeros((2, 1 << 26), FLOAT32)
    gpu.update("assign", 1, FLOAT32, None, update, output)  # so that no build delays the next
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            update += 1
        gpu.update("assign", 1, FLOAT32, None, update, output)
        assert float(output.min()) == 200


def test_block_buffers_are_pinned(gpu, cupy):
    buffer = gpu.allocate(1000)
    assert buffer.shape == (1000,)
    assert cupy.cuda.runtime.pointerGetAttributes(buffer.ctypes.data).type == cupy.cuda.runtime.memoryTypeHost


@pytest.mark.parametrize(("shape", "axis"), [((300, 1031), 1), ((3, 1500, 5), 1), ((2, 300_000), 1)], ids=str)
def test_python_calls_keep_arrays_on_the_gpu(cupy, shape, axis, tmp_path):
    random = np.random.default_rng(0)
    logits = random.normal(size=shape).astype(FLOAT32)
    labels = random.integers(0, shape[axis], shape[:axis] + shape[axis + 1 :])
    options = {"axis": axis, "backend": "cuda", "output": True, "backprop": True, "reduction": "mean"}
    result = xentcli.loss(cupy.asarray(logits), cupy.asarray(labels), worst=2, **options)
    result.output, result.backprop = result.output.get(), result.backprop.get()
    oracle.assert_loss(result, oracle.loss(logits, labels, axis=axis, reduction="mean"))
    xentcli.update(logits, cupy.asarray(logits), op="assign", output=tmp_path / "copy.npy", backend="cuda")
    np.testing.assert_array_equal(np.load(tmp_path / "copy.npy"), logits)
