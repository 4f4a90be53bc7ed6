"""The provider whose tiles are hidden states times a head."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from xentcli.backends import open_backend
from xentcli.backends.products.protocol import BandProducts, Factors, HiddenRows, KeptTiles, Multiplier, Span
from xentcli.backends.protocol import Totals
from xentcli.backends.terms import Terms
from xentcli.dtypes import FLOAT16, Array, DType
from xentcli.engine.plan import box_bytes
from xentcli.engine.work import Workspace
from xentcli.ops.logits.heads.finding import Head
from xentcli.ops.logits.provider import GradientViewers, Outputs, Provider, Tiles, Tiling
from xentcli.ops.rows.band import Band, spans
from xentcli.stores.boxes import Box, replaced
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.protocol import Sink, Source

# A head that is slow to read stays in memory if it takes no more than this share of --memory.
KEPT_SHARE = 1 / 3


class SharedHead:
    """A head, with the tiles of it that a process keeps for all its bands."""

    def __init__(self, option: str, head: Head, memory: int) -> None:
        self.option, self.head = option, head
        weight = head.weight
        is_costly = weight.remote or weight.chunks is not None or weight.fortran
        self.kept_bytes = weight.nbytes if is_costly and weight.nbytes <= memory * KEPT_SHARE else 0
        self.kept, self.placed = KeptTiles(), KeptTiles()

    def box(self, class_range: Span) -> Box:
        box = (class_range, (0, self.head.features))
        return box[::-1] if self.head.transposed else box

    def count(self, classes: int, step: int, role: str, space: Workspace) -> None:
        """Adds the head to the bytes read. A chunked head is really read, to find absent chunks."""
        head = self.head
        space.counts["bytes_read"] += 0 if head.bias is None else classes * head.bias.dtype.itemsize
        if head.weight.chunks is None:
            space.counts["bytes_read"] += classes * head.features * head.weight.dtype.itemsize
            return
        for box in map(self.box, spans((0, classes), step)):
            space.read(head.weight, box, self.option, box, f"{role} head")


class TileReader:
    """One thread's `HeadReader`. Every band reads the head again, so this counts no bytes."""

    def __init__(self, shared: SharedHead, role: str, space: Workspace) -> None:
        self._shared, self._head, self._space = shared, shared.head, space
        self._slot = f"{role} head"
        self.on_device, self.placed = shared.head.weight.on_device, shared.placed

    def weights(self, class_range: Span) -> Array:
        shared = self._shared
        read = partial(self._space.read, self._head.weight, shared.box(class_range), self._slot, None)
        return shared.kept.get(class_range, lambda: read().copy()) if shared.kept_bytes else read()

    def bias(self, class_range: Span) -> Array | None:
        bias = self._head.bias
        return None if bias is None else self._space.read(bias, (class_range,), f"{self._slot} bias", None)


class StateStep(Protocol):
    """Something that is done to a band's hidden states before they meet the head."""

    def host_bytes(self, rows: int) -> int: ...

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        """The new states, `(rows, features)`. The names of the buffers that it takes start with `slot`."""


def states_buffer(band: Band, slot: str, features: int, dtype: DType) -> Array:
    """Returns a buffer for a step's result, on the backend's device if it has one."""
    shape = (band.rows, features)
    return band.backend.empty(shape, dtype) if band.backend.memory else band.space.take(slot, shape, dtype)


def array_head(weight: Array, bias: Array | None) -> SharedHead:
    """Wraps a `(classes, features)` matrix in memory."""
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
        """Swaps in a new head between passes. It must have the planned shapes and dtypes."""
        self.shared = array_head(weight, bias)

    def products(self, hidden: HiddenRows, band: Band, slot: str) -> AbstractContextManager[BandProducts]:
        reader, take = TileReader(self.shared, slot, band.space), band.space.take
        return self.multiplier.band(hidden, reader, lambda own, *kind: take(f"{slot} {own}", *kind))

    def host_bytes(self, rows: int, as_step: bool = True) -> int:
        multiplier, factors = self.multiplier, self.factors
        cost = multiplier.host_bytes(rows) + sum(step.host_bytes(rows) for step in self.steps)
        cost += box_bytes(self.shared.head.weight, multiplier.read_classes * factors.features)
        return cost + rows * factors.classes * multiplier.dtype.itemsize * as_step

    def apply(self, hidden: HiddenRows, band: Band, slot: str) -> Array:
        states = states_buffer(band, slot, self.factors.classes, self.multiplier.dtype)
        with self.products(hidden, band, slot) as products:
            for class_range in spans((0, self.factors.classes), self.multiplier.width):
                # A device may leave the bias for the tile's reader to add, which indexing does.
                states[:, slice(*class_range)] = products.logits(class_range, "logits")[:]
        return states

    def __getstate__(self) -> dict[str, Any]:
        """Each process makes its own multiplier."""
        return {name: value for name, value in vars(self).items() if name != "multiplier"}


class Projected(Provider):
    def __init__(self, role: str, hidden: Source, projection: Projection) -> None:
        axis = len(hidden.shape) - 1
        super().__init__(role, hidden, replaced(hidden.shape, axis, projection.factors.classes), axis)
        self.projection, self.shared_bytes = projection, projection.shared.kept_bytes
        self.padded_classes, self.read_width = projection.shared.head.classes, hidden.shape[-1]
        self.goes_back = projection.factors.backward

    @property
    def multiplier(self) -> Multiplier:
        return self.projection.multiplier

    def band_bytes(self, rows: int, tiling: Tiling) -> int:
        hidden_bytes = box_bytes(self.source, rows * self.read_width)
        return hidden_bytes + self.projection.host_bytes(rows, as_step=False)

    def holding(self, rows: int, tiling: Tiling, room: int) -> tuple[int, int]:
        return self.multiplier.held_tiles(rows, room)

    def open(self, band: Band, tiling: Tiling) -> Tiles:
        if band.is_first:
            self.projection.shared.count(self.classes, self.multiplier.read_classes, self.role, band.space)
        return ProjectedTiles(self, band, tiling)


def projection_of(logits: Provider) -> Projection:
    assert isinstance(logits, Projected)
    return logits.projection


class ProjectedTiles(Tiles):
    # None if no row counts. Kernels make nothing of an ignored row's values, so its tiles are left unset.
    products: BandProducts | None = None

    def __init__(self, provider: Projected, band: Band, tiling: Tiling) -> None:
        super().__init__(provider.role, band, tiling, provider.multiplier.width)
        self.goes_back, self.dtype, self._opened = provider.goes_back, provider.multiplier.dtype, ExitStack()
        box = band.classes_box((0, provider.read_width))
        values = band.space.read(provider.source, box, self.role, box).reshape(band.rows, -1)
        live_indices = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
        if len(live_indices):
            for number, step in enumerate(provider.projection.steps):
                values = step.apply(HiddenRows(values, live_indices), band, f"{self.role} step {number}")
            products = provider.projection.products(HiddenRows(values, live_indices), band, self.role)
            self.products = self._opened.enter_context(products)

    def close(self) -> None:
        super().close()
        self._opened.close()

    def load(self, class_range: Span, slot: str) -> Array:
        if self.products is None:
            width = class_range[1] - class_range[0]
            return self.band.folded(states_buffer(self.band, "unset", width, self.dtype))
        return self.band.folded(self.products.logits(class_range, slot))

    def outputs(self, sink: Sink | None, viewers: GradientViewers, class_ranges: list[Span]) -> Outputs:
        """The gradient of the logits goes back through the head, to that of the hidden states."""
        band, products = self.band, self.products
        if not self.goes_back or not (sink or viewers):
            yield from super().outputs(sink, viewers, class_ranges)
            return
        for class_range in class_ranges:
            if products is None:
                yield class_range, self.get(class_range)
                continue
            yield class_range, band.folded(products.gradient_buffer(class_range))
            for view in viewers:
                view(band, class_range, products)
            if sink is not None:
                products.multiply_back(class_range)
        if sink is not None:
            box = replaced(band.box, band.axis, (0, sink.shape[-1]))
            with band.space.writing(sink, box, "wide") as output:
                self._round_gradient(output)

    def _round_gradient(self, output: Array) -> None:
        if self.products is None:
            output[...] = np.zeros(output.shape, output.dtype)
            return
        gradient = Terms(self.dtype, [self.products.gradient().reshape(-1)], [1.0])
        counts = self.band.backend.update(gradient, output.reshape(-1))
        self.totals = Totals(overflowed=counts.overflowed)
        if output.dtype == FLOAT16:
            # These are sums of sizes, not counts. The warning uses only their ratio.
            self.totals = self.totals._replace(nonzero=counts.change, rounded_away=counts.lost_change)
