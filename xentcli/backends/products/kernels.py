"""The launches of gather.h, multiply.h and scatter.h. Matrices are device arrays with contiguous rows."""

from dataclasses import dataclass, replace
from typing import Any

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channel, Channels
from xentcli.backends.device.program import program
from xentcli.device_array import DeviceArray
from xentcli.dtypes import FLOAT32, FLOAT64, DType

THREADS, VALUES_PER_THREAD = 256, 8
SIDE, PATCH, DEPTH = 8, 4, 32


def gather(
    channels: Channels,
    terms: DeviceArray,
    source: DeviceArray,
    row_indices: DeviceArray | None,
    *,
    capped: DeviceArray | None = None,
    cap: float = 0,
    units: DeviceArray | None = None,
) -> None:
    """Fills `(terms, rows, width)` with terms that sum to `source[row_indices]`. Only 16 bits need several.

    Given `capped`, the logits of those rows, each value is first multiplied by the cap's slope there. Given
    `units`, each row is divided by a power of two that fits it to float16, and that is stored in `units`.
    """
    threads, (count, live, width) = min(THREADS, channels.device.max_threads), terms.shape
    kernel = program("gather", FLOAT64 if terms.dtype == FLOAT64 else FLOAT32)
    arrays = {"target": terms, "source": source, "row_indices": row_indices, "capped": capped, "units": units}
    sizes = {"source_step": source.strides[0], "term_step": terms.strides[0], "width": width, "terms": count}
    channels.run(kernel, Launch(live, threads, threads * FLOAT32.itemsize), **arrays, **sizes, cap=cap)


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
    kernel = program("multiply", out.dtype, SIDE=SIDE, PATCH=PATCH, DEPTH=DEPTH)
    call = kernel.new_call(
        rows=rows, columns=columns, depth=left.shape[not left_transposed], scale=scale, adds=adds
    )
    call.left_step, call.term_step = left.strides[::-1] if left_transposed else left.strides
    call.right_step, call.column_step = right.strides[::-1] if transposed else right.strides
    grid = Launch(-(-rows // square) * -(-columns // square), SIDE * SIDE, 2 * square * DEPTH * out.itemsize)
    work.run(kernel, grid, call, left=left, right=right, out=out, out_step=out.strides[0])


def scatter(
    channels: Channels,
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
    threads, (rows, width) = min(THREADS, channels.device.max_threads), target.shape
    stretch = threads * VALUES_PER_THREAD
    arrays = {"target": target, "source": source, "seats": seats, "units": units, "bias": bias}
    kernel, grid = program("scatter", target.dtype), Launch(rows * -(-width // stretch), threads)
    channels.run(kernel, grid, **arrays, width=width, stretch=stretch, scale=scale, cap=cap, adds=adds)


@dataclass(frozen=True)
class ProductTile:
    """Stands for the logits `products[seats] + bias`, which the row kernel computes as it reads them."""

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
        """Computes the logits as a plain array, for any reader but the row kernel."""
        logits = self.channels.empty(self.shape[:2], self.dtype)
        scatter(self.channels, logits, self.products, self.seats, bias=self.bias)
        return logits.reshape(self.shape)

    def __getitem__(self, key: Any) -> DeviceArray:
        return self.made()[key]
