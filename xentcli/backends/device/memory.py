"""Copies and elementwise functions for a device's arrays.

Copies can cross the bus and change strides and dtype. The functions are the few that labels, masks and
statistics need, and match NumPy to the bit.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import program
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, is_real, widen

AXES, THREADS, ELEMENTS_PER_LANE, WIDEST_ELEMENT = 4, 256, 8, 16
MOST_GROUPS = 4096
COMPARISONS = ("not_equal", "less", "greater_equal")
# A float32 difference or product comes out the same when it is rounded from float64.
OF_NUMBERS = ("subtract", "multiply", *COMPARISONS)
OF_BOOLS, OF_FLOATS = ("bitwise_and",), ("fmax", "ceil", "isfinite")
FUNCTIONS = (*OF_NUMBERS, *OF_BOOLS, *OF_FLOATS)

COPY = program("copy")
ELEMENTWISE = program("elementwise", FLOAT32, **{name.upper(): code for code, name in enumerate(FUNCTIONS)})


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
    """Sorts the axes by the target's strides, and merges neighbours that are contiguous in both arrays."""
    axes: list[Axis] = []
    given = map(Axis, target.shape, target.strides, source.strides)
    for axis in sorted((axis for axis in given if axis.length > 1), key=lambda axis: -abs(axis.target_step)):
        if axes and axes[-1][1:] == (axis.length * axis.target_step, axis.length * axis.source_step):
            axis = axis._replace(length=axis.length * axes.pop().length)
        axes.append(axis)
    return axes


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
            return self._copy(target, source)
        values = np.asarray(source, order="C")
        values = values if values.dtype == target.dtype else widen(values, target.dtype)
        landing = target if target.flags.c_contiguous else self.empty(target.shape, target.dtype)
        with self.lend() as work:
            work.queue.upload(work.adopt(landing), values)
        if landing is not target:
            self.assign(target, landing)

    def _copy(self, target: DeviceArray, source: DeviceArray) -> None:
        axes, size, converts = _merged_axes(target, source), target.itemsize, target.dtype != source.dtype
        if not converts:
            # Packed bytes move in the widest units that the alignment of all of them allows.
            packed = axes.pop().length * size if axes and axes[-1][1:] == (size, size) else size
            steps = (step for axis in axes for step in axis[1:])
            size = gcd(WIDEST_ELEMENT, packed, target.address, source.address, *steps)
            axes += [Axis(packed // size, size, size)] * (packed > size)
        if len(axes) > AXES:
            for at in range(len(target)):
                self._copy(target[at], source[at])
            return
        call = COPY.new_call(*[Axis(1, 0, 0)] * (AXES - len(axes)), *axes, size=size, converts=converts)
        threads, width = min(THREADS, self.device.max_threads), call.axis3.length
        call.lanes = min(threads, 1 << (width - 1).bit_length())
        call.stretch = call.lanes * ELEMENTS_PER_LANE
        stretches = prod(axis.length for axis in axes[:-1]) * -(-width // call.stretch)
        grid = Launch(-(-stretches * call.lanes // threads), threads)
        self.run(COPY, grid, call, target=target, source=source)

    def fetch(self, source: DeviceArray) -> Array:
        values = np.empty(source.shape, source.dtype)
        if values.size:
            source = source if source.flags.c_contiguous else source.copy()
            with self.lend() as work:
                work.download(values, source)
        return values

    def apply(self, function: np.ufunc, operands: Sequence[Any]) -> DeviceArray | None:
        """Returns None for what the host must do: other functions and dtypes, host arrays, broadcasting."""
        name, shape = function.__name__, next(a.shape for a in operands if isinstance(a, DeviceArray))
        if not (self.device.has_float64 and name in FUNCTIONS and all(_is_plain(a, shape) for a in operands)):
            return None
        *computed, dtype = function.resolve_dtypes((*(getattr(a, "dtype", type(a)) for a in operands), None))
        if not all(name in _functions_of(each) for each in computed) or 0 in shape:
            return None
        is_whole, result = computed[0].kind != "f", self.empty(shape, dtype)
        members = {"result": result, "count": result.size, "function": FUNCTIONS.index(name)}
        for place, each in zip(("first", "second"), operands, strict=False):
            if isinstance(each, DeviceArray):
                members[place] = each.reshape(-1)
            elif is_whole:
                members[f"{place}_whole"] = int(each)
            else:
                members[f"{place}_number"] = float(computed[0].type(each))
        threads = min(THREADS, self.device.max_threads)
        grid = Launch(min(MOST_GROUPS, -(-result.size // threads)), threads)
        self.run(ELEMENTWISE, grid, is_whole=is_whole, **members)
        return result
