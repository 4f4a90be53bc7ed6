"""Matrix products through cuBLAS's C interface."""

import ctypes
from ctypes import byref, c_double, c_float, c_void_p
from functools import cache
from weakref import WeakKeyDictionary, finalize

from xentcli.backends.device.channel import Channel
from xentcli.backends.device.nvrtc import INSTALL
from xentcli.device_array import DeviceArray
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from xentcli.errors import XentError

# Constants of library_types.h and cublas_api.h.
TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
# cuBLAS's compute type, keyed by the factors' item size. 16-bit products are exact on tensor cores, which sum
# in float32. Wider ones take the pedantic modes, which allow no TF32 and no emulation.
ARITHMETIC = {2: 68, 4: 69, 8: 71}
NO_NARROW_PARTIAL_SUMS, ANY_ALGORITHM, OUT_OF_MEMORY = 16, -1, 3

_handles: WeakKeyDictionary[Channel, c_void_p] = WeakKeyDictionary()


@cache
def load_cublas() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError):
        raise XentError(f"--head on the cuda backend needs cuBLAS, which was not found; {INSTALL}") from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(load_cublas(), function)(*arguments):
        remedy = "free the GPU's memory" if status == OUT_OF_MEMORY else "check nvidia-smi"
        raise XentError(f"{function} failed with status {status}; {remedy}, or use another --device")


def _handle(work: Channel) -> c_void_p:
    """Each stream needs its own handle and workspace, or cuBLAS does not give the same bits every time."""
    if work not in _handles:
        handle = c_void_p()
        _call("cublasCreate_v2", byref(handle))
        finalize(work, load_cublas().cublasDestroy_v2, handle).atexit = False
        _call("cublasSetStream_v2", handle, c_void_p(work.queue.handle))
        _call("cublasSetMathMode", handle, NO_NARROW_PARTIAL_SUMS)
        _handles[work] = handle
    return _handles[work]


def multiply(
    work: Channel,
    left: DeviceArray,
    right: DeviceArray,
    transposed: bool,
    out: DeviceArray,
    scale: float,
    adds: bool,
    left_transposed: bool = False,
) -> None:
    """Does what `kernels.multiply` does."""

    def matrix(array: DeviceArray) -> tuple[c_void_p, int, int]:
        # The step of a single row is arbitrary, but cuBLAS wants it no shorter than the row.
        step = max(array.strides[0] // array.itemsize, array.shape[1])
        return c_void_p(work.adopt(array)), TYPES[array.dtype], step

    scalar, (rows, columns) = c_double if out.dtype == FLOAT64 else c_float, out.shape
    depth = left.shape[not left_transposed]
    # cuBLAS reads matrices by columns, so to it this is out.T = right.T @ left.T.
    _call(
        "cublasGemmEx", _handle(work), int(transposed), int(left_transposed), columns, rows, depth,
        byref(scalar(scale)), *matrix(right), *matrix(left), byref(scalar(adds)), *matrix(out),
        ARITHMETIC[left.itemsize], ANY_ALGORITHM,
    )  # fmt: skip
