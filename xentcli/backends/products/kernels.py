"""The launches of gather.h, multiply.h and scatter.h. Matrices are device arrays with contiguous rows."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channel, Channels
from xentcli.backends.device.program import C_REALS, Address, Int, Long, Program, Real
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT32, FLOAT64, DType

THREADS, VALUES_PER_THREAD = 256, 8
SIDE, PATCH, DEPTH = 8, 4, 32


@dataclass(slots=True)
class GatherCall:
    target: Address
    source: Address
    rows: Address
    capped: Address
    units: Address
    source_step: Long
    term_step: Long
    width: Long
    cap: Real
    size: Int  # of a target element
    kind: Int
    source_size: Int
    source_kind: Int
    terms: Int


@dataclass(slots=True)
class MultiplyCall:
    left: Address
    right: Address
    out: Address
    rows: Long
    columns: Long
    depth: Long
    left_step: Long
    term_step: Long  # of the left factor
    right_step: Long
    column_step: Long  # of the right factor
    out_step: Long
    scale: Real
    size: Int
    kind: Int
    adds: Int


@dataclass(slots=True)
class ScatterCall:
    target: Address
    source: Address
    seats: Address
    units: Address
    bias: Address
    width: Long
    run_length: Long
    scale: Real
    cap: Real
    source_size: Int
    source_kind: Int
    adds: Int


@cache
def program(argument: type, real: DType) -> Program:
    kernel, c_type = argument.__name__.removesuffix("Call").lower(), C_REALS[real]
    settings = (("real", c_type), ("SIDE", SIDE), ("PATCH", PATCH), ("DEPTH", DEPTH))
    return Program(kernel, ("numbers.h", f"{kernel}.h"), argument, settings)


def gather(
    work: Channel,
    terms: DeviceArray,
    source: DeviceArray,
    rows: DeviceArray | None,
    *,
    capped: DeviceArray | None = None,
    cap: float = 0,
    units: DeviceArray | None = None,
) -> None:
    """Fills `(terms, rows, width)` with terms that add up to `source[rows]`. Only 16-bit types take several.

    With `capped`, the logits of those rows, each value is first multiplied by the slope of the cap there.
    With `units`, each row is divided by the power of two that best fits it to float16, which is put there.
    """
    threads = min(THREADS, work.device.max_threads)
    call = GatherCall(
        target=work.adopt(terms),
        source=work.adopt(source),
        rows=work.adopt(rows),
        capped=work.adopt(capped),
        units=work.adopt(units),
        source_step=source.strides[0],
        term_step=terms.strides[0],
        width=terms.shape[2],
        cap=cap,
        size=terms.itemsize,
        kind=ord(terms.dtype.kind),
        source_size=source.itemsize,
        source_kind=ord(source.dtype.kind),
        terms=len(terms),
    )
    real = FLOAT64 if terms.dtype == FLOAT64 else FLOAT32
    work.run(program(GatherCall, real), Launch(terms.shape[1], threads, threads * FLOAT32.itemsize), call)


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
    """`out = scale * left @ right`, or `out +=` that; with `right.T` if it is `transposed`."""
    (rows, columns), square = out.shape, SIDE * PATCH
    left_step, term_step = left.strides[::-1] if left_transposed else left.strides
    right_step, column_step = right.strides[::-1] if transposed else right.strides
    call = MultiplyCall(
        work.adopt(left), work.adopt(right), work.adopt(out), rows, columns, left.shape[not left_transposed],
        left_step, term_step, right_step, column_step, out.strides[0], scale,
        left.itemsize, ord(left.dtype.kind), adds,
    )  # fmt: skip
    grid = Launch(-(-rows // square) * -(-columns // square), SIDE * SIDE, 2 * square * DEPTH * out.itemsize)
    work.run(program(MultiplyCall, out.dtype), grid, call)


def scatter(
    work: Channel,
    target: DeviceArray,
    source: DeviceArray,
    seats: DeviceArray | None = None,
    *,
    scale: float = 1,
    units: DeviceArray | None = None,
    bias: DeviceArray | None = None,
    cap: float = 0,
    adds: bool = False,
) -> None:
    """`target = (source * scale * units[:, None] + bias)[seats]`, or `target +=` that.

    A seat of -1 gives zeros. With a cap, a finite value x becomes `cap * tanh(x / cap)`.
    """
    threads, (count, width) = min(THREADS, work.device.max_threads), target.shape
    call = ScatterCall(
        target=work.adopt(target),
        source=work.adopt(source),
        seats=work.adopt(seats),
        units=work.adopt(units),
        bias=work.adopt(bias),
        width=width,
        run_length=threads * VALUES_PER_THREAD,
        scale=scale,
        cap=cap,
        source_size=source.itemsize,
        source_kind=ord(source.dtype.kind),
        adds=adds,
    )
    work.run(program(ScatterCall, target.dtype), Launch(count * -(-width // call.run_length), threads), call)


@dataclass(frozen=True)
class ProductTile:
    """The logits `products[seats] + bias`. The row kernel reads them as that, so no pass need make them."""

    shape: tuple[int, ...]
    products: DeviceArray
    seats: DeviceArray | None
    bias: DeviceArray | None
    channels: Channels

    @property
    def dtype(self) -> DType:
        return self.products.dtype

    @property
    def itemsize(self) -> int:
        return self.products.itemsize

    def reshape(self, outer: int, width: int, inner: int) -> "ProductTile":
        return replace(self, shape=(outer, self.shape[1], inner))

    def made(self) -> DeviceArray:
        """The logits as a plain array, for any reader but the row kernel."""
        logits = self.channels.empty(self.shape[:2], self.dtype)
        with self.channels.lend() as work:
            scatter(work, logits, self.products, self.seats, bias=self.bias)
        return logits.reshape(self.shape)

    def __getitem__(self, key: Any) -> DeviceArray:
        return self.made()[key]
