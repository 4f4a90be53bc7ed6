"""`cupy`, as far as xent and its tests use it. Work on an array is queued on the current stream."""

import copy
import ctypes
from math import prod
from types import SimpleNamespace

import numpy as np

from cuda_emulator import cupy_cuda as cuda
from cuda_emulator import machine

CUDA_IN_DLPACK = 2


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype):
        self.shape, self.dtype = (shape,) if isinstance(shape, int) else tuple(shape), np.dtype(dtype)
        self.nbytes = prod(self.shape) * self.dtype.itemsize
        self.data = cuda.alloc(max(1, self.nbytes))
        self.device, self._strides = cuda.Device(self.data.device), None

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self._strides,
            "data": (self.data.ptr if self.nbytes else 0, False),
            "stream": cuda.get_current_stream().ptr or 1,
        }

    def __dlpack_device__(self):
        return CUDA_IN_DLPACK, self.device.id

    def __dlpack__(self, stream, **options):
        """NumPy writes the capsule, for the device's address. As DLPack says, `stream` waits for this one."""
        queued = cuda.get_current_stream().record(cuda.Event())
        cuda.runtime.streamWaitEvent(stream, queued.ptr)
        unreadable = SimpleNamespace(__array_interface__=self.__cuda_array_interface__, owner=self)
        return np.asarray(unreadable).__dlpack__(**options)

    def _values(self):
        """As they are now, whatever is still queued."""
        memory = (ctypes.c_char * self.nbytes).from_address(machine.on_host(self.data.ptr, self.nbytes))
        return np.ndarray(self.shape, self.dtype, memory, strides=self._strides)

    @property
    def T(self):
        view = copy.copy(self)
        view.shape, view._strides = self.shape[::-1], self._values().strides[::-1]
        return view

    def __iadd__(self, number):
        cuda.get_current_stream().queue.put(lambda: self._values().__iadd__(number))
        return self

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._values().copy()


empty = ndarray


def asarray(values, order="C"):
    values = np.array(values, order=order)
    array = ndarray(values.shape, values.dtype)
    cuda.get_current_stream().queue.put(lambda: np.copyto(array._values(), values))
    return array


def get_default_memory_pool():
    """Nothing is pooled, so that freed memory faults."""
    return SimpleNamespace(free_bytes=lambda: 0)
