"""The arrays of the Python calls, from whatever library, as NumPy arrays or DeviceArrays without a copy."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from xentcli.backends import open_backend
from xentcli.device_array import DeviceArray
from xentcli.dtypes import BFLOAT16, Array, DType, dtype_name, is_bfloat16
from xentcli.errors import UsageError
from xentcli.stores.boxes import Shape

if TYPE_CHECKING:
    from xentcli.ops.arrays.exports import Export

# Strided arrays on a device count as overlapping if NumPy cannot clear them in this many steps.
MOST_OVERLAP_STEPS = 100_000


def _on_gpu(export: "Export", keyword: str) -> DeviceArray:
    address, shape, dtype, owner, strides, writeable, gpu, stream = export
    if any(step % dtype.alignment or step % min(dtype.itemsize, 2) for step in (address, *(strides or ()))):
        raise UsageError(f"{keyword} is on a GPU and not aligned to the size of its elements; pass a copy")
    memory = open_backend("cuda", gpu).memory
    assert memory is not None
    return DeviceArray(memory, address, shape, dtype, owner, strides, stream, writeable)


def as_array(value: Any, keyword: str = "the array") -> Array:
    """Views `value` as an array. A copy, as of a list, is read-only, so it cannot serve as an output."""
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    from xentcli.ops.arrays.exports import export_of, host_view

    try:
        if (export := export_of(value)) is not None:
            return host_view(export) if export.gpu is None else _on_gpu(export, keyword)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{keyword} must be a path or an array: {error}") from None
    if array.dtype.hasobject:
        raise UsageError(f"{keyword} must be a path or an array of numbers, not {type(value).__name__}")
    if not hasattr(value, "__array_interface__"):
        array = array.view()
        array.flags.writeable = False
    return array


def new_array(shape: Shape, dtype: DType, like: Array | None = None) -> Any:
    """Makes a NumPy array, or if `like` is on a GPU, one there: PyTorch's if `like` is, else CuPy's.

    bfloat16 comes as ml_dtypes' type for callers who have imported that, else as void.
    """
    if isinstance(like, DeviceArray) and like.memory.backend != "cuda":
        return like.memory.empty(shape, dtype)
    if isinstance(like, DeviceArray) and (torch := sys.modules.get("torch")) and torch.is_tensor(like.owner):
        return torch.empty(shape, dtype=getattr(torch, dtype_name(dtype)), device=like.memory.index)
    if is_bfloat16(dtype):
        dtype = np.dtype(sys.modules["ml_dtypes"].bfloat16) if "ml_dtypes" in sys.modules else BFLOAT16
    if not isinstance(like, DeviceArray):
        return np.empty(shape, dtype)
    import cupy

    with cupy.cuda.Device(like.memory.index):
        return cupy.empty(shape, dtype)


def empty_like(array: Array) -> Array:
    """A new array in C order, on the same device or on the host."""
    memory = array.memory if isinstance(array, DeviceArray) else np
    return memory.empty(array.shape, array.dtype)


def is_writeable(array: Array) -> bool:
    """A broadcast view counts as read-only, since its elements share their bytes."""
    repeats = not array.flags.c_contiguous and any(
        step == 0 and length > 1 for step, length in zip(array.strides, array.shape, strict=True)
    )
    return array.flags.writeable and not repeats


def overlaps(first: Array, second: Array) -> bool:
    """Whether two results of `as_array` share an element. Interleaved views do not."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.shares_memory(first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray) or not (first.size and second.size):
        return False
    if first.flags.c_contiguous and second.flags.c_contiguous:
        return bool(-second.nbytes < second.address - first.address < first.nbytes)
    # NumPy decides this from addresses and strides, and reads no value.
    from xentcli.ops.arrays.exports import Export, host_view

    one, other = [host_view(Export(a.address, a.shape, a.dtype, None, a.strides)) for a in (first, second)]
    return bool(np.may_share_memory(one, other, max_work=MOST_OVERLAP_STEPS))  # type: ignore[arg-type]
