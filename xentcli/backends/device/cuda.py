"""The cuda backend: CuPy for memory, streams and launches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xentcli.backends.device import nvrtc
from xentcli.backends.device.adapter import Device, Launch, Queue, check_index, numbered
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.program import Program
from xentcli.backends.device.ring import LEAST_BYTES, Ring
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend
from xentcli.dtypes import Array, as_bytes
from xentcli.errors import XentError

# Values of cudaError_t.
OUT_OF_MEMORY = 2
INSUFFICIENT_DRIVER = 35


def _cuda() -> Any:
    nvrtc.load_nvrtc()
    import cupy

    return cupy.cuda


def _torch_on_cuda() -> Any:
    """Returns `torch.cuda` if the caller uses it. PyTorch keeps freed memory until asked to release it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


class CudaQueue(Queue):
    def __init__(self, cuda: Any, ring: Ring) -> None:
        self._runtime, self._ring = cuda.runtime, ring
        self._stream = cuda.Stream(non_blocking=True)
        self._caller_done = cuda.Event(disable_timing=True)
        self.handle = self._stream.ptr
        # Copies of small arrays, which the driver may read at any time until the next wait.
        self._sent: list[Array] = []

    def upload(self, address: int, source: Array) -> None:
        if source.nbytes >= LEAST_BYTES:
            return self._ring.upload(self._stream, address, as_bytes(source))
        self._sent.append(source := source.copy())
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(address, source.ctypes.data, source.nbytes, kind, self.handle)

    def download(self, target: Array, address: int) -> None:
        if target.nbytes >= LEAST_BYTES:
            return self._ring.download(self._stream, as_bytes(target), address)
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(target.ctypes.data, address, target.nbytes, kind, self.handle)
        self.wait()

    def clear(self, address: int, nbytes: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, self.handle)

    def launch(self, kernel: Any, grid: Launch, argument: bytes) -> None:
        # CuPy passes a NumPy array of one element by value.
        by_value = np.frombuffer(argument, f"V{len(argument)}")
        kernel(
            (grid.groups,), (grid.threads,), (by_value,), shared_mem=grid.shared_bytes, stream=self._stream
        )

    def wait(self) -> None:
        self._stream.synchronize()
        self._sent.clear()

    def follow(self, stream: int) -> None:
        self._runtime.eventRecord(self._caller_done.ptr, stream)
        self._runtime.streamWaitEvent(self.handle, self._caller_done.ptr)


class CudaDevice(Device):
    backend = "cuda"
    has_float64 = True
    max_threads = nvrtc.MAX_THREADS
    specialises = True
    shares_host_memory = False

    def __init__(self, index: int) -> None:
        self._cuda, self.index = _cuda(), index
        self._ring = Ring(self._cuda)
        properties = self._cuda.runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        self.max_shared_bytes = max(properties["sharedMemPerBlock"], properties["sharedMemPerBlockOptin"])
        self._target = nvrtc.target_for(10 * properties["major"] + properties["minor"])
        with self.current():
            # CuPy reuses freed memory per stream. Use our own, since the caller's may still be using its
            # memory.
            self._arena = self._cuda.Stream(non_blocking=True)

    @contextmanager
    def current(self) -> Iterator[None]:
        cuda = self._cuda
        try:
            earlier, has_used_cuda = cuda.runtime.getDevice(), cuda.driver.ctxGetCurrent()
            cuda.runtime.setDevice(self.index)
            try:
                yield
            finally:
                # A new thread says that it is on GPU 0. Going back there would open that GPU as well.
                if has_used_cuda:
                    cuda.runtime.setDevice(earlier)
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            remedy = (
                "free its memory or lower --memory" if error.status == OUT_OF_MEMORY else "check nvidia-smi"
            )
            raise XentError(f"{self.name} failed ({error}); {remedy}, or use another --device") from None

    def build(self, program: Program) -> Any:
        module, driver = self._cuda.Module(), self._cuda.driver
        module.load(nvrtc.cached_image(program, self._target))
        kernel = module.get_function(program.kernel)
        # Without this a launch may have only 48 KiB.
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(kernel.ptr, attribute, self.max_shared_bytes)
        return kernel

    def new_queue(self) -> Queue:
        return CudaQueue(self._cuda, self._ring)

    def allocate(self, nbytes: int) -> tuple[int, object]:
        # Leaving `with self._arena` would forget a stream that the caller chose with `use()`.
        callers = self._cuda.get_current_stream()
        self._arena.use()
        try:
            pointer = self._cuda.alloc(nbytes)
        except MemoryError:
            if not (torch := _torch_on_cuda()):
                raise
            torch.empty_cache()
            pointer = self._cuda.alloc(nbytes)
        finally:
            callers.use()
        # Memory from MemoryAsyncPool may be used on other streams only once this one has allocated it.
        if not self._arena.done:
            self._arena.synchronize()
        return pointer.ptr, pointer

    def free_bytes(self) -> int:
        import cupy

        with self.current():
            free: int = self._cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
            if torch := _torch_on_cuda():
                free += torch.memory_reserved(self.index) - torch.memory_allocated(self.index)
            return free


class CudaBackend(DeviceBackend):
    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products import cublas
        from xentcli.backends.products.device import DeviceMultiplier

        cublas.load_cublas()
        return DeviceMultiplier(self.memory, factors, cublas.multiply)


def gpu_holding(address: int) -> int:
    """Returns the GPU of an address. An empty array has the address 0, and counts as on the current GPU."""
    runtime = _cuda().runtime
    number: int = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    return number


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
    check_index("cuda", device, _descriptions())
    return CudaBackend(CudaDevice(device))


def describe() -> str:
    return numbered(_descriptions())
