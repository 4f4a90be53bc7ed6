"""A piece: rows that share their outputs. That is all of a job's rows, or one part of a pattern."""

from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xentcli.backends.protocol import Backend, RowMath, Rows
from xentcli.dtypes import Array
from xentcli.engine.work import Workspace
from xentcli.ops.inputs.labels import Labelling
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.band import Band
from xentcli.ops.scores.target import Target
from xentcli.stores.boxes import Box, Shape, extent, replaced, without
from xentcli.stores.protocol import Sink, Source

if TYPE_CHECKING:
    from xentcli.ops.rows.coverage import Coverage

# What an output may hold, if not a column. The first two are wide: they have a value for each class.
PROBABILITIES, GRADIENT, TOP_VALUES, TOP_CLASSES = "probabilities", "gradient", "top values", "top classes"
WIDE = (PROBABILITIES, GRADIENT)


class Piece(NamedTuple):
    """Its rows begin at `pairing.start` in the inputs, which it may share, and at 0 in its sinks."""

    pairing: Pairing
    logits: Provider
    # What the logits are scored against, and the labels, masks and weights that go with each row.
    target: Target
    labelling: Labelling
    # Each with what it holds: the name of a column, or one of the four above.
    sinks: tuple[tuple[str, Sink], ...] = ()
    # The rows to compute under --missing skip; None for all.
    coverage: "Coverage | None" = None
    # Further logits that are scored against the same target. With these it has no sinks.
    rivals: tuple[Provider, ...] = ()

    @property
    def axis(self) -> int:
        return self.logits.axis

    @property
    def shape(self) -> Shape:
        """Of its logits."""
        return replaced(self.pairing.part.shape, self.axis, self.logits.classes)

    @property
    def frame(self) -> Shape:
        """The shape with 1 on the class axis."""
        return replaced(self.pairing.part.shape, self.axis, 1)

    @property
    def rows(self) -> int:
        return prod(self.frame)

    @property
    def lead(self) -> Source:
        """The input whose layout the outputs follow, and whose files name the rows."""
        return next(iter(self.pairing.sources.values()))

    @property
    def scored(self) -> list[Provider]:
        return [self.logits, *self.rivals]

    @property
    def providers(self) -> list[Provider]:
        """All that give tiles."""
        other = self.target.provider
        return [self.logits, *self.rivals] if other is None else [self.logits, *self.rivals, other]

    @property
    def models(self) -> list[Provider]:
        """Those of them that give logits, and not labels."""
        return self.providers if self.target.kind == "reference" else self.scored

    @property
    def wide_content(self) -> str | None:
        return next((content for content, _ in self.sinks if content in WIDE), None)

    @property
    def wide_sink(self) -> Sink | None:
        return next((sink for content, sink in self.sinks if content in WIDE), None)

    @property
    def narrow(self) -> list[tuple[str, Sink]]:
        return [(content, sink) for content, sink in self.sinks if content not in WIDE]

    def own_math(self, math: RowMath) -> RowMath:
        """The job's constants, with what depends on this piece's shape."""
        strided = prod(self.pairing.part.shape[self.axis + 1 :]) > 1
        return math if math.strided == strided else math._replace(strided=strided)

    def read_band(
        self, number: int, box: Box, math: RowMath, backend: Backend, space: Workspace
    ) -> tuple[Band, Rows]:
        """Reads all that goes with those rows, but for their tiles. `number` is the piece's own."""
        start = self.pairing.start
        band = Band(number, self.shape, self.axis, start, box, self.own_math(math), backend, space)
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
