"""What can be done with a device's arrays.

They can be copied over the bus, between any strides, and from one dtype to another. And they have the few
elementwise functions that labels, masks and statistics need, with NumPy's results to the bit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Address, Double, Int, Long, Program
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, is_real, widen

AXES, THREADS, ELEMENTS_PER_LANE, WIDEST_ELEMENT = 4, 256, 8, 16
MOST_GROUPS = 4096
COMPARISONS = ("not_equal", "less", "greater_equal")
# A float32 difference or product comes out the same when it is rounded from float64.
OF_NUMBERS = ("subtract", "multiply", *COMPARISONS)
OF_BOOLS, OF_FLOATS = ("bitwise_and",), ("fmax", "ceil", "isfinite")
FUNCTIONS = (*OF_NUMBERS, *OF_BOOLS, *OF_FLOATS)


@dataclass(slots=True)
class Copy:
    target: Address
    source: Address
    length0: Long
    target_step0: Long
    source_step0: Long
    length1: Long
    target_step1: Long
    source_step1: Long
    length2: Long
    target_step2: Long
    source_step2: Long
    length3: Long
    target_step3: Long
    source_step3: Long
    size: Int = 0  # of a target element
    source_size: Int = 0
    source_kind: Int = 0  # 0 if the bytes are copied as they are
    target_kind: Int = 0
    lanes: Int = 0
    run_length: Int = 0


COPY = Program("copy", ("numbers.h", "copy.h"), Copy)


class Axis(NamedTuple):
    length: int
    target_step: int
    source_step: int


def _can_convert(device: Device, source: DType, target: DType) -> bool:
    if source == target:
        return True
    computable = device.has_float64 or FLOAT64 not in (source, target)
    return computable and is_real(source) and (target in (FLOAT32, FLOAT64) or target.kind in "iu")


def _merged_axes(target: DeviceArray, source: DeviceArray) -> list[Axis]:
    """The axes in the order of the target's memory. Neighbours that are packed in both arrays become one."""
    axes: list[Axis] = []
    given = map(Axis, target.shape, target.strides, source.strides)
    for axis in sorted((axis for axis in given if axis.length > 1), key=lambda axis: -abs(axis.target_step)):
        if axes and axes[-1][1:] == (axis.length * axis.target_step, axis.length * axis.source_step):
            axis = axis._replace(length=axis.length * axes.pop().length)
        axes.append(axis)
    return axes


def _starts(target: int, source: int, outer: list[Axis]) -> Iterator[tuple[int, int]]:
    if not outer:
        yield target, source
        return
    axis, *rest = outer
    for at in range(axis.length):
        yield from _starts(target + at * axis.target_step, source + at * axis.source_step, rest)


def _copy_launches(device: Device, target: DeviceArray, source: DeviceArray) -> Iterator[tuple[Launch, Copy]]:
    axes, size, converts = _merged_axes(target, source), target.itemsize, target.dtype != source.dtype
    if not converts:
        # Packed bytes move in the widest units that the alignment of all of them allows.
        packed = axes.pop().length * size if axes and axes[-1][1:] == (size, size) else size
        steps = (step for axis in axes for step in axis[1:])
        size = gcd(WIDEST_ELEMENT, packed, target.address, source.address, *steps)
        axes += [Axis(packed // size, size, size)] * (packed > size)
    outer, axes = axes[:-AXES], ([Axis(1, 0, 0)] * AXES + axes)[-AXES:]
    threads, width = min(THREADS, device.max_threads), axes[-1].length
    lanes = min(threads, 1 << (width - 1).bit_length())
    run_length = lanes * ELEMENTS_PER_LANE
    runs = prod(axis.length for axis in axes[:-1]) * -(-width // run_length)
    kinds = ord(source.dtype.kind) if converts else 0, ord(target.dtype.kind)
    numbers = (
        *(number for axis in axes for number in axis),
        size,
        source.itemsize,
        *kinds,
        lanes,
        run_length,
    )
    for to, start in _starts(target.address, source.address, outer):
        yield Launch(-(-runs * lanes // threads), threads), Copy(to, start, *numbers)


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


class DeviceMemory(Channels):
    def assign(self, target: DeviceArray, source: Array) -> None:
        if source.shape != target.shape:
            raise ValueError(f"cannot copy shape {source.shape} into shape {target.shape}")
        if not target.size:
            return
        if isinstance(source, DeviceArray) and _can_convert(self.device, source.dtype, target.dtype):
            with self.lend() as work:
                work.adopt(source)
                work.adopt(target)
                for grid, argument in _copy_launches(self.device, target, source):
                    work.run(COPY, grid, argument)
            return
        values = np.asarray(source, order="C")
        values = values if values.dtype == target.dtype else widen(values, target.dtype)
        landing = target if target.flags.c_contiguous else self.empty(target.shape, target.dtype)
        with self.lend() as work:
            work.upload(work.adopt(landing), values)
        if landing is not target:
            self.assign(target, landing)

    def fetch(self, source: DeviceArray) -> Array:
        values = np.empty(source.shape, source.dtype)
        if values.size:
            source = source if source.flags.c_contiguous else source.copy()
            with self.lend() as work:
                work.download(values, work.adopt(source))
        return values

    def apply(self, function: np.ufunc, operands: Sequence[Any]) -> DeviceArray | None:
        """None for what is left to the host: other functions and dtypes, host arrays, and broadcasting."""
        shape, name = (
            next(each.shape for each in operands if isinstance(each, DeviceArray)),
            function.__name__,
        )
        if not (self.device.has_float64 and name in FUNCTIONS and all(_is_plain(a, shape) for a in operands)):
            return None
        *computed, dtype = function.resolve_dtypes((*(getattr(a, "dtype", type(a)) for a in operands), None))
        if not all(name in _functions_of(each) for each in computed) or 0 in shape:
            return None
        is_whole, result = computed[0].kind != "f", self.empty(shape, dtype)
        operands = [each.reshape(-1) if isinstance(each, DeviceArray) else each for each in operands]
        with self.lend() as work:
            fields: list[Any] = [result.size, FUNCTIONS.index(name), is_whole]
            fields += [work.adopt(result), ord(dtype.kind), dtype.itemsize]
            for each in operands:
                if isinstance(each, DeviceArray):
                    fields += [work.adopt(each), ord(each.dtype.kind), each.itemsize, 0, 0]
                else:
                    fields += [0, 0, 0, int(each), 0] if is_whole else [0, 0, 0, 0, computed[0].type(each)]
            threads = min(THREADS, self.device.max_threads)
            work.run(
                ELEMENTWISE,
                Launch(min(MOST_GROUPS, -(-result.size // threads)), threads),
                ElementwiseCall(*fields),
            )
        return result
