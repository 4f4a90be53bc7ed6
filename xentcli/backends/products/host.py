"""Products on the host: NumPy's BLAS, or oneDNN where both factors are bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from xentcli.backends.products import probe
from xentcli.backends.products.blas import one_blas_thread
from xentcli.backends.products.protocol import (
    BandProducts,
    Factors,
    HeadReader,
    HiddenRows,
    Multiplier,
    Span,
    Take,
)
from xentcli.backends.products.seating import Seating, rounded_up, seat
from xentcli.backends.protocol import Backend
from xentcli.backends.terms import Terms
from xentcli.dtypes import BFLOAT16, FLOAT32, Array, DType

if TYPE_CHECKING:
    from xentcli.backends.products.onednn import OneDnn

# A product repacks both factors, which costs little once it has some hundreds of rows and classes.
MOST_SIDE, LEAST_SIDE = 1024, 128
FACTOR_ELEMENTS, SMALL_HEAD_ELEMENTS = 1 << 21, 1 << 28
# Whole turns of the usual kernels, which take 4, 8, 12 or 24 rows at a time.
ROW_STEP = 24
PERIODS = (1, 12, ROW_STEP)
# The bits of 2**60 in bfloat16.
HUGE = (127 + 60) << 7


class HostMultiplier(Multiplier):
    def __init__(
        self, backend: Backend, factors: Factors, dtype: DType, onednn: "OneDnn | None" = None
    ) -> None:
        self.backend, self.factors, self.dtype, self.onednn = backend, factors, dtype, onednn
        # Of the factors that give the logits.
        self.factor_dtype = BFLOAT16 if onednn else dtype
        side = min(MOST_SIDE, max(LEAST_SIDE, 1 << (FACTOR_ELEMENTS // factors.features).bit_length() >> 1))
        # Not a power of two, at which a tile's rows would compete for the same lines of the cache.
        self.width = self.read_classes = factors.classes if factors.classes <= side else side - side // 16
        self.product_rows = rounded_up(max(1, min(factors.rows, max(side, 2 * LEAST_SIDE))), ROW_STEP)
        self._fingerprints: dict[int, Array] = {}

    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        """A long band shares out the reading of the head; a short one holds its tiles, and ends sooner."""
        is_small = self.factors.classes * self.factors.features <= SMALL_HEAD_ELEMENTS
        return 2 * LEAST_SIDE, MOST_SIDE * (2 if is_small and not shown_twice else 1)

    def host_bytes(self, rows: int) -> int:
        features, width = self.factors.features, self.width
        seats = rounded_up(rows, self.product_rows)
        values = seats * (features + width) + rows * width + width * features
        if self.factors.backward:
            values += (seats + self.product_rows + rows) * features + (seats + rows) * width
        # The BLAS packs a panel of each factor.
        packed = (self.product_rows + width) * min(features, 512)
        return (values + packed) * self.dtype.itemsize + seats * features * self.factors.hidden_dtype.itemsize

    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        each = (rows + ROW_STEP) * self.width * self.dtype.itemsize
        tiles = min(spare_bytes // each, -(-self.factors.classes // self.width))
        return tiles, tiles * each

    @contextmanager
    def band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> Iterator[BandProducts]:
        with one_blas_thread():
            seating = seat(hidden, probe.period_of(self._probed(self.product_rows, take), PERIODS))
            yield _HostBand(self, hidden.values, seating, self._products(len(seating.rows), take), head, take)

    @np.errstate(all="ignore")
    def multiply(self, left: Array, right: Array, out: Array) -> None:
        if self.onednn and left.dtype == BFLOAT16:
            self.onednn.multiply(left, right, out)
        else:
            np.matmul(left, right, out=out)

    def by_class(self, weights: Array) -> Array:
        """A tile of the head as `(width, features)`."""
        return weights.T if self.factors.transposed else weights

    def _products(self, seats: int, take: Take) -> list[slice]:
        """The seats of each product. The last is padded to full size, unless less gives the same bits."""
        full = self.product_rows
        starts = range(0, seats, full)
        last = rounded_up(seats - starts[-1], ROW_STEP)
        if not np.array_equal(self._probed(last, take), self._probed(full, take)[:last]):
            last = full
        return [slice(start, start + (last if start == starts[-1] else full)) for start in starts]

    def _probed(self, rows: int, take: Take) -> Array:
        """What each seat gives in every kind of product of that many rows. Uses a band's memory."""
        if rows not in self._fingerprints:
            factors, prints = self.factors, []
            for width in {self.width, factors.classes % self.width} - {0}:
                stored = (factors.features, width) if factors.transposed else (width, factors.features)
                logits = take("seated logits", (rows, width), self.dtype)
                hidden = take("seated", (rows, factors.features), self.factor_dtype)
                kinds = [(hidden, self.by_class(take("wide head", stored, self.factor_dtype)).T, logits)]
                if factors.backward:
                    term = take("term", (rows, factors.features), self.dtype)
                    kinds.append((logits, self.by_class(take("wide head", stored, self.dtype)), term))
                for left, right, out in kinds:
                    probe.fill_factors(left, right)
                    self.multiply(left, right, out)
                    prints.append(probe.fingerprints(out))
            self._fingerprints[rows] = np.stack(prints, axis=1)
        return self._fingerprints[rows]


class _HostBand(BandProducts):
    def __init__(
        self,
        multiplier: HostMultiplier,
        hidden: Array,
        seating: Seating,
        products: list[slice],
        head: HeadReader,
        take: Take,
    ) -> None:
        self._multiplier, self._seating, self._products = multiplier, seating, products
        self._head, self._take, self._dtype = head, take, multiplier.dtype
        self._rows, self._features = hidden.shape
        self._seats = products[-1].stop
        # The last tile of the head that was widened: multiplying back often needs the same again.
        self._widened: tuple[Span, Array] | None = None

        same = hidden.dtype == multiplier.factor_dtype
        stored = take("seated" if same else "seated as stored", (self._seats, self._features), hidden.dtype)
        self._fill_seats(hidden, stored)
        self._hidden = stored if same else self._wide(stored, "seated")
        self._extreme_seats = _extreme_rows(stored[: len(seating.rows)]) if multiplier.onednn else ()

    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._take(slot, shape, dtype)

    def logits(self, span: Span, slot: str) -> Array:
        multiplier, in_order, width = self._multiplier, self._seating.in_order, span[1] - span[0]
        seated = self.buffer(slot if in_order else "seated logits", (self._seats, width), self._dtype)
        weights = multiplier.by_class(self._head.weights(span)) if multiplier.onednn else self._weights(span)
        for seats in self._products:
            multiplier.multiply(self._hidden[seats], weights.T, seated[seats])
        for number in self._extreme_seats:
            multiplier.multiply(self._weights(span), self._wide(self._hidden[number], "row"), seated[number])
        if (bias := self._head.bias(span)) is not None:
            with np.errstate(all="ignore"):
                seated += self._wide(bias, "wide bias")
        scale, cap = multiplier.factors.scale, multiplier.factors.cap
        with np.errstate(all="ignore"):
            if cap:
                np.multiply(np.tanh(seated * (scale / cap)), cap, out=seated)
            elif scale != 1:
                seated *= scale
        if in_order:
            return seated[: self._rows]
        return _gather(seated, self._seating.seats, self.buffer(slot, (self._rows, width), self._dtype))

    def gradient_buffer(self, span: Span) -> Array:
        rows = self._seats if self._seating.in_order else self._rows
        return self.buffer("logit gradient", (rows, span[1] - span[0]), self._dtype)[: self._rows]

    def multiply_back(self, span: Span) -> None:
        scale, cap = self._multiplier.factors.scale, self._multiplier.factors.cap
        if cap or scale != 1:
            with np.errstate(all="ignore"):
                slope = 1 - (self.logits(span, "capped") / cap) ** 2 if cap else 1
                self.gradient_buffer(span)[...] *= scale * slope
        shape, weights = (self._seats, span[1] - span[0]), self._weights(span)
        if self._seating.in_order:
            seated = self.buffer("logit gradient", shape, self._dtype)
            seated[self._rows :] = 0
        else:
            seated = self.buffer("seated gradient", shape, self._dtype)
            self._fill_seats(self.gradient_buffer(span), seated)
        total = self.buffer("total", (self._seats, self._features), self._dtype)
        for seats in self._products:
            if not span[0]:
                self._multiplier.multiply(seated[seats], weights, total[seats])
                continue
            term = self.buffer("term", total[seats].shape, self._dtype)
            self._multiplier.multiply(seated[seats], weights, term)
            with np.errstate(all="ignore"):
                total[seats] += term

    def gradient(self) -> Array:
        total = self.buffer("total", (self._seats, self._features), self._dtype)
        if self._seating.in_order:
            return total[: self._rows]
        gradient = self.buffer("gradient", (self._rows, self._features), self._dtype)
        _gather(total, self._seating.seats, gradient)[self._seating.seats < 0] = 0
        return gradient

    def _fill_seats(self, rows: Array, seated: Array) -> None:
        taken = len(self._seating.rows)
        _gather(rows, self._seating.rows, seated[:taken])
        seated[taken:].view(np.uint8)[...] = 0

    def _weights(self, span: Span) -> Array:
        if self._widened is None or self._widened[0] != span:
            self._widened = span, self._multiplier.by_class(self._wide(self._head.weights(span), "wide head"))
        return self._widened[1]

    def _wide(self, values: Array, slot: str) -> Array:
        if values.dtype == self._dtype:
            return values
        wide = self.buffer(slot, values.shape, self._dtype)
        self._multiplier.backend.update(Terms(self._dtype, [values.reshape(-1)], [1.0]), wide.reshape(-1))
        return wide


def _gather(source: Array, rows: Array, out: Array) -> Array:
    """A row number of -1 gives the first row."""
    return np.take(source, rows, axis=0, out=out, mode="clip")


def _extreme_rows(hidden: Array) -> list[int]:
    """The bfloat16 rows that are left to float32, because oneDNN takes subnormal values for 0.

    They hold a subnormal value, or one so large that its product with one of the head's could count.
    """
    sizes = hidden.view(np.uint16) & 0x7FFF
    huge = sizes.max(axis=1) >= HUGE
    sizes -= 1  # 0 wraps round, so it is not the least
    return list(np.flatnonzero(huge | (sizes.min(axis=1) < 0x7F)))


def bfloat16_library(factors: Factors) -> "OneDnn | None":
    if not (factors.hidden_dtype == factors.head_dtype == BFLOAT16 and factors.real == FLOAT32):
        return None
    from xentcli.backends.products.onednn import open_onednn

    return open_onednn()
