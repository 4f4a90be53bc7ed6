"""Products on a device. The head stays there if it fits, and logits never leave it.

Only the rows that count are multiplied. A row's *seat* is its place among them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import TypeAlias

import numpy as np

from xentcli.backends.device.channel import Channel, Channels, DeviceBuffers
from xentcli.backends.products import kernels
from xentcli.backends.products.protocol import (
    BandProducts,
    Factors,
    HeadReader,
    HiddenRows,
    Multiplier,
    Span,
    Take,
)
from xentcli.device_array import DeviceArray
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType

# The signature of `kernels.multiply`.
MultiplyFunction: TypeAlias = Callable[
    [Channel, DeviceArray, DeviceArray, bool, DeviceArray, float, bool, bool], None
]

# The rows that a band needs for full speed, and the most that it may have.
GPU_ROWS, CPU_ROWS = (4096, 32768), (128, 1024)
# The most classes in a tile, which has a multiple of CLASS_STEP.
GPU_CLASSES, CPU_CLASSES, CLASS_STEP = 32768, 1024, 64
MOST_TILE_ELEMENTS = 1 << 27
# One band computes while the next is sent. More would only fill the device.
BANDS_AT_ONCE = 2
# The parts of a device's free memory that the head and each band may take.
HEAD_SHARE, BAND_SHARE = 1 / 3, 1 / 10
# The head is read in pieces of this size. A device that uses the host's memory keeps no larger head.
PIECE_BYTES = 4 << 20
# Tensor cores round each partial sum down and drop what is small beside it, so long sums are cut up.
FORWARD_DEPTH, BACKWARD_DEPTH = 4096, 2048
# So are the head gradient's sums over rows, where similar rows would all round the same way.
HEAD_DEPTH = 512
# With a 16-bit head, wider values are split into sums of 16-bit terms for the tensor cores. This many
# bfloat16 terms hold a hidden state exactly, and two terms hold a gradient to 2**-16 or better.
HIDDEN_TERMS, GRADIENT_TERMS = {FLOAT16: 2, FLOAT32: 3}, 2


class DeviceMultiplier(Multiplier):
    bands_at_once = BANDS_AT_ONCE

    def __init__(
        self, channels: Channels, factors: Factors, multiply: MultiplyFunction = kernels.multiply
    ) -> None:
        self.channels, self.factors, self.multiply, self.dtype = channels, factors, multiply, factors.real
        channels.device.require(self.dtype)
        self._on_host = channels.device.shares_host_memory
        most_classes = CPU_CLASSES if self._on_host else GPU_CLASSES
        most_classes = min(most_classes, max(CLASS_STEP, MOST_TILE_ELEMENTS // factors.features))
        self.width = _tile_width(factors.classes, most_classes)
        self.summed_rows = HEAD_DEPTH if self._on_host else GPU_ROWS[0]
        self.read_classes = min(
            self.width, max(1, PIECE_BYTES // (factors.features * factors.head_dtype.itemsize))
        )

        # For each direction: the product's dtype, and how many terms its left factor is split into.
        self.forward = self.backward = self.dtype, 1
        if self.dtype == FLOAT32 and factors.head_dtype.itemsize == 2:
            self.backward = factors.head_dtype, GRADIENT_TERMS
            if factors.hidden_dtype == factors.head_dtype:
                self.forward = factors.head_dtype, 1
            elif factors.head_dtype == BFLOAT16:
                self.forward = BFLOAT16, HIDDEN_TERMS[factors.hidden_dtype]

        free = channels.device.free_bytes()
        head_bytes = factors.classes * factors.features * factors.head_dtype.itemsize
        self._keeps_head = head_bytes <= (PIECE_BYTES if self._on_host else free * HEAD_SHARE)
        self._bands, self._room = threading.Semaphore(BANDS_AT_ONCE), int(free * BAND_SHARE)

    def _row_bytes(self) -> int:
        """The device memory that a row takes, with all copies of its logits and its hidden state."""
        tiles, states = (3, 6) if self.factors.backward else (1, 3)
        return (tiles * self.width + states * self.factors.features) * self.dtype.itemsize

    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        fast, most = CPU_ROWS if self._on_host else GPU_ROWS
        # Round to a power of two, so that the bands seldom change with the free memory.
        fitting = 1 << max(1, self._room // self._row_bytes()).bit_length() - 1
        least = max(1, min(fast, fitting, self.factors.rows))
        held = self.factors.classes * self.dtype.itemsize * shown_twice
        roomy = min(most, fitting, self._room // (self._row_bytes() + held))
        return least, max(1, roomy // least) * least

    def host_bytes(self, rows: int) -> int:
        tile = 2 * self.width * self.factors.features * self.dtype.itemsize
        return (rows * self._row_bytes() + tile) * self._on_host

    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        each = rows * self.width * self.dtype.itemsize
        room = spare_bytes if self._on_host else max(0, self._room - rows * self._row_bytes())
        tiles = min(room // each, -(-self.factors.classes // self.width))
        return tiles, tiles * each * self._on_host

    @contextmanager
    def band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> Iterator[BandProducts]:
        with self._bands:
            band = _DeviceBand(self, hidden, head)
            try:
                yield band
            finally:
                band.release()

    def head_tile(self, head: HeadReader, span: Span) -> DeviceArray:
        """The head's weights for those classes on the device, in their stored dtype and order."""
        upload = partial(self._uploaded, head, span)
        tile: DeviceArray = head.placed.get(span, upload) if self._keeps_head else upload()
        return tile

    def _uploaded(self, head: HeadReader, span: Span) -> DeviceArray:
        factors, (start, stop) = self.factors, span
        if head.on_device:
            placed: DeviceArray = head.weights(span)
            return placed
        shape = (stop - start, factors.features)
        tile = self.channels.empty(shape[::-1] if factors.transposed else shape, factors.head_dtype)
        for first in range(start, stop, self.read_classes):
            last = min(first + self.read_classes, stop)
            part = slice(first - start, last - start)
            tile[(slice(None), part) if factors.transposed else part] = head.weights((first, last))
        return tile


def _tile_width(classes: int, most: int) -> int:
    """Tensor cores need rows that are aligned, so any odd classes are left to a small last tile."""
    if classes <= CLASS_STEP * CLASS_STEP and classes <= most:
        return classes
    return max(CLASS_STEP, classes // -(-classes // most) // CLASS_STEP * CLASS_STEP)


class _DeviceBand(BandProducts):
    def __init__(self, multiplier: DeviceMultiplier, hidden: HiddenRows, head: HeadReader) -> None:
        self._multiplier, self._head, self._channels = multiplier, head, multiplier.channels
        self._factors, self._dtype = multiplier.factors, multiplier.dtype
        self._buffers = DeviceBuffers(self._channels)
        (self._rows, self._features), self._live = hidden.values.shape, len(hidden.live)
        # The row in each seat, and each row's seat or -1. None where every row counts.
        self._row_of = self._seat_of = None
        if self._live < self._rows:
            seats = np.full(self._rows, -1, np.int64)
            seats[hidden.live] = np.arange(self._live)
            both = self._placed(np.concatenate([hidden.live, seats]), "seats")
            self._row_of, self._seat_of = both[: self._live], both[self._live :]
        self._head_tile: tuple[Span, DeviceArray] | None = None
        # The span of classes whose logits each slot now holds.
        self._spans: dict[str, Span] = {}
        self._stored_hidden: DeviceArray | None = self._placed(hidden.values, "hidden")
        self._hidden = self._gathered(self._stored_hidden, *multiplier.forward, "states")

    def release(self) -> None:
        """Frees the device's memory for the next band, even if something still refers to this one."""
        self._buffers, self._hidden, self._head_tile = DeviceBuffers(self._channels), [], None
        self._stored_hidden = None

    def logits(self, span: Span, slot: str) -> Array:
        products, bias = self._by_seat(slot, span[1] - span[0]), self._bias(span, slot)
        weights = self._weights(span, self._multiplier.forward[0])
        self._multiply(self._hidden, weights, not self._factors.transposed, products, FORWARD_DEPTH, False)
        self._spans[slot] = span
        if cap := self._factors.cap:
            # Cap once, here: the row kernel needs the same bits at every read, and inlined tanh may vary.
            kernels.scatter(self._channels, products, products, bias=bias, cap=cap)
            bias = None
        if bias is None and self._seat_of is None:
            return products
        return kernels.ProductTile(
            (self._rows, products.shape[1]), products, self._seat_of, bias, self._channels
        )

    def gradient_buffer(self, span: Span) -> Array:
        return self.buffer("logit gradient", (self._rows, span[1] - span[0]), self._dtype)

    def multiply_back(self, span: Span) -> None:
        (dtype, count), total = self._multiplier.backward, self._by_seat("total", self._features)
        capped = self._capped(span) if self._factors.cap else None
        units = self._by_seat("units", 1) if dtype == FLOAT16 else None
        terms = self._gathered(self.gradient_buffer(span), dtype, count, "gradient terms", capped, units)
        weights, transposed, adds = self._weights(span, dtype), self._factors.transposed, span[0] > 0
        if units is None:
            return self._multiply(terms, weights, transposed, total, BACKWARD_DEPTH, adds)
        part = self._by_seat("part", self._features)
        self._multiply(terms, weights, transposed, part, BACKWARD_DEPTH, False)
        kernels.scatter(self._channels, total, part, units=units, adds=adds)

    def add_head_gradient(self, span: Span, weight: Array | None, bias: Array | None) -> None:
        capped = self._capped(span) if self._factors.cap else None
        (left,) = self._gathered(self.gradient_buffer(span), self._dtype, 1, "gradient terms", capped)
        if weight is not None:
            assert self._stored_hidden is not None
            (states,) = self._gathered(self._stored_hidden, self._dtype, 1, "wide states")
            self._add_over_rows(left, states, weight)
        if bias is not None:
            ones = self._placed(np.ones((self._live, 1), self._dtype), "ones")
            self._add_over_rows(left, ones, bias.reshape(-1, 1))

    def _add_over_rows(self, left: DeviceArray, right: DeviceArray, out: DeviceArray) -> None:
        multiply, scale = self._multiplier.multiply, self._factors.scale
        with self._channels.lend() as work:
            for part in (slice(start, start + HEAD_DEPTH) for start in range(0, self._live, HEAD_DEPTH)):
                multiply(work, left[part], right[part], False, out, scale, True, True)

    def gradient(self) -> Array:
        total = self._by_seat("total", self._features)
        if self._seat_of is None:
            return total
        gradient = self.buffer("gradient", (self._rows, self._features), self._dtype)
        kernels.scatter(self._channels, gradient, total, self._seat_of)
        return gradient

    def _multiply(
        self,
        terms: list[DeviceArray],
        right: DeviceArray,
        transposed: bool,
        out: DeviceArray,
        depth: int,
        adds: bool,
    ) -> None:
        """Computes sum(terms) @ right, the smallest term first and `depth` columns at a time."""
        parts = [slice(start, start + depth) for start in range(0, terms[0].shape[1], depth)]
        multiply, scale = self._multiplier.multiply, self._factors.scale
        with self._channels.lend() as work:
            for number, (term, part) in enumerate(product(terms[::-1], parts)):
                factor = right[:, part] if transposed else right[part]
                multiply(work, term[:, part], factor, transposed, out, scale, adds or number > 0, False)

    def _gathered(
        self,
        values: DeviceArray,
        dtype: DType,
        count: int,
        slot: str,
        capped: DeviceArray | None = None,
        units: DeviceArray | None = None,
    ) -> list[DeviceArray]:
        """Packs the live rows, and splits them into `count` terms of that dtype."""
        if self._row_of is None and capped is None and values.dtype == dtype:
            return [values]
        terms = self.buffer(slot, (count, self._live, values.shape[1]), dtype)
        kernels.gather(
            self._channels, terms, values, self._row_of, capped=capped, cap=self._factors.cap, units=units
        )
        return [terms[number] for number in range(count)]

    def _capped(self, span: Span) -> DeviceArray:
        """Returns the span's capped logits in seat order, recomputing them if no slot holds that span."""
        slot = next((slot for slot, held in self._spans.items() if held == span), None)
        if slot is None:
            self.logits(span, slot := "capped")
        return self._by_seat(slot, span[1] - span[0])

    def _bias(self, span: Span, slot: str) -> DeviceArray | None:
        """The bias times the scale, in a buffer that lasts as long as the slot's logits."""
        if (stored := self._head.bias(span)) is None:
            return None
        stored = self._placed(stored, "stored bias").reshape(1, -1)
        bias = self.buffer(f"bias of {slot}", stored.shape, self._dtype)
        kernels.scatter(self._channels, bias, stored, scale=self._factors.scale)
        return bias

    def _weights(self, span: Span, dtype: DType) -> DeviceArray:
        if self._head_tile is None or self._head_tile[0] != span:
            self._head_tile = None  # free it first, so that two need not fit
            self._head_tile = span, self._multiplier.head_tile(self._head, span)
        return self._head_tile[1].astype(dtype, copy=False)

    def _by_seat(self, slot: str, width: int) -> DeviceArray:
        return self.buffer(slot, (self._live, width), self._dtype)

    def _placed(self, values: Array, slot: str) -> DeviceArray:
        if isinstance(values, DeviceArray):
            return values
        placed = self.buffer(slot, values.shape, values.dtype)
        placed[...] = values
        return placed

    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self._buffers.get(slot, shape, dtype)
