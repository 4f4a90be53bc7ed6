"""The few elementwise functions that labels, masks and statistics need, with NumPy's results to the bit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Address, Double, Int, Long, Program
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT32, FLOAT64, DType

THREADS, MOST_GROUPS = 256, 4096
COMPARISONS = ("not_equal", "less", "greater_equal")
# A float32 difference or product comes out the same when it is rounded from float64.
OF_NUMBERS = ("subtract", "multiply", *COMPARISONS)
OF_BOOLS, OF_FLOATS = ("bitwise_and",), ("fmax", "ceil", "isfinite")
FUNCTIONS = (*OF_NUMBERS, *OF_BOOLS, *OF_FLOATS)


@dataclass(slots=True)
class ElementwiseCall:
    count: Long
    function: Int
    is_whole: Int
    result: Address
    result_kind: Int
    result_size: Int
    first: Address
    first_kind: Int
    first_size: Int
    first_whole: Long
    first_number: Double
    second: Address = 0
    second_kind: Int = 0
    second_size: Int = 0
    second_whole: Long = 0
    second_number: Double = 0


_CODES = tuple((name.upper(), code) for code, name in enumerate(FUNCTIONS))
ELEMENTWISE = Program("elementwise", ("numbers.h", "elementwise.h"), ElementwiseCall, _CODES)


def _functions_of(dtype: DType) -> tuple[str, ...]:
    if dtype.kind == "b":
        return COMPARISONS + OF_BOOLS
    if dtype in (FLOAT32, FLOAT64):
        return OF_NUMBERS + OF_FLOATS
    return OF_NUMBERS if dtype.kind in "iu" and dtype != np.uint64 else ()


def _is_plain(operand: Any, shape: tuple[int, ...]) -> bool:
    if isinstance(operand, DeviceArray):
        return operand.shape == shape and operand.dtype.kind in "biuf"
    return isinstance(operand, float | np.number) or (type(operand) is int and abs(operand) < 2**63)


def apply(channels: Channels, function: np.ufunc, operands: Sequence[Any]) -> DeviceArray | None:
    """None for what is left to the host: other functions and dtypes, host arrays, and broadcasting."""
    shape, name = next(each.shape for each in operands if isinstance(each, DeviceArray)), function.__name__
    if not (channels.device.has_float64 and name in FUNCTIONS and all(_is_plain(a, shape) for a in operands)):
        return None
    *computed, dtype = function.resolve_dtypes((*(getattr(a, "dtype", type(a)) for a in operands), None))
    if not all(name in _functions_of(each) for each in computed) or 0 in shape:
        return None
    is_whole, result = computed[0].kind != "f", channels.empty(shape, dtype)
    operands = [each.reshape(-1) if isinstance(each, DeviceArray) else each for each in operands]
    with channels.lend() as work:
        fields: list[Any] = [result.size, FUNCTIONS.index(name), is_whole]
        fields += [work.adopt(result), ord(dtype.kind), dtype.itemsize]
        for each in operands:
            if isinstance(each, DeviceArray):
                fields += [work.adopt(each), ord(each.dtype.kind), each.itemsize, 0, 0]
            else:
                fields += [0, 0, 0, int(each), 0] if is_whole else [0, 0, 0, 0, computed[0].type(each)]
        threads = min(THREADS, channels.device.max_threads)
        work.run(
            ELEMENTWISE,
            Launch(min(MOST_GROUPS, -(-result.size // threads)), threads),
            ElementwiseCall(*fields),
        )
    return result
