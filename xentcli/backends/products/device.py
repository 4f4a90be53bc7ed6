"""Products on a device. The head stays there if it fits, and logits never leave it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TypeAlias

import numpy as np

from xentcli.backends.device.channel import Channel, Channels, DeviceBuffers, require_float64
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
from xentcli.backends.products.seating import rounded_up, seat
from xentcli.device_array import DeviceArray
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType

# As `kernels.multiply`.
Multiply: TypeAlias = Callable[[Channel, DeviceArray, DeviceArray, bool, DeviceArray, bool], None]

# The rows and classes of a product: on a GPU, enough for many waves of its tensor cores.
GPU_PRODUCT, CPU_PRODUCT = (4096, 32768), (128, 1024)
ROW_STEP, CLASS_STEP = 32, 64
MOST_TILE_ELEMENTS, MOST_PRODUCTS_IN_BAND = 1 << 27, 8
# One band computes while the next is sent. More would only fill the device.
BANDS_AT_ONCE = 2
# The parts of a device's memory that the head and each band may take.
HEAD_SHARE, BAND_SHARE = 1 / 3, 1 / 10
# The head is read in pieces of this size. On a device that uses the host's memory, no larger one stays.
PIECE_BYTES = 4 << 20
# Tensor cores round each partial sum down and drop what is small beside it, so long sums are cut up.
FORWARD_DEPTH, BACKWARD_DEPTH = 4096, 2048
# Against a bfloat16 head, wider values go to the tensor cores as sums of bfloat16 terms. These many hold a
# hidden state exactly, and a gradient to 2**-16.
HIDDEN_TERMS, GRADIENT_TERMS = {FLOAT16: 2, FLOAT32: 3}, 2


class DeviceMultiplier(Multiplier):
    def __init__(self, channels: Channels, factors: Factors, multiply: Multiply = kernels.multiply) -> None:
        self.channels, self.factors, self.multiply, self.dtype = channels, factors, multiply, factors.real
        if self.dtype == FLOAT64:
            require_float64(channels.device)
        self._on_host = channels.device.shares_host_memory
        most_rows, most_classes = CPU_PRODUCT if self._on_host else GPU_PRODUCT
        most_classes = min(most_classes, max(CLASS_STEP, MOST_TILE_ELEMENTS // factors.features))
        self.product_rows = rounded_up(max(1, min(factors.rows, most_rows)), ROW_STEP)
        self.width = _tile_width(factors.classes, most_classes)
        self.read_classes = min(
            self.width, max(1, PIECE_BYTES // (factors.features * factors.head_dtype.itemsize))
        )
        self._tile_count = -(-factors.classes // self.width)

        narrow = self.dtype == FLOAT32
        self.splits = narrow and factors.head_dtype == BFLOAT16
        as_stored = self.splits or (narrow and factors.hidden_dtype == factors.head_dtype)
        # Of the factors that give the logits.
        self.factor_dtype = factors.head_dtype if as_stored else self.dtype
        self.hidden_terms = HIDDEN_TERMS.get(factors.hidden_dtype, 0) if self.splits else 0

        free, total = channels.device.memory_bytes()
        head_bytes = factors.classes * factors.features * factors.head_dtype.itemsize
        self._keeps_head = head_bytes <= (PIECE_BYTES if self._on_host else free * HEAD_SHARE)
        self._bands, self._room = threading.Semaphore(BANDS_AT_ONCE), int(free * BAND_SHARE)
        # A job on files may be resumed, so its bands must not depend on what is free today.
        self._planned_room = self._room if factors.on_device else int(total * BAND_SHARE)

    def _row_bytes(self) -> int:
        """On the device: a tile and a hidden state in each of the forms that they take."""
        forms = 5 if self.factors.backward else 2
        return forms * (self.width + self.factors.features) * self.dtype.itemsize

    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        held = self.factors.classes * self.dtype.itemsize * shown_twice
        products = self._planned_room // (self.product_rows * (self._row_bytes() + held))
        return self.product_rows, self.product_rows * min(max(products, 1), MOST_PRODUCTS_IN_BAND)

    def host_bytes(self, rows: int) -> int:
        tile = 2 * self.width * self.factors.features * self.dtype.itemsize
        buffers = rounded_up(rows, self.product_rows) * self._row_bytes() + tile
        return buffers * self._on_host

    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        seats = rounded_up(rows, self.product_rows)
        each = seats * self.width * self.dtype.itemsize
        room = spare_bytes if self._on_host else max(0, self._room - seats * self._row_bytes())
        tiles = min(room // each, self._tile_count)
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
        """As stored."""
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
        self._buffers, self._dtype = DeviceBuffers(self._channels), multiplier.dtype
        self._rows, self._features = hidden.values.shape
        seating = seat(hidden)
        self._in_order, self._seats = seating.in_order, rounded_up(len(seating.rows), multiplier.product_rows)
        self._products = [
            slice(start, start + multiplier.product_rows)
            for start in range(0, self._seats, multiplier.product_rows)
        ]
        # The band's row in each seat, and each row's seat; None where they are the same.
        self._row_of = self._seat_of = None
        if not self._in_order or self._seats != self._rows:
            empty = np.full(self._seats - len(seating.rows), -1)
            self._row_of = self._placed(np.concatenate([seating.rows, empty]), "rows")
            self._seat_of = None if self._in_order else self._placed(seating.seats, "seats")
        self._tile: tuple[Span, DeviceArray] | None = None
        values = self._placed(hidden.values, "hidden")
        with self._channels.lend() as work:
            self._hidden = self._seated(
                work, values, multiplier.factor_dtype, multiplier.hidden_terms, "seated"
            )

    def release(self) -> None:
        """Frees the device's memory for the next band, whoever still refers to this one."""
        self._buffers, self._hidden, self._tile = DeviceBuffers(self._channels), [], None

    def logits(self, span: Span, slot: str) -> Array:
        width, weights = span[1] - span[0], self._weights(span, self._multiplier.factor_dtype)
        bias = self._head.bias(span)
        if bias is not None:
            bias = self._placed(bias, "bias").astype(self._dtype, copy=False)
        seated = self.buffer(slot if self._in_order else "seated logits", (self._seats, width), self._dtype)
        tile = seated[: self._rows] if self._in_order else self.buffer(slot, (self._rows, width), self._dtype)
        with self._channels.lend() as work:
            transposed = not self._multiplier.factors.transposed
            self._multiply(work, self._hidden, weights, transposed, seated, FORWARD_DEPTH, adds=False)
            if bias is not None or not self._in_order:
                kernels.arrange(work, self._dtype, tile, seated, self._seat_of, bias)
        return tile

    def gradient_buffer(self, span: Span) -> Array:
        return self.buffer("logit gradient", (self._rows, span[1] - span[0]), self._dtype)

    def multiply_back(self, span: Span) -> None:
        multiplier = self._multiplier
        dtype, terms = (BFLOAT16, GRADIENT_TERMS) if multiplier.splits else (self._dtype, 0)
        weights, total = self._weights(span, dtype), self._total()
        with self._channels.lend() as work:
            seated = self._seated(work, self.gradient_buffer(span), dtype, terms, "seated gradient")
            transposed = multiplier.factors.transposed
            self._multiply(work, seated, weights, transposed, total, BACKWARD_DEPTH, adds=span[0] > 0)

    def gradient(self) -> Array:
        if self._in_order:
            return self._total()[: self._rows]
        gradient = self.buffer("gradient", (self._rows, self._features), self._dtype)
        with self._channels.lend() as work:
            kernels.arrange(work, self._dtype, gradient, self._total(), self._seat_of)
        return gradient

    def _multiply(
        self,
        work: Channel,
        terms: list[DeviceArray],
        right: DeviceArray,
        transposed: bool,
        out: DeviceArray,
        depth: int,
        adds: bool,
    ) -> None:
        """The sum of the terms times the right factor: the smallest first, `depth` columns at a time."""
        parts = [slice(start, start + depth) for start in range(0, terms[0].shape[1], depth)]
        steps = [
            (term, part, right[:, part] if transposed else right[part])
            for term in terms[::-1]
            for part in parts
        ]
        for seats in self._products:
            for number, (term, part, factor) in enumerate(steps):
                self._multiplier.multiply(
                    work, term[seats, part], factor, transposed, out[seats], adds or number > 0
                )

    def _seated(
        self, work: Channel, values: DeviceArray, dtype: DType, terms: int, slot: str
    ) -> list[DeviceArray]:
        """The rows in their seats: one matrix of that dtype, or so many terms."""
        if self._row_of is None and values.dtype == dtype:
            return [values]
        shape = (self._seats, values.shape[1])
        seated = self.buffer(slot, (terms, *shape) if terms else shape, dtype)
        kernels.arrange(work, self._dtype, seated, values, self._row_of)
        return [seated[term] for term in range(terms)] or [seated]

    def _weights(self, span: Span, dtype: DType) -> DeviceArray:
        if self._tile is None or self._tile[0] != span:
            self._tile = None  # first, so that two need not fit
            self._tile = span, self._multiplier.head_tile(self._head, span)
        return self._tile[1].astype(dtype, copy=False)

    def _total(self) -> DeviceArray:
        return self.buffer("total", (self._seats, self._features), self._dtype)

    def _placed(self, values: Array, slot: str) -> DeviceArray:
        if isinstance(values, DeviceArray):
            return values
        placed = self.buffer(slot, values.shape, values.dtype)
        placed[...] = values
        return placed

    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes = prod(shape) * dtype.itemsize
        return self._buffers.get(slot, nbytes)[:nbytes].view(dtype).reshape(shape)
