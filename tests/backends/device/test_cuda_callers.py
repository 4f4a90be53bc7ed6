"""A call leaves the caller's stream and GPU as they were, and gets on with the caller's allocators."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
from cuda_emulator import machine

import xentcli
from xentcli.backends.device.cuda import CudaDevice
from xentcli.device_array import to_host
from xentcli.dtypes import BYTE

LOGITS = np.random.default_rng(0).normal(size=(30, 11)).astype(np.float32)


@pytest.fixture
def cuda(gpu):
    import cupy

    return cupy.cuda


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_stream_chosen_with_use_stays_current(gpu, cuda):
    def call():
        stream = cuda.Stream(non_blocking=True).use()
        xentcli.softmax(gpu.place(LOGITS), output=True)
        assert cuda.get_current_stream().ptr == stream.ptr

    in_a_new_thread(call)


@pytest.mark.emulator
def test_a_job_on_gpu_1_does_not_open_gpu_0(gpu, monkeypatch):
    monkeypatch.setattr(machine, "opened", set())
    result = in_a_new_thread(lambda: xentcli.softmax(LOGITS, output=True, backend="cuda", device=1))
    oracle.assert_close(result.output, oracle.softmax(LOGITS))
    assert machine.opened == {1}


@pytest.mark.emulator
def test_a_caller_on_gpu_0_stays_there(cuda):
    import cupy

    def call():
        with cuda.Device(1):
            logits = cupy.asarray(LOGITS)
        output = xentcli.softmax(logits, output=True).output
        oracle.assert_close(output.get(), oracle.softmax(LOGITS))
        assert (output.device.id, cuda.runtime.getDevice()) == (1, 0)

    in_a_new_thread(call)


def test_memory_that_is_allocated_in_the_order_of_a_stream(gpu, cuda):
    usual = cuda.get_allocator()
    cuda.set_allocator(cuda.MemoryAsyncPool().malloc)
    try:
        np.testing.assert_array_equal(to_host(gpu.place(LOGITS)), LOGITS)
    finally:
        cuda.set_allocator(usual)


@pytest.mark.emulator
def test_memory_that_pytorch_only_caches_counts_as_free(gpu, cuda, monkeypatch):
    """PyTorch's build for CUDA cannot run here, so four of its calls are stood in for."""
    monkeypatch.setattr(machine, "free_bytes", machine.held_bytes() + (5 << 20))
    cached = [cuda.alloc(4 << 20)]
    with pytest.raises(xentcli.XentError, match="no room"):
        gpu.empty((4 << 20,), BYTE)
    allocator = SimpleNamespace(
        is_initialized=lambda: True,
        memory_reserved=lambda index: len(cached) * (4 << 20),
        memory_allocated=lambda index: 0,
        empty_cache=cached.clear,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=allocator))
    assert CudaDevice(0).free_bytes() >= 5 << 20
    gpu.empty((1000,), BYTE)
    assert cached
    assert gpu.empty((4 << 20,), BYTE).nbytes == 4 << 20
    assert not cached
