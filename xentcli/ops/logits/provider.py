"""Where tiles come from. A stored tensor is one provider; hidden states times a head is another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.device_array import on_device
from xentcli.dtypes import Array, DType, is_float
from xentcli.engine.plan import box_bytes
from xentcli.engine.work import Workspace
from xentcli.ops.rows.band import Band, spans
from xentcli.stores.boxes import Box, Shape, extent, replaced
from xentcli.stores.protocol import Sink, Source

if TYPE_CHECKING:
    from xentcli.backends.products.protocol import Multiplier, Span

# The `see_gradient` methods of the statistics that have one.
GradientViewers: TypeAlias = Sequence[Callable[[Band, "Span", Any], None]]
# Ranges of classes in order, each with the array that the kernels are to fill, if any.
Outputs: TypeAlias = Iterator[tuple["Span", Array | None]]


class Tiling(NamedTuple):
    """How a band's classes are cut."""

    # Classes in a tile, in one read of a stored input, and in one write of the wide output.
    width: int
    read: int
    written: int
    # For each role, how many loads are kept in memory because every tile is needed twice.
    held: Mapping[str, int] = {}


class Tiles(ABC):
    """One band's tiles of one provider. Each is `(outer, width, inner)`, on the host or on the device.

    A provider *loads* `step` classes at a time: whole chunks, or one product with its head. A tile that is
    cut otherwise is copied together from those.
    """

    # The overflows and losses in a gradient that the provider rounded itself.
    totals: Totals | None = None

    def __init__(self, role: str, band: Band, tiling: Tiling, step: int) -> None:
        self.role, self.band, self.tiling, self.step = role, band, tiling, step
        # For each buffer slot, the classes that it holds now, and their values.
        self._loads: dict[str, tuple[Span, Array]] = {}

    @abstractmethod
    def load(self, class_range: "Span", slot: str) -> Array:
        """Loads those classes. The array is valid until the next load into that slot."""

    def get(self, class_range: "Span") -> Array:
        """Returns a tile, which is valid until the next call."""
        band, (start, stop), tile = self.band, class_range, None
        for first in range(start - start % self.step, stop, self.step):
            own = first, min(first + self.step, band.math.classes)
            is_held = self.tiling.held and first // self.step < self.tiling.held[self.role]
            slot = f"{self.role} {first}" if is_held else self.role
            if slot not in self._loads or self._loads[slot][0] != own:
                self._loads[slot] = own, self.load(own, slot)
            values = self._loads[slot][1]
            if own == class_range:
                return values
            if tile is None:
                kind = (band.outer, stop - start, band.inner), values.dtype
                on_host = isinstance(values, np.ndarray)
                tile = band.space.take(f"{self.role} tile", *kind) if on_host else band.backend.empty(*kind)
            low, high = max(first, start), min(own[1], stop)
            tile[:, low - start : high - start] = values[:, low - first : high - first]
        return tile

    def outputs(self, sink: Sink | None, viewers: GradientViewers, class_ranges: list["Span"]) -> Outputs:
        """Yields arrays for the kernels to fill, and writes them to `sink`. Only heads call `viewers`."""
        band, tiling = self.band, self.tiling
        if sink is None:
            yield from ((each, None) for each in class_ranges)
            return
        take = band.take if sink.on_device else band.space.take
        for written in spans((0, band.math.classes), tiling.written):
            with band.space.writing(sink, replaced(band.box, band.axis, written), "wide") as output:
                for start, stop in spans(written, tiling.width):
                    target = band.folded(output)[:, start - written[0] : stop - written[0]]
                    if target.flags.c_contiguous:
                        yield (start, stop), target
                    else:
                        yield (start, stop), (part := take("part", target.shape, target.dtype))
                        target[...] = part

    def close(self) -> None:
        """Releases the tiles once the band is done, or has failed."""
        self._loads = {}


class Provider(ABC):
    """A plain picklable value that stands for a tensor with a value for each row and class."""

    # Memory that all threads share.
    shared_bytes = 0
    # True if the wide output is the gradient with respect to hidden states, written in whole rows.
    goes_back = False

    def __init__(self, role: str, source: Source, shape: Shape, axis: int) -> None:
        """`role` names the input, as in "reference". `source` is read row by row, to give that `shape`."""
        self.role, self.source, self.shape, self.axis = role, source, shape, axis
        self.dtype: DType = source.dtype
        # `read_width` is how many of the source's values a row takes, and so the width of its gradient.
        self.classes = self.read_width = shape[axis]
        # The number of classes before --classes drops the padding.
        self.padded_classes = source.shape[axis]

    @property
    def multiplier(self) -> "Multiplier | None":
        """What computes its tiles, if they are not stored."""
        return None

    @abstractmethod
    def band_bytes(self, rows: int, tiling: Tiling) -> int:
        """The host memory that it takes to give tiles of so many rows."""

    @abstractmethod
    def holding(self, rows: int, tiling: Tiling, room: int) -> tuple[int, int]:
        """Returns how many loads are worth keeping for a second use, and the bytes of `room` they take."""

    @abstractmethod
    def open(self, band: Band, tiling: Tiling) -> Tiles: ...


class Stored(Provider):
    """Logits or dense labels, as they lie in a tensor. Its axes of length 1 are broadcast to `shape`."""

    def __init__(self, role: str, source: Source, shape: Shape, axis: int, as_stored: bool = False) -> None:
        """With `as_stored`, small unsigned integers go to the kernels unconverted, as probabilities."""
        super().__init__(role, source, shape, axis)
        self.is_converted = not (is_float(self.dtype) or (as_stored and self.dtype in (np.uint8, np.uint16)))
        self.copy_bytes = 8 * (self.is_converted or prod(source.shape) < prod(shape))

    def band_bytes(self, rows: int, tiling: Tiling) -> int:
        return box_bytes(self.source, rows * tiling.read) + rows * tiling.read * self.copy_bytes

    def holding(self, rows: int, tiling: Tiling, room: int) -> tuple[int, int]:
        # The last load stays in the usual slot.
        loads = (self.classes - 1) // tiling.read
        needed = loads * rows * tiling.read * (self.dtype.itemsize + self.copy_bytes)
        is_costly = self.source.remote or self.source.compressed
        return (loads, needed) if is_costly and needed <= room else (0, 0)

    def open(self, band: Band, tiling: Tiling) -> Tiles:
        return _StoredTiles(self, band, tiling)


class _StoredTiles(Tiles):
    def __init__(self, stored: Stored, band: Band, tiling: Tiling) -> None:
        super().__init__(stored.role, band, tiling, tiling.read)
        self.stored, self.counted_classes = stored, 0

    def load(self, class_range: "Span", slot: str) -> Array:
        band, box = self.band, self.band.classes_box(class_range)
        if is_new := class_range[1] > self.counted_classes:
            self.counted_classes = class_range[1]
        array = read_broadcast(self.stored.source, box, self.role, is_new, band.space, slot)
        if array.shape != (shape := extent(box)) or self.stored.is_converted:
            repeated = array.broadcast_to(shape) if on_device(array) else np.broadcast_to(array, shape)
            array = repeated.astype(band.math.real if self.stored.is_converted else array.dtype, order="C")
        return band.folded(array)


def read_broadcast(
    source: Source, box: Box, role: str, count: bool, space: Workspace, slot: str | None = None
) -> Array:
    """Reads a box without expanding the source's axes of length 1. Repeated values count as read once."""
    stored = tuple([(0, 1) if size == 1 else own for size, own in zip(source.shape, box, strict=True)])
    is_first = count and all(a == b for (a, _), (b, _) in zip(stored, box, strict=True))
    return space.read(source, stored, role, stored if is_first else None, slot)
