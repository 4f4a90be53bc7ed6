"""The provider whose tiles are hidden states times a head."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from xentcli.backends import open_backend
from xentcli.backends.products.protocol import Factors, HiddenRows, Multiplier
from xentcli.backends.protocol import Totals
from xentcli.backends.terms import Terms
from xentcli.dtypes import FLOAT16, Array, DType
from xentcli.engine import plan
from xentcli.ops.logits.heads.finding import Head
from xentcli.ops.logits.heads.reading import SharedHead, TileReader
from xentcli.ops.logits.provider import GradientViewers, Provider, Tiles, Tiling
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.stores.boxes import replaced
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.protocol import Sink, Source


class StateStep(Protocol):
    """Something that is done to a band's hidden states before they meet the head."""

    def host_bytes(self, rows: int) -> int: ...

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        """The new states, `(rows, features)`. The names of the buffers that it takes start with `slot`."""


def states_buffer(band: Band, slot: str, features: int, dtype: DType) -> Array:
    """For the result of a step, where the backend computes."""
    shape = (band.rows, features)
    return band.backend.empty(shape, dtype) if band.backend.memory else band.space.take(slot, shape, dtype)


def array_head(weight: Array, bias: Array | None) -> SharedHead:
    """Of a matrix in memory, `(classes, features)`."""
    head = Head(ArraySource("weight", weight), False, None if bias is None else ArraySource("bias", bias))
    return SharedHead("head", head, memory=0)


class Projection:
    """What the parts of one input share: its head, and the backend's products with it.

    A dense layer is a projection too, which serves as a step of another.
    """

    # Where a model scales its states and not its bias, the products are given the bias times this.
    bias_factor = 1.0

    def __init__(
        self, shared: SharedHead, factors: Factors, backend: str, device: int, steps: Sequence[StateStep] = ()
    ) -> None:
        self.shared, self.factors, self.backend, self.steps = shared, factors, (backend, device), steps

    @cached_property
    def multiplier(self) -> Multiplier:
        return open_backend(*self.backend).multiplier(self.factors)

    def replace_head(self, weight: Array, bias: Array | None) -> None:
        """Between two passes, by arrays of the shapes and dtypes that it was planned for."""
        self.shared = array_head(weight, bias)

    def host_bytes(self, rows: int) -> int:
        """As a step."""
        multiplier, factors = self.multiplier, self.factors
        read = plan.box_bytes(self.shared.head.weight, multiplier.read_classes * factors.features)
        return multiplier.host_bytes(rows) + read + rows * factors.classes * multiplier.dtype.itemsize

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        multiplier, classes = self.multiplier, self.factors.classes
        states = states_buffer(band, slot, classes, multiplier.dtype)
        reader = TileReader(self.shared, slot, band.space)
        with multiplier.band(
            hidden, reader, lambda name, *kind: band.space.take(f"{slot} {name}", *kind)
        ) as own:
            for span in spans((0, classes), multiplier.width):
                # A device may leave the bias for the tile's reader to add, which indexing does.
                states[:, slice(*span)] = own.logits(span, "logits")[:]
        return states

    def __getstate__(self) -> dict[str, Any]:
        """Each process makes its own multiplier."""
        return {name: value for name, value in vars(self).items() if name != "multiplier"}


class Projected(Provider):
    def __init__(self, role: str, hidden: Source, projection: Projection) -> None:
        self.role, self.source, self.projection = role, hidden, projection
        self.axis, self.dtype = len(hidden.shape) - 1, hidden.dtype
        self.shape = replaced(hidden.shape, self.axis, projection.factors.classes)
        self.tile_width, self.shared_bytes = projection.multiplier.width, projection.shared.kept_bytes

    @property
    def padded_classes(self) -> int:
        return self.projection.shared.head.classes

    @property
    def read_width(self) -> int:
        return self.source.shape[-1]

    def band_rows(self, shown_twice: bool) -> tuple[int, int]:
        return self.projection.multiplier.band_rows(shown_twice)

    def band_bytes(self, rows: int, width: int) -> int:
        multiplier, head = self.projection.multiplier, self.projection.shared.head
        cost = multiplier.host_bytes(rows) + plan.box_bytes(self.source, rows * self.read_width)
        cost += sum(step.host_bytes(rows) for step in self.projection.steps)
        cost += plan.box_bytes(head.weight, multiplier.read_classes * head.features)
        return cost + self._recut_bytes(rows, width)

    def gradient_bytes(self, rows: int, tiling: Tiling, sink: Sink) -> int:
        return plan.box_bytes(sink, rows * self.read_width) + self._recut_bytes(rows, tiling.width)

    def _recut_bytes(self, rows: int, width: int) -> int:
        """For a tile that is cut otherwise than the products."""
        multiplier = self.projection.multiplier
        return rows * width * multiplier.dtype.itemsize * (width != multiplier.width)

    def holding_bytes(self, rows: int, width: int, room: int) -> int:
        return self.projection.multiplier.held_tiles(rows, room)[1]

    def open(self, band: Band, tiling: Tiling) -> Tiles:
        reader = TileReader(self.projection.shared, self.role, band.space)
        if band.is_first:
            reader.count(self.classes, self.projection.multiplier.read_classes)
        box = band.classes_box((0, self.read_width))
        hidden = band.space.read(self.source, box, self.role, box).reshape(band.rows, -1)
        live = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
        if not len(live):
            return _IgnoredTiles(self, band, tiling)
        states = HiddenRows(hidden, live)
        for number, step in enumerate(self.projection.steps):
            states = states._replace(values=step.apply(states, band, f"{self.role} step {number}"))
        return ProjectedTiles(self, band, tiling, states, reader)


def projection_of(logits: Provider) -> Projection:
    assert isinstance(logits, Projected)
    return logits.projection


class ProjectedTiles(Tiles):
    """The products have their own width, which fixes their bits. Tiles of another are copied together."""

    def __init__(
        self, provider: Projected, band: Band, tiling: Tiling, hidden: HiddenRows, reader: TileReader
    ) -> None:
        super().__init__(band, tiling)
        multiplier, role = provider.projection.multiplier, provider.role
        self._width, self._dtype = multiplier.width, multiplier.dtype
        self._held_tiles = multiplier.held_tiles(band.rows, tiling.holding[role])[0] if tiling.holding else 0
        # By slot: which classes it has now, and their logits.
        self._computed: dict[str, tuple[Span, Array]] = {}
        self._opened = ExitStack()
        self.products = self._opened.enter_context(
            multiplier.band(hidden, reader, lambda slot, *kind: band.space.take(f"{role} {slot}", *kind))
        )

    def close(self) -> None:
        self._computed.clear()
        self._opened.close()

    def get(self, span: Span, first_time: bool) -> Array:
        parts = list(self._parts(span))
        if parts[0][0] == span:
            return self.band.folded(self._logits(span))
        tile = self.products.buffer("recut", (self.band.rows, span[1] - span[0]), self._dtype)
        for own, in_own, in_tile in parts:
            tile[:, in_tile] = self._logits(own)[:, in_own]
        return self.band.folded(tile)

    def gradient_tiles(self, sink: Sink | None, viewers: GradientViewers) -> Iterator[tuple[Span, Array]]:
        band, products = self.band, self.products

        def pass_on(own: Span) -> None:
            for view in viewers:
                view(band, own, products)
            if sink is not None:
                products.multiply_back(own)

        for span in spans((0, band.math.classes), self.tiling.width):
            parts = list(self._parts(span))
            if parts[0][0] == span:
                yield span, band.folded(products.gradient_buffer(span))
                pass_on(span)
                continue
            tile = products.buffer("recut gradient", (band.rows, span[1] - span[0]), self._dtype)
            yield span, band.folded(tile)
            for own, in_own, in_tile in parts:
                products.gradient_buffer(own)[:, in_own] = tile[:, in_tile]
                if own[1] <= span[1]:
                    pass_on(own)
        if sink is not None:
            self._write(products.gradient(), sink)

    def _write(self, gradient: Array, sink: Sink) -> None:
        band = self.band
        with band.space.writing(sink, replaced(band.box, band.axis, (0, sink.shape[-1])), "wide") as output:
            counts = band.backend.update(
                Terms(self._dtype, [gradient.reshape(-1)], [1.0]), output.reshape(-1)
            )
        self.totals = Totals(overflowed=counts.overflowed)
        if sink.dtype == FLOAT16:
            self.totals = self.totals._replace(nonzero=counts.change, rounded_away=counts.lost_change)

    def _parts(self, span: Span) -> Iterator[tuple[Span, slice, slice]]:
        """Each product that the span touches, and where their common classes lie in it and in the span."""
        for start in range(span[0] - span[0] % self._width, span[1], self._width):
            stop = min(start + self._width, self.band.math.classes)
            first, last = max(start, span[0]), min(stop, span[1])
            yield (start, stop), slice(first - start, last - start), slice(first - span[0], last - span[0])

    def _logits(self, own: Span) -> Array:
        number = own[0] // self._width
        slot = f"held {number}" if number < self._held_tiles else "logits"
        if slot not in self._computed or self._computed[slot][0] != own:
            self._computed[slot] = own, self.products.logits(own, slot)
        return self._computed[slot][1]


class _IgnoredTiles(Tiles):
    """Of a band in which no row counts. Kernels make nothing of an ignored row's values."""

    def __init__(self, provider: Projected, band: Band, tiling: Tiling) -> None:
        super().__init__(band, tiling)
        shape, dtype = (band.rows * tiling.width,), provider.projection.multiplier.dtype
        self._unset = band.backend.empty(shape, dtype)

    def get(self, span: Span, first_time: bool) -> Array:
        return self.band.folded(self._unset[: self.band.rows * (span[1] - span[0])])

    def gradient_tiles(self, sink: Sink | None, viewers: GradientViewers) -> Iterator[tuple[Span, Array]]:
        band = self.band
        if sink is not None:
            box = replaced(band.box, band.axis, (0, sink.shape[-1]))
            with band.space.writing(sink, box, "wide") as output:
                output[...] = np.zeros(output.shape, output.dtype)
        for span in spans((0, band.math.classes), self.tiling.width):
            yield span, self.get(span, False)
