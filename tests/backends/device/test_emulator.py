"""The emulator can fail: each test passes a check, plants a bug, and sees the same check catch it."""

import ml_dtypes
import numpy as np
import oracle
import pytest
from backends.device.blocks import assert_close, random_block, run

import xentcli
from xentcli.backends.device import nvrtc
from xentcli.backends.device.cuda import CudaBackend, CudaDevice, CudaQueue
from xentcli.backends.products import cublas

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("= value;\n    sync_group();\n    value = 0;", "= value;\n    value = 0;"),
        ("    await_fetches();\n    sync_group();", "    sync_group();"),
    ],
    ids=["a barrier between warps", "the wait for cp.async"],
)
def test_a_kernel_that_lacks(reference, monkeypatch, right, wrong):
    def check():
        block = random_block("loss", (33, 8000, 1))
        assert_close(run(CudaBackend(CudaDevice(0)), block), run(reference, block))

    check()
    source_of = nvrtc.cuda_source
    monkeypatch.setattr(nvrtc, "cuda_source", lambda program: source_of(program).replace(right, wrong))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check()


def test_a_missing_wait_for_the_caller_s_stream(monkeypatch):
    import cupy

    def check():
        logits = np.arange(12, dtype=np.float32).reshape(3, 4)
        with cupy.cuda.Stream(non_blocking=True):
            output = xentcli.softmax(cupy.asarray(logits), output=True).output
            oracle.assert_close(output.get(), oracle.softmax(logits))

    check()
    monkeypatch.setattr(CudaQueue, "follow", lambda queue, stream: None)
    # It reads NaN, which xent may itself refuse.
    with pytest.raises((AssertionError, xentcli.XentError)):
        check()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_swapped_transpose(monkeypatch, dtype):
    def check():
        # Square, so that only the values can tell.
        hidden, head = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)) / 8
        labels = np.arange(16)
        given = {"head": head.astype(dtype), "output": True, "backend": "cuda"}
        losses = xentcli.loss(hidden.astype(dtype), labels, **given).output
        oracle.assert_close(losses, oracle.loss(hidden @ head.T, labels).output)

    def swapped(work, left, right, transposed, *rest):
        multiply(work, left, right, not transposed, *rest)

    check()
    multiply = cublas.multiply
    monkeypatch.setattr(cublas, "multiply", swapped)
    with pytest.raises(AssertionError):
        check()
