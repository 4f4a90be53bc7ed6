"""The products that cublas.cpp has checked. This module also stands for `cuda.pathfinder`, which finds it."""

import ctypes
import sysconfig
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from cuda_emulator import machine
from cuda_emulator.building import HERE, built

# From the wheels of the `emulator` dependency group.
HEADERS = Path(sysconfig.get_path("platlib")) / "nvidia" / "cu13" / "include"


class Matrix(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("rows", ctypes.c_int),
        ("columns", ctypes.c_int),
        ("step", ctypes.c_int),
        ("type", ctypes.c_char_p),
        ("transposed", ctypes.c_bool),
    )

    @property
    def dtype(self):
        return np.dtype(self.type.decode())

    def values(self):
        size = self.dtype.itemsize
        nbytes = ((self.columns - 1) * self.step + self.rows) * size
        memory = (ctypes.c_char * nbytes).from_address(machine.on_host(self.address, nbytes))
        stored = np.ndarray((self.rows, self.columns), self.dtype, memory, strides=(size, self.step * size))
        return stored.T if self.transposed else stored


def _product(left, right):
    if left.itemsize > 2:
        return left @ right
    out = np.empty((len(left), right.shape[1]), np.float32)
    arrays = np.ascontiguousarray(left, np.float32), np.ascontiguousarray(right.T, np.float32), out
    _library().multiply_on_tensor_cores(*(array.ctypes for array in arrays), *out.shape, len(right))
    return out


@ctypes.CFUNCTYPE(None, ctypes.c_size_t, Matrix, Matrix, Matrix, ctypes.c_double, ctypes.c_double)
def _queue_product(stream, left, right, out, alpha, beta):
    @np.errstate(all="ignore")
    def run():
        product, target = alpha * _product(left.values(), right.values()), out.values()
        target[...] = product + beta * target if beta else product

    if machine.record:
        depth = left.rows if left.transposed else left.columns
        machine.record.operations[left.dtype.itemsize] += 2 * out.rows * out.columns * depth
    machine.by_handle[stream].queue.put(run if machine.computes() else lambda: None)


@cache
def _library():
    path = built((HERE / "cublas.cpp").read_text(), "-O2", "-msse4.1", headers=(HEADERS, HEADERS / "cccl"))
    library = ctypes.CDLL(path)
    ctypes.c_void_p.in_dll(library, "queue_product").value = ctypes.cast(
        _queue_product, ctypes.c_void_p
    ).value
    return library


def load_nvidia_dynamic_lib(name):
    return SimpleNamespace(abs_path=_library()._name)
