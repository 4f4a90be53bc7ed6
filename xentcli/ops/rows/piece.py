"""A piece: rows that share their outputs. That is all of a job's rows, or one part of a pattern."""

from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xentcli.backends.protocol import Backend, RowMath, Rows
from xentcli.dtypes import Array
from xentcli.engine.work import Workspace
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.labels import Labelling
from xentcli.ops.rows.outputs import WIDE
from xentcli.ops.rows.providers import Provider, Tiling
from xentcli.ops.rows.targets import Target
from xentcli.stores.boxes import Box, Shape, extent, replaced, without
from xentcli.stores.protocol import Sink, Source

if TYPE_CHECKING:
    from xentcli.ops.rows.coverage import Coverage


class Cut(NamedTuple):
    """How a piece is cut up. `block` and `band` have 1 on the class axis."""

    block: Shape
    band: Shape
    tiling: Tiling
    # What one thread needs, in bytes.
    memory: int


class Piece(NamedTuple):
    # Of its logits.
    shape: Shape
    axis: int
    # The leading input, and where along the inputs' axis 0 the piece starts. Its sinks start at 0.
    lead: Source
    start: int
    math: RowMath
    # The logits, and then the target's tiles if it has any.
    providers: list[Provider]
    target: Target
    labelling: Labelling
    # Each with what it holds, as `RowOutput.content` says.
    sinks: list[tuple[str, Sink]]
    # Only a softmax has a top k.
    top_k: int
    # The rows to compute under --missing skip; None for all.
    coverage: "Coverage | None" = None

    @property
    def rows(self) -> int:
        return prod(without(self.shape, self.axis))

    @property
    def frame(self) -> Shape:
        """The shape with 1 on the class axis."""
        return replaced(self.shape, self.axis, 1)

    @property
    def wide_content(self) -> str | None:
        return next((content for content, _ in self.sinks if content in WIDE), None)

    @property
    def wide_sink(self) -> Sink | None:
        return next((sink for content, sink in self.sinks if content in WIDE), None)

    @property
    def narrow(self) -> list[tuple[str, Sink]]:
        return [(content, sink) for content, sink in self.sinks if content not in WIDE]

    def read_band(self, number: int, box: Box, backend: Backend, space: Workspace) -> tuple[Band, Rows]:
        """Reads all that goes with those rows, but for their tiles. `number` is the piece's own."""
        band = Band(number, self.shape, self.axis, self.start, box, self.math, backend, space)
        band.labels, band.weights = self.labelling.read(band.input_box, space)
        rows = Rows(band.outer, band.inner)
        self.target.read(band, rows)
        if self.coverage and not (covered := self.coverage.covered(box)).all():
            band.ignore(~np.broadcast_to(covered, extent(box)).reshape(-1))
        rows.labels, rows.weights = band.labels, band.weights
        return band, rows

    def blocks(self, step: Shape) -> Array | None:
        """The numbers of the blocks of that shape that need doing; None if all do."""
        return self.coverage and self.coverage.blocks(step)

    def sink_box(self, sink: Sink, rows: Box) -> Box:
        """All that a sink holds of those rows."""
        if len(sink.shape) < len(rows):
            return without(rows, self.axis)
        return replaced(rows, self.axis, (0, sink.shape[self.axis]))
