"""The sycl backend: dpctl, on devices with an OpenCL driver, which builds the kernels from source."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import numpy as np

from xentcli.backends.device.adapter import Device, Launch, Queue, check_index, numbered
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.program import Program
from xentcli.backends.protocol import Backend
from xentcli.dtypes import BYTE, Array, as_bytes
from xentcli.errors import XentError

BUILD_OPTIONS = "-cl-std=CL2.0 -cl-fp32-correctly-rounded-divide-sqrt"
# Every Intel GPU has sub-groups of this size. A CPU is faster, and builds far sooner, without any.
GPU_SUB_GROUP = 16
GPU_THREADS = 256
CPU_THREADS = 64
# The prelude rounds the start of local memory up to 16 bytes.
ALIGNMENT_ROOM = 16


def register_cpu_driver() -> None:
    """Registers the driver of the intel-opencl-rt wheel, whose own entry names a path that does not exist.

    The OpenCL loader takes the drivers in this variable as well as the system's, so none is hidden.
    """
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return
    drivers = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    for file in files:
        if file.name == "libintelocl.so" and not any(name.endswith(file.name) for name in drivers):
            os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(
                [*drivers, os.path.normpath(str(file.locate()))]
            )


@cache
def _dpctl() -> Any:
    register_cpu_driver()
    try:
        import dpctl
        import dpctl.memory
        import dpctl.program
    except ImportError as error:
        raise XentError(
            f"the sycl backend needs dpctl ({error}); in xent's folder run pip install '.[sycl]'"
        ) from None
    return dpctl


def usable_devices() -> list[Any]:
    """Lists GPUs first, so that device 0 is a GPU if there is one."""
    devices = [
        device
        for device in _dpctl().get_devices(backend="opencl")
        if device.has_aspect_usm_device_allocations
        and (device.is_cpu or (device.is_gpu and GPU_SUB_GROUP in device.sub_group_sizes))
    ]
    if not devices:
        raise XentError(
            "the sycl backend found no OpenCL device; for the CPU run: pip install intel-opencl-rt, "
            "for an Intel GPU install its OpenCL driver, and check ONEAPI_DEVICE_SELECTOR if it is set"
        )
    return sorted(devices, key=lambda device: not device.is_gpu)


class SyclQueue(Queue):
    def __init__(self, queue: Any, submitting: threading.Lock) -> None:
        self._queue, self._submitting = queue, submitting

    def _memory(self, address: int, nbytes: int) -> Any:
        """Wraps a device address in the object that dpctl copies to and from."""
        interface = {
            "version": 1,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "syclobj": self._queue,
        }
        return _dpctl().memory.MemoryUSMDevice(SimpleNamespace(__sycl_usm_array_interface__=interface))

    def upload(self, address: int, source: Array) -> None:
        self._queue.memcpy(self._memory(address, source.nbytes), as_bytes(source), source.nbytes)

    def download(self, target: Array, address: int) -> None:
        self._queue.memcpy(as_bytes(target), self._memory(address, target.nbytes), target.nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        self.upload(address, np.zeros(nbytes, BYTE))

    def launch(self, kernel: Any, grid: Launch, argument: bytes) -> None:
        dpctl = _dpctl()
        arguments = [
            dpctl.RawKernelArg(argument),
            dpctl.LocalAccessor("u1", (grid.shared_bytes + ALIGNMENT_ROOM,)),
        ]
        # An OpenCL kernel holds its arguments, so two threads must not set them at once.
        with self._submitting:
            self._queue.submit_async(kernel, arguments, [grid.groups * grid.threads], [grid.threads])

    def wait(self) -> None:
        self._queue.wait()


class SyclDevice(Device):
    backend = "sycl"
    specialises = False

    def __init__(self, device: Any, index: int = 0) -> None:
        self.name, self.index = device.name.strip(), index
        self.has_float64 = device.has_aspect_fp64
        self.sub_group, threads = (1, CPU_THREADS) if device.is_cpu else (GPU_SUB_GROUP, GPU_THREADS)
        self.max_threads = min(threads, 1 << (device.max_work_group_size.bit_length() - 1))
        self.max_shared_bytes = device.local_mem_size - ALIGNMENT_ROOM
        self.shares_host_memory = device.is_cpu
        self._device, self._submitting = device, threading.Lock()
        with self.current():
            self._queue = _dpctl().SyclQueue(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        dpctl = _dpctl()
        try:
            yield
        except (
            dpctl.SyclQueueCreationError,
            dpctl.SyclKernelSubmitError,
            dpctl.program.SyclProgramCompilationError,
        ) as error:
            raise XentError(
                f"{self.name} could not run a kernel ({error!r}); "
                "update its OpenCL driver, or use another --device"
            ) from None

    def build(self, program: Program) -> Any:
        source = program.source("prelude_opencl.h", self.sub_group, self.max_threads, self.has_float64)
        built = _dpctl().program.create_program_from_source(self._queue, source, BUILD_OPTIONS)
        return built.get_sycl_kernel(program.kernel)

    def new_queue(self) -> Queue:
        queue = _dpctl().SyclQueue(self._queue.sycl_context, self._device, property="in_order")
        return SyclQueue(queue, self._submitting)

    def free_bytes(self) -> int:
        # OpenCL does not say how much is free.
        return int(self._device.global_mem_size) // 2

    def allocate(self, nbytes: int) -> tuple[int, object]:
        memory = _dpctl().memory
        try:
            owner = memory.MemoryUSMDevice(nbytes, alignment=128, queue=self._queue)
        except memory.USMAllocationError:
            raise MemoryError from None
        return owner.__sycl_usm_array_interface__["data"][0], owner


def _description(device: Any) -> str:
    kind, lack = "GPU" if device.is_gpu else "CPU", "" if device.has_aspect_fp64 else ", no float64"
    return f"{device.name.strip()} ({kind}{lack})"


def open_backend(device: int) -> Backend:
    devices = usable_devices()
    check_index("sycl", device, list(map(_description, devices)))
    return DeviceBackend(SyclDevice(devices[device], device))


def describe() -> str:
    return numbered(list(map(_description, usable_devices())))
