"""A piece: rows that share their outputs. That is all of a job's rows, or one part of a pattern."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from xentcli.backends import schema
from xentcli.backends.protocol import Backend, RowMath
from xentcli.engine.work import Workspace
from xentcli.ops.inputs.labels import Labelling
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.band import Band
from xentcli.stores.boxes import Box, extent, replaced, without
from xentcli.stores.protocol import Sink, Source

if TYPE_CHECKING:
    from xentcli.ops.rows.coverage import Coverage


class Target:
    """What logits are scored against. Sparse labels belong to `Labelling`, and need nothing here."""

    # The tensors that `read` reads, which have a few values for each row, and its memory for one row.
    sources: tuple[Source, ...] = ()
    row_bytes = 0
    # How many classes it lists for each row.
    listed = 0

    def __init__(self, kind: schema.TargetKind, provider: Provider | None = None) -> None:
        """`provider` gives the dense labels or the reference's logits that go with each tile."""
        self.kind, self.provider = kind, provider

    def read(self, band: Band) -> None:
        """Gives the band what the kernels need beside tiles, labels and weights."""


class Piece:
    """Rows that share their outputs. They begin at `pairing.start` in the inputs, and at 0 in the sinks."""

    # The sink of the softmax or gradient. Then those with a few values for each row, each with its content.
    wide: Sink | None = None
    narrow: Sequence[tuple[str, Sink]] = ()
    # The rows to compute under --missing skip; None for all.
    coverage: "Coverage | None" = None

    def __init__(
        self, pairing: Pairing, scored: Sequence[Provider], target: Target, labelling: Labelling
    ) -> None:
        """`scored` has the logits, then those of any further candidates. With several there are no sinks."""
        self.pairing, self.scored, self.target, self.labelling = pairing, scored, target, labelling
        self.logits, self.axis = scored[0], scored[0].axis
        # `providers` are all that give tiles. `models` leaves out dense labels.
        self.providers = [*scored, target.provider] if target.provider else scored
        self.models = self.providers if target.kind == "reference" else scored
        # The shape of its logits, and that with 1 on the class axis.
        self.shape = replaced(pairing.part.shape, self.axis, self.logits.classes)
        self.frame = replaced(self.shape, self.axis, 1)
        self.rows, self.is_strided = prod(self.frame), prod(self.frame[self.axis :]) > 1

    @property
    def lead(self) -> Source:
        """The input whose layout the outputs follow, and whose files name the rows."""
        return next(iter(self.pairing.sources.values()))

    @property
    def row_sources(self) -> list[Source]:
        """The inputs with a few values for each row."""
        return [*self.labelling.sources, *self.target.sources]

    def read_band(self, number: int, box: Box, math: RowMath, backend: Backend, space: Workspace) -> Band:
        """Reads everything for those rows except their tiles. `number` is this piece's index."""
        math = math._replace(strided=True) if self.is_strided else math
        band = Band(number, self.shape, self.axis, self.pairing.start, box, math, backend, space)
        band.labels, band.weights = self.labelling.read(band.input_box, space)
        self.target.read(band)
        if self.coverage and not (covered := self.coverage.covered(box)).all():
            band.ignore(~np.broadcast_to(covered, extent(box)).reshape(-1))
        return band

    def sink_box(self, sink: Sink, box: Box) -> Box:
        """Converts a box of rows to the sink's box for those rows."""
        if len(sink.shape) < len(box):
            return without(box, self.axis)
        return replaced(box, self.axis, (0, sink.shape[self.axis]))
