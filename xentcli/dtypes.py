"""Element types, with bfloat16 held as 2-byte void so that ml_dtypes need not be imported."""

from typing import Any, TypeAlias

import numpy as np

from xentcli.device_array import DeviceArray

# A NumPy array or a DeviceArray, which has only a part of its methods. Code that takes both would need a
# cast at each use if this were their union, so mypy is told nothing.
Array: TypeAlias = Any
DType: TypeAlias = "np.dtype[Any]"

BFLOAT16: DType = np.dtype("V2")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BYTE: DType = np.dtype("uint8")
FLOATS = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64}


def is_bfloat16(dtype: DType) -> bool:
    """True for our void form and for ml_dtypes' type, which is of kind V too."""
    return dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None


def is_float(dtype: DType) -> bool:
    return (dtype.kind == "f" and dtype.itemsize <= 8) or is_bfloat16(dtype)


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def is_number(dtype: DType) -> bool:
    return is_real(dtype) or (dtype.kind == "c" and dtype.itemsize <= 16)


def dtype_name(dtype: DType) -> str:
    return "bfloat16" if is_bfloat16(dtype) else str(dtype.name)


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


def widen(array: Array, dtype: DType) -> Array:
    """Converts to `dtype`, which must not be bfloat16. It copies only if the dtype differs."""
    if is_bfloat16(array.dtype) and not isinstance(array, DeviceArray):
        bits = array.view(np.uint16).astype(np.uint32)
        bits <<= 16
        array = bits.view(np.float32)
    return array.astype(dtype, copy=False)


def narrow(values: Array, dtype: DType) -> Array:
    """Rounds host float32 or float64 values to `dtype`: once, to nearest even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if not is_bfloat16(dtype):
            return values.astype(dtype, copy=False)
        single = values.astype(np.float32)
        bits = single.view(np.uint32)
        if values.dtype == FLOAT64:
            # Rounding to odd keeps the second rounding from meeting a false tie.
            inexact = single != values
            bits -= np.abs(single) > np.abs(values)
            bits |= inexact
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(dtype)
