"""The cuda backend: CuPy for memory, streams and launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xentcli.backends.device import nvrtc
from xentcli.backends.device.adapter import Buffer, Device, Launch, Queue, no_such_device, numbered
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.variants import Variant
from xentcli.backends.protocol import Backend
from xentcli.dtypes import BYTE, Array
from xentcli.errors import XentError

# Values of cudaError_t.
OUT_OF_MEMORY = 2
INSUFFICIENT_DRIVER = 35


def _cuda() -> Any:
    nvrtc.load_nvrtc()
    import cupy

    return cupy.cuda


class CudaQueue(Queue):
    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index
        self._stream = cuda.Stream(non_blocking=True)
        self._caller_done = cuda.Event(disable_timing=True)
        self._follows_caller = False

    def upload(self, target: Buffer, source: Array) -> None:
        runtime = self._cuda.runtime
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(target.address, source.ctypes.data, source.nbytes, kind, self._stream.ptr)

    def download(self, target: Array, source: Buffer) -> None:
        runtime = self._cuda.runtime
        kind = runtime.memcpyDeviceToHost
        runtime.memcpyAsync(target.ctypes.data, source.address, target.nbytes, kind, self._stream.ptr)

    def launch(self, kernel: Any, grid: Launch, argument: bytes) -> None:
        # CuPy passes a NumPy array of one element by value.
        by_value = np.frombuffer(argument, f"V{len(argument)}")
        kernel(
            (grid.groups,), (grid.threads,), (by_value,), shared_mem=grid.shared_bytes, stream=self._stream
        )

    def wait(self) -> None:
        self._follows_caller = False
        self._stream.synchronize()

    def adopt(self, array: Array) -> int:
        address: int = array.data.ptr
        if array.device.id != self._index:
            raise XentError(
                f"an array is on GPU {array.device.id} but the job runs on GPU {self._index}; "
                f"pass device={array.device.id}, or move the array"
            )
        if address % array.itemsize:
            raise XentError(
                "an array on the GPU does not start at a multiple of its element size; pass a copy"
            )
        if not self._follows_caller:
            self._stream.wait_event(self._cuda.get_current_stream().record(self._caller_done))
            self._follows_caller = True
        return address


class CudaDevice(Device):
    has_float64 = True
    max_threads = nvrtc.MAX_THREADS
    specialises = True
    shares_host_memory = False

    def __init__(self, index: int) -> None:
        self._cuda, self._index = _cuda(), index
        properties = self._cuda.runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        self.max_shared_bytes = max(properties["sharedMemPerBlock"], properties["sharedMemPerBlockOptin"])
        self._target = nvrtc.target_for(10 * properties["major"] + properties["minor"])

    @contextmanager
    def current(self) -> Iterator[None]:
        cuda = self._cuda
        try:
            with cuda.Device(self._index):
                yield
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            remedy = (
                "free its memory or lower --memory" if error.status == OUT_OF_MEMORY else "check nvidia-smi"
            )
            raise XentError(f"{self.name} failed ({error}); {remedy}, or use another --device") from None

    def build(self, variant: Variant) -> Any:
        module, driver = self._cuda.Module(), self._cuda.driver
        module.load(nvrtc.cached_image(variant, self._target))
        kernel = module.get_function(variant.kernel)
        # Without this a launch may have only 48 KiB.
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(kernel.ptr, attribute, self.max_shared_bytes)
        return kernel

    def new_queue(self) -> Queue:
        return CudaQueue(self._cuda, self._index)

    def allocate(self, nbytes: int) -> Buffer:
        # CuPy's pool may hand out memory that work on the caller's stream still uses.
        pointer = self._cuda.alloc(nbytes)
        self._cuda.get_current_stream().synchronize()
        return Buffer(pointer.ptr, nbytes, pointer)

    def allocate_host(self, nbytes: int) -> Array:
        # CuPy's pinned pool would round up to a power of two and keep it, beyond --memory.
        cuda = self._cuda
        with self.current():
            pinned = cuda.PinnedMemory(max(nbytes, 1), cuda.runtime.hostAllocPortable)
        return np.frombuffer(cuda.PinnedMemoryPointer(pinned, 0), BYTE, nbytes)


class CudaBackend(DeviceBackend):
    reads_mapped = False

    def allocate(self, nbytes: int) -> Array:
        return self._device.allocate_host(nbytes)


def _descriptions() -> list[str]:
    runtime = _cuda().runtime
    try:
        devices = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        remedy = (
            "install or update NVIDIA's driver"
            if error.status == INSUFFICIENT_DRIVER
            else "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
        raise XentError(f"the cuda backend found no GPU ({error}); {remedy}, or use --backend cpu") from None
    return [f"{gpu['name'].decode()} ({gpu['totalGlobalMem'] / 2**30:.0f} GiB)" for gpu in devices]


def open_backend(device: int) -> Backend:
    descriptions = _descriptions()
    if not 0 <= device < len(descriptions):
        raise no_such_device("cuda", device, numbered(descriptions))
    return CudaBackend(CudaDevice(device))


def describe() -> str:
    return numbered(_descriptions())
