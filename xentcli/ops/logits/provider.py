"""Where tiles come from. A stored tensor is one provider; hidden states times a head is another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.device_array import on_device
from xentcli.dtypes import Array, DType, is_float
from xentcli.engine import plan
from xentcli.engine.work import Workspace
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.stores.boxes import Box, Shape, extent, replaced
from xentcli.stores.protocol import Sink, Source

# As `Statistic.see_gradient`.
GradientViewers: TypeAlias = Sequence[Callable[[Band, Span, Any], None]]


class Tiling(NamedTuple):
    """How a band's classes are cut, and what will be asked of its tiles."""

    # Classes in a tile.
    width: int
    # Classes of the wide output that are written at a time.
    written: int
    # If every tile is asked for a second time: by role, the memory in which to hold tiles until then.
    holding: Mapping[str, int] = {}


class Tiles(ABC):
    """One band's tiles of one provider. Each is `(outer, width, inner)`, on the host or on the device."""

    # What became of a gradient that the provider rounded itself.
    totals: Totals | None = None

    def __init__(self, band: Band, tiling: Tiling) -> None:
        self.band, self.tiling = band, tiling

    def close(self) -> None:  # noqa: B027
        """The band is done, or has failed."""

    @abstractmethod
    def get(self, span: Span, first_time: bool) -> Array:
        """The tile is good until the next is asked for. Some jobs ask for each tile a second time."""

    def gradient_tiles(self, sink: Sink | None, viewers: GradientViewers) -> Iterator[tuple[Span, Array]]:
        """Tiles for the caller to fill with the gradient of the logits, from which `sink` is written.

        Only a head has products to show to `viewers`.
        """
        assert sink is not None and not viewers
        return output_tiles(self.band, self.tiling, sink)


class Provider(ABC):
    """A plain picklable value that stands for a tensor with a value for each row and class."""

    # The name of the input, as in "reference", and the tensor that is read row by row.
    role: str
    source: Source
    # Of the values that it provides.
    shape: Shape
    axis: int
    dtype: DType
    # None leaves the width of a tile to the planner, which follows the layout of the sources.
    tile_width: int | None = None
    # Memory that all threads share.
    shared_bytes = 0

    @property
    def classes(self) -> int:
        return self.shape[self.axis]

    @property
    def padded_classes(self) -> int:
        """How many there are without --classes."""
        return self.source.shape[self.axis]

    @property
    def read_width(self) -> int:
        """How many of the source's values a row takes, which is also the width of its gradient."""
        return self.classes

    def band_rows(self, shown_twice: bool) -> tuple[int, int] | None:
        """The rows of a band below which fewer threads do better, and those for full speed; or no wish."""
        return None

    @abstractmethod
    def band_bytes(self, rows: int, width: int) -> int:
        """The host memory that it takes to give tiles of that size."""

    def gradient_bytes(self, rows: int, tiling: Tiling, sink: Sink) -> int:
        """The host memory of `Tiles.gradient_tiles`."""
        return output_bytes(rows, tiling, sink)

    @abstractmethod
    def holding_bytes(self, rows: int, width: int, room: int) -> int:
        """How much of that room it takes to keep a band's tiles for a second pass."""

    @abstractmethod
    def open(self, band: Band, tiling: Tiling) -> Tiles: ...


class Stored(Provider):
    """Logits or dense labels, as they lie in a tensor. Its axes of length 1 are broadcast to `shape`."""

    def __init__(self, role: str, source: Source, shape: Shape, axis: int, as_stored: bool = False) -> None:
        """With `as_stored`, small unsigned integers go to the kernels unconverted, as probabilities."""
        self.role, self.source, self.shape, self.axis, self.dtype = role, source, shape, axis, source.dtype
        self.is_converted = not (is_float(self.dtype) or (as_stored and self.dtype in (np.uint8, np.uint16)))
        self.is_copied = self.is_converted or prod(source.shape) < prod(shape)

    def band_bytes(self, rows: int, width: int) -> int:
        return plan.box_bytes(self.source, rows * width) + rows * width * 8 * self.is_copied

    def holding_bytes(self, rows: int, width: int, room: int) -> int:
        is_costly = self.source.remote or self.source.compressed
        needed = rows * (self.classes - width) * (self.dtype.itemsize + 8 * self.is_copied)
        return needed if is_costly and needed <= room else 0

    def open(self, band: Band, tiling: Tiling) -> Tiles:
        return _StoredTiles(self, band, tiling)


class _StoredTiles(Tiles):
    def __init__(self, stored: Stored, band: Band, tiling: Tiling) -> None:
        super().__init__(band, tiling)
        self.stored = stored
        self.keeps = bool(tiling.holding.get(stored.role))
        self.kept: dict[Span, Array] = {}

    def get(self, span: Span, first_time: bool) -> Array:
        if span in self.kept:
            return self.kept[span]
        band, role, box = self.band, self.stored.role, self.band.classes_box(span)
        keep = self.keeps and first_time
        slot = f"{role} {span[0]}" if keep else role
        array = read_broadcast(self.stored.source, box, role, first_time, band.space, slot)
        if array.shape != extent(box) or self.stored.is_converted:
            dtype = band.math.real if self.stored.is_converted else array.dtype
            shape = extent(box)
            repeated = array.broadcast_to(shape) if on_device(array) else np.broadcast_to(array, shape)
            array = repeated.astype(dtype, order="C")
        tile = band.folded(array)
        if keep:
            self.kept[span] = tile
        return tile


def read_broadcast(
    source: Source, box: Box, role: str, count: bool, space: Workspace, slot: str | None = None
) -> Array:
    """The source's axes of length 1 keep that length. Their values count as read only the first time."""
    stored = tuple([(0, 1) if size == 1 else span for size, span in zip(source.shape, box, strict=True)])
    is_first = count and all(a == b for (a, _), (b, _) in zip(stored, box, strict=True))
    return space.read(source, stored, role, stored if is_first else None, slot)


def output_tiles(band: Band, tiling: Tiling, sink: Sink) -> Iterator[tuple[Span, Array]]:
    """Tiles for the caller to fill, in order, of an output with a value for each class."""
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


def output_bytes(rows: int, tiling: Tiling, sink: Sink) -> int:
    part = rows * tiling.width * sink.dtype.itemsize * (tiling.written != tiling.width)
    return plan.box_bytes(sink, rows * tiling.written) + part
