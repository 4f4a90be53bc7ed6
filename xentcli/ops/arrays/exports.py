"""Where another library's array lies, from DLPack, CUDA's array interface or PyTorch's own methods."""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xentcli.dtypes import BFLOAT16, FLOATS, Array, DType, is_bfloat16
from xentcli.stores.boxes import Shape

# CUDA's handle of the stream that a program uses unless it chooses another.
DEFAULT_STREAM = 1

# From dlpack.h: device types, type codes and flags.
HOST_DEVICES, CUDA_DEVICES = (1, 3), (2, 13)
KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
BFLOAT = 4
READ_ONLY, IS_COPIED = 1, 2

TORCH_DTYPES = FLOATS | {np.dtype(code).name: np.dtype(code) for code in "?bhiqBHIQFD"}


class Export(NamedTuple):
    address: int
    shape: Shape
    dtype: DType
    # Keeps the bytes alive.
    owner: object
    # In bytes; None for C order.
    strides: tuple[int, ...] | None = None
    writeable: bool = True
    # The GPU's number, or None on the host.
    gpu: int | None = None
    # The CUDA stream on which work on the array may still be queued.
    stream: int | None = None


def host_view(export: Export) -> Array:
    """Wraps the bytes in a NumPy array, which keeps their owner alive."""
    if 0 in export.shape:
        return np.empty(export.shape, export.dtype)
    data = export.address, not export.writeable
    interface = {
        "version": 3,
        "data": data,
        "shape": export.shape,
        "strides": export.strides,
        "typestr": export.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=export.owner))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _dlpack_dtype(tensor: DLTensor) -> DType:
    if (tensor.code, tensor.bits, tensor.lanes) == (BFLOAT, 16, 1):
        return BFLOAT16
    if tensor.code not in KINDS or tensor.bits % 8 or tensor.lanes != 1:
        raise TypeError("xent cannot compute with its dtype; convert it")
    return np.dtype(f"{KINDS[tensor.code]}{tensor.bits // 8}")


def _from_dlpack(value: Any) -> Export:
    device_type, number = value.__dlpack_device__()
    if device_type not in HOST_DEVICES + CUDA_DEVICES:
        raise BufferError("it is neither on the host nor on an NVIDIA GPU; copy it to the host")
    # The exporter makes this stream wait for its own.
    gpu, stream = (number, DEFAULT_STREAM) if device_type in CUDA_DEVICES else (None, None)
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = value.__dlpack__(stream=stream)
    # JAX never refreshes a copy that it has made for the host, so that would hide what xent writes.
    writeable = getattr(value, "_npy_value", None) is None
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = DLManagedTensorVersioned.from_address(_capsule_address(capsule, name))
        if managed.major != 1:
            raise BufferError(f"it uses DLPack {managed.major}, which xent does not know; convert it")
        tensor, writeable = managed.tensor, writeable and not managed.flags & (READ_ONLY | IS_COPIED)
    else:
        tensor = DLTensor.from_address(_capsule_address(capsule, b"dltensor"))
    dtype, rank = _dlpack_dtype(tensor), tensor.ndim
    strides = tuple(step * dtype.itemsize for step in tensor.strides[:rank]) if tensor.strides else None
    # The capsule is never marked as used, so it releases the tensor itself once nothing holds it.
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[:rank])
    return Export(address, shape, dtype, capsule, strides, writeable, gpu, stream)


def _from_cuda_interface(value: Any) -> Export:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask; pass the values and the mask apart")
    (address, read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    gpu = getattr(getattr(value, "device", None), "id", None)
    if gpu is None:
        from xentcli.backends.device.cuda import gpu_holding

        gpu = gpu_holding(address)
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    dtype, stream = BFLOAT16 if is_bfloat16(dtype) else dtype, interface.get("stream") or DEFAULT_STREAM
    return Export(address, shape, dtype, value, strides and tuple(strides), not read_only, gpu, stream)


def _from_torch(tensor: Any) -> Export:
    """PyTorch's DLPack is slow, and refuses a tensor that requires a gradient or is on another GPU."""
    torch, device, name = sys.modules["torch"], tensor.device, str(tensor.dtype).removeprefix("torch.")
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise TypeError(f"it is on {device}, which xent cannot reach; pass tensor.cpu()")
    if tensor.layout != torch.strided or tensor.is_nested or (not tensor.data_ptr() and tensor.numel()):
        raise TypeError("it is not a plain, dense tensor; convert it")
    if name not in TORCH_DTYPES:
        raise TypeError(f"xent cannot compute with {name}; convert it")
    # PyTorch negates and conjugates lazily, so the stored values may lack the change of sign.
    lazy = tensor.is_neg() or tensor.is_conj()
    tensor = tensor.resolve_neg().resolve_conj() if lazy else tensor
    dtype = TORCH_DTYPES[name]
    strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    gpu = device.index if device.type == "cuda" else None
    stream = None if gpu is None else torch.cuda.current_stream(gpu).cuda_stream or DEFAULT_STREAM
    return Export(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor, strides, not lazy, gpu, stream)


def export_of(value: Any) -> Export | None:
    """Describes another library's array. Returns None if NumPy should convert the value instead."""
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _from_torch(value)
    kind = type(value)
    # CuPy's own DLPack lacks bfloat16 held as void.
    if hasattr(kind, "__dlpack__") and not kind.__module__.startswith("cupy"):
        try:
            return _from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # This happens, for example, when an array is spread over several devices.
            if hasattr(kind, "__array__"):
                return None
            raise
    return _from_cuda_interface(value) if hasattr(value, "__cuda_array_interface__") else None
