"""The launches of arrange.h and multiply.h. Matrices are device arrays whose rows are contiguous."""

from dataclasses import dataclass
from functools import cache

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channel
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT64, DType

ARRANGE_THREADS, VALUES_PER_THREAD = 256, 8
SIDE, PATCH, DEPTH = 8, 4, 32


@dataclass(slots=True)
class Arrange:
    target: Address
    source: Address
    rows: Address
    bias: Address
    target_step: Long
    source_step: Long
    term_step: Long
    width: Long
    run_length: Long
    size: Int  # of a target element
    source_size: Int
    source_kind: Int
    terms: Int


@dataclass(slots=True)
class Multiply:
    left: Address
    right: Address
    out: Address
    rows: Long
    columns: Long
    depth: Long
    left_step: Long
    right_step: Long
    column_step: Long  # of the right factor
    out_step: Long
    size: Int
    kind: Int
    adds: Int


@cache
def program(argument: type, real: DType) -> Program:
    kernel, c_type = argument.__name__.lower(), "double" if real == FLOAT64 else "float"
    settings = (("real", c_type), ("SIDE", SIDE), ("PATCH", PATCH), ("DEPTH", DEPTH))
    return Program(kernel, ("numbers.h", f"{kernel}.h"), argument, settings)


def arrange(
    work: Channel,
    real: DType,
    target: DeviceArray,
    source: DeviceArray,
    rows: DeviceArray | None = None,
    bias: DeviceArray | None = None,
) -> None:
    """`target = source[rows] + bias`, where a row number of -1 gives zeros.

    The target is `real`, or has the source's 16-bit dtype, or is `(terms, rows, width)` of bfloat16
    and gets terms that add up to each value. The bias is `real`.
    """
    threads, (count, width) = min(ARRANGE_THREADS, work.device.max_threads), target.shape[-2:]
    call = Arrange(
        target=work.adopt(target),
        source=work.adopt(source),
        rows=0 if rows is None else work.adopt(rows),
        bias=0 if bias is None else work.adopt(bias),
        target_step=target.strides[-2],
        source_step=source.strides[0],
        term_step=target.strides[0],
        width=width,
        run_length=threads * VALUES_PER_THREAD,
        size=target.itemsize,
        source_size=source.itemsize,
        source_kind=ord(source.dtype.kind),
        terms=len(target) if target.ndim == 3 else 0,
    )
    work.run(program(Arrange, real), Launch(count * -(-width // call.run_length), threads), call)


def multiply(
    work: Channel, left: DeviceArray, right: DeviceArray, transposed: bool, out: DeviceArray, adds: bool
) -> None:
    """`out = left @ right`, or `out +=` that; with `right.T` if it is `transposed`."""
    (rows, columns), square = out.shape, SIDE * PATCH
    right_step, column_step = right.strides[::-1] if transposed else right.strides
    call = Multiply(
        work.adopt(left), work.adopt(right), work.adopt(out), rows, columns, left.shape[1],
        left.strides[0], right_step, column_step, out.strides[0], left.itemsize, ord(left.dtype.kind), adds,
    )  # fmt: skip
    grid = Launch(-(-rows // square) * -(-columns // square), SIDE * SIDE, 2 * square * DEPTH * out.itemsize)
    work.run(program(Multiply, out.dtype), grid, call)
