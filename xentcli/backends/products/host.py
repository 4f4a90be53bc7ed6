"""Code that the host's matrix products share, and their NumPy version."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from xentcli.backends.products.protocol import (
    BandProducts,
    Factors,
    HeadReader,
    HiddenRows,
    Multiplier,
    Span,
    Take,
)
from xentcli.dtypes import FLOAT64, Array, DType, widen

# Every band reads the whole head, which costs little once it has some hundreds of rows.
LEAST_ROWS, USUAL_ROWS, SMALL_HEAD_ELEMENTS = 256, 1024, 1 << 28
# With few classes, a band needs this many logits to hide Python's overhead.
LEAST_BAND_LOGITS = 1 << 20


class HostMultiplier(Multiplier):
    summed_rows = 512

    def __init__(self, factors: Factors, dtype: DType, width: int) -> None:
        self.factors, self.dtype = factors, dtype
        self.width = self.read_classes = min(width, factors.classes)

    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        """Long bands read the head less often. Short ones can hold their tiles for a second pass."""
        is_small = self.factors.classes * self.factors.features <= SMALL_HEAD_ELEMENTS
        rows = USUAL_ROWS * (2 if is_small and not shown_twice else 1)
        return LEAST_ROWS, max(rows, LEAST_BAND_LOGITS // self.factors.classes)

    def host_bytes(self, rows: int) -> int:
        factors = self.factors
        backward = self.width * (2 if factors.cap else 1) + factors.features
        return rows * (self.width + backward * factors.backward) * self.dtype.itemsize

    def held_tiles(self, rows: int, spare_bytes: int) -> tuple[int, int]:
        each = rows * self.width * self.dtype.itemsize
        tiles = min(spare_bytes // each, -(-self.factors.classes // self.width))
        return tiles, tiles * each

    @contextmanager
    def band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> Iterator[BandProducts]:
        yield self.new_band(hidden, head, take)

    @abstractmethod
    def new_band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> BandProducts: ...


class HostBand(BandProducts):
    def __init__(self, multiplier: HostMultiplier, hidden: HiddenRows, head: HeadReader, take: Take) -> None:
        self.factors, self.dtype, self.head, self.take = multiplier.factors, multiplier.dtype, head, take
        self.hidden, self.live = hidden.values, hidden.live
        # The span of classes and the logits that each slot now holds.
        self._tiles: dict[str, tuple[Span, Array]] = {}
        self._has_slope = False

    @abstractmethod
    def fill_logits(self, weights: Array, bias: Array | None, tile: Array) -> None:
        """Fills the tile's live rows. `weights` is the head's part for those classes, as it is stored."""

    @abstractmethod
    def apply_slope(self, gradient: Array, capped: Array | None) -> None:
        """Takes `gradient` back through the cap and the scale, in place. `capped` has the capped logits."""

    @abstractmethod
    def add_gradient(self, of_sums: Array, weights: Array) -> None:
        """Adds `of_sums @ weights` to the live rows of `gradient()`."""

    def buffer(self, slot: str, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.take(slot, shape, dtype)

    def logits(self, span: Span, slot: str) -> Array:
        tile = self.take(slot, (len(self.hidden), span[1] - span[0]), self.dtype)
        self.fill_logits(self.head.weights(span), self.head.bias(span), tile)
        self._tiles[slot] = span, tile
        return tile

    def gradient_buffer(self, span: Span) -> Array:
        self._has_slope = False
        return self.take("logit gradient", (len(self.hidden), span[1] - span[0]), self.dtype)

    def gradient_of_sums(self, span: Span) -> Array:
        """Returns the gradient with respect to the sums before scale and cap. It is converted only once."""
        has_slope, buffer, cap = self._has_slope, self.gradient_buffer(span), self.factors.cap
        if not has_slope and (cap or self.factors.scale != 1):
            self.apply_slope(buffer, self._logits_again(span) if cap else None)
        self._has_slope = True
        return buffer

    def multiply_back(self, span: Span) -> None:
        if span[0] == 0:
            self.gradient()[...] = 0
        self.add_gradient(self.gradient_of_sums(span), self.head.weights(span))

    def gradient(self) -> Array:
        return self.take("gradient", self.hidden.shape, self.dtype)

    @np.errstate(all="ignore")
    def finished(self, sums: Array, bias: Array | None) -> Array:
        """Applies the bias, scale and cap in place. An infinite logit stays infinite, as under --softcap."""
        scale, cap = self.factors.scale, self.factors.cap
        if bias is not None:
            sums += widen(bias, sums.dtype)
        if scale != 1:
            sums *= scale
        if cap:
            np.multiply(np.tanh(sums / cap), cap, out=sums, where=np.isfinite(sums))
        return sums

    def _logits_again(self, span: Span) -> Array:
        """Returns the span's logits, recomputing them if no slot holds that span."""
        tiles = dict(self._tiles.values())
        return tiles[span] if span in tiles else self.logits(span, "capped")


class NumpyMultiplier(HostMultiplier):
    """Multiplies row by row, since the order of a BLAS's sums depends on a row's place in the matrix."""

    # A tile of the head stays in the cache from row to row, and is too small for a BLAS to use threads.
    TILE_ELEMENTS, MOST_WIDTH = 1 << 16, 1024

    def __init__(self, factors: Factors) -> None:
        width = min(self.MOST_WIDTH, max(1, self.TILE_ELEMENTS // factors.features))
        super().__init__(factors, FLOAT64, width)

    def host_bytes(self, rows: int) -> int:
        temporaries = 3 * (rows * (self.width + self.factors.features) + self.TILE_ELEMENTS)
        return super().host_bytes(rows) + temporaries * FLOAT64.itemsize

    def new_band(self, hidden: HiddenRows, head: HeadReader, take: Take) -> BandProducts:
        return _NumpyBand(self, hidden, head, take)


class _NumpyBand(HostBand):
    def __init__(self, multiplier: HostMultiplier, hidden: HiddenRows, head: HeadReader, take: Take) -> None:
        super().__init__(multiplier, hidden, head, take)
        self._wide_hidden = widen(self.hidden[self.live], FLOAT64)

    @np.errstate(all="ignore")
    def fill_logits(self, weights: Array, bias: Array | None, tile: Array) -> None:
        tile[self.live] = self.finished((self._wide_hidden[:, None] @ self._by_class(weights).T)[:, 0], bias)

    @np.errstate(all="ignore")
    def apply_slope(self, gradient: Array, capped: Array | None) -> None:
        gradient *= self.factors.scale
        if capped is not None:
            gradient *= np.maximum(0, 1 - (capped / self.factors.cap) ** 2)

    @np.errstate(all="ignore")
    def add_gradient(self, of_sums: Array, weights: Array) -> None:
        self.gradient()[self.live] += (of_sums[self.live, None] @ self._by_class(weights))[:, 0]

    @np.errstate(all="ignore")
    def add_head_gradient(self, span: Span, weight: Array | None, bias: Array | None) -> None:
        of_sums = self.gradient_of_sums(span)[self.live]
        if weight is not None:
            # einsum avoids the BLAS, whose order of sums may depend on its threads.
            weight += np.einsum("rc,rd->cd", of_sums, self._wide_hidden)
        if bias is not None:
            bias += of_sums.sum(axis=0)

    def _by_class(self, weights: Array) -> Array:
        """Returns the weights as float64 `(width, features)`."""
        return widen(weights.T if self.factors.transposed else weights, FLOAT64)
