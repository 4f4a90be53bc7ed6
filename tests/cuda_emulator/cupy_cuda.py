"""`cupy.cuda`, as far as xent and its tests use it."""

import ctypes
import threading
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np

from cuda_emulator import kernels, machine
from cuda_emulator.machine import Allocation, CudaError, by_handle

# ---- Devices and streams


def _set_device(index):
    machine.thread.device = index
    machine.use_device()  # as cudaSetDevice has since CUDA 12


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self._earlier = machine.thread.device
        _set_device(self.id)

    def __exit__(self, *_):
        _set_device(self._earlier)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.queue, self.device_id = machine.new_handle(self), machine.Queue(), machine.use_device()

    @property
    def done(self):
        return self.queue.finished == self.queue.queued

    def synchronize(self):
        self.queue.wait(self.queue.queued)

    def record(self, event):
        event.queue, event.position = self.queue, self.queue.queued
        return event

    def use(self):
        _streams.current[machine.thread.device] = self
        return self

    def __enter__(self):
        _streams.entered.append(self)
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, this goes back to the enclosing `with`, and forgets a stream chosen by `use`."""
        _streams.entered.pop()
        _streams.entered[-1].use()


class _NullStream(Stream):
    def __init__(self):
        self.ptr, self.queue, self.device_id = 0, machine.Queue(), -1


# CUDA knows it by two handles.
Stream.null = by_handle[0] = by_handle[1] = _NullStream()


class _Streams(threading.local):
    def __init__(self):
        self.current, self.entered = [Stream.null] * machine.GPUS, [Stream.null]


_streams = _Streams()


def get_current_stream():
    return _streams.current[machine.thread.device]


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self.queue, self.position = machine.new_handle(self), Stream.null.queue, 0

    @property
    def done(self):
        return self.queue.finished >= self.position

    def synchronize(self):
        self.queue.wait(self.position)


def _wait_for_event(stream, event):
    queue, position = by_handle[event].queue, by_handle[event].position
    by_handle[stream].queue.put(lambda: queue.run(position))


# ---- Memory


class MemoryAsyncPool:
    def malloc(self, nbytes):
        allocation = Allocation(nbytes)
        allocation.ready = False
        get_current_stream().queue.put(lambda: setattr(allocation, "ready", True))
        return allocation


alloc = Allocation


def get_allocator():
    return alloc


def set_allocator(allocator):
    global alloc
    alloc = allocator


_pinned = WeakValueDictionary()


def PinnedMemory(nbytes, flags):
    memory = np.empty(nbytes, np.uint8)
    _pinned[memory.ctypes.data] = memory
    return memory


def PinnedMemoryPointer(memory, offset):
    return memory[offset:]


def _is_pinned(address):
    return any(0 <= address - start < len(memory) for start, memory in list(_pinned.items()))


def _copy(target, source, nbytes, kind, stream):
    """With memory that is not pinned, CUDA is done with the host's side when the call returns."""
    queue = by_handle[stream].queue
    if not nbytes:
        return
    if machine.record:
        machine.record.moved_bytes += nbytes
    if kind == runtime.memcpyHostToDevice:
        source = source if _is_pinned(source) else ctypes.string_at(source, nbytes)
        queue.put(lambda: ctypes.memmove(machine.on_host(target, nbytes), source, nbytes))
    else:
        queue.put(lambda: ctypes.memmove(target, machine.on_host(source, nbytes), nbytes))
        if not _is_pinned(target):
            queue.wait(queue.queued)


def _fill(address, value, nbytes, stream):
    by_handle[stream].queue.put(lambda: ctypes.memset(machine.on_host(address, nbytes), value, nbytes))


# ---- The libraries. A program's "machine code" is its source, which kernels.py builds at the first launch.


class Module:
    def load(self, image):
        self._source = image.decode()

    def get_function(self, name):
        return kernels.Function(self._source, name)


runtime = SimpleNamespace(
    CUDARuntimeError=CudaError,
    getDeviceCount=lambda: machine.GPUS,
    getDeviceProperties=lambda index: {
        "name": b"emulated H100",
        "major": 9,
        "minor": 0,
        "totalGlobalMem": machine.TOTAL_BYTES,
        "sharedMemPerBlock": kernels.DEFAULT_SHARED_BYTES,
        "sharedMemPerBlockOptin": machine.SHARED_BYTES,
    },
    getDevice=lambda: machine.thread.device,
    setDevice=_set_device,
    eventRecord=lambda event, stream: by_handle[stream].record(by_handle[event]),
    streamWaitEvent=_wait_for_event,
    memGetInfo=lambda: (machine.free_bytes - machine.held_bytes(), machine.TOTAL_BYTES),
    pointerGetAttributes=machine.allocation_at,
    hostAllocPortable=1,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    memcpyAsync=_copy,
    memsetAsync=_fill,
)
driver = SimpleNamespace(
    CUDADriverError=CudaError,
    ctxGetCurrent=lambda: int(machine.thread.has_context),
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="most_shared_bytes",
    funcSetAttribute=lambda function, attribute, value: setattr(by_handle[function], attribute, value),
)
nvrtc = SimpleNamespace(
    NVRTCError=CudaError,
    getVersion=lambda: (0, 0),
    getSupportedArchs=lambda: (90,),
    createProgram=lambda source, *_: source,
    compileProgram=lambda program, options: None,
    getCUBIN=str.encode,
    getProgramLog=lambda program: "",
    destroyProgram=lambda program: None,
)
