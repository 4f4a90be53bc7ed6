"""The outputs that hold the gradient of a head's matrix and bias."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from xentcli.backends.protocol import RowMath, Totals
from xentcli.dtypes import FLOAT16, Array, narrow, widen
from xentcli.engine.job import Summary
from xentcli.engine.work import Workspace
from xentcli.errors import UsageError
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.provider import projection_of
from xentcli.ops.rows.band import Span, spans
from xentcli.ops.rows.outputs import whole_job_sink
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.statistics.totals import warn_of_rounding
from xentcli.options.rows import HEAD_GRADIENTS
from xentcli.stores.boxes import Shape, extent, index, overlap
from xentcli.stores.protocol import Sink

T = TypeVar("T")


class HeadOutputs(Statistic[None]):
    """Their sinks, and the writing of sums by class. Classes beyond --classes get 0."""

    weight: Sink | None = None
    bias: Sink | None = None

    def __init__(self, piece: Piece, context: Context) -> None:
        projection = projection_of(piece.logits)
        head, self.bias_factor = projection.shared.head, projection.bias_factor
        self.classes, self.features, self.transposed = head.classes, head.features, head.transposed
        self.dtype, self.tile_width = (
            context.output_dtype(projection.factors.real),
            projection.multiplier.width,
        )
        weight, bias = (context.results[name] is not None for name in HEAD_GRADIENTS)
        self.wanted, self.class_elements = (weight, bias), self.features if weight else 1

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        def opened(name: str, shape: Shape, axes: tuple[str, ...], chunks: Shape) -> Sink | None:
            if isinstance(place := context.results[name], str) and "*" in place:
                raise UsageError(
                    f"{place} is a pattern, but a head has one gradient for all files; drop the *"
                )
            return None if place is None else whole_job_sink(name, shape, self.dtype, axes, chunks, context)

        # A chunk divides a tile of the products, so that no two blocks need compute one tile.
        most = max(1, context.chunk_bytes // (self.features * self.dtype.itemsize))
        classes = max(
            each for each in range(1, min(most, self.tile_width) + 1) if self.tile_width % each == 0
        )
        self.weight = opened(
            "head_backprop",
            self._stored(self.classes, self.features),
            self._stored("class", "feature"),
            self._stored(classes, self.features),
        )
        self.bias = opened("head_bias_backprop", (self.classes,), ("class",), (self.classes,))
        # The classes that must be written together.
        self.unit = self.weight.chunks[self.transposed] if self.weight and self.weight.chunks else 1

    def report(self, value: None, findings: Findings) -> Summary:
        self.tally = findings.tally
        return {}

    def _stored(self, of_classes: T, of_features: T) -> tuple[T, T]:
        return (of_features, of_classes) if self.transposed else (of_classes, of_features)

    def write_weight(self, span: Span, parts: Iterable[tuple[Span, Array]], space: Workspace) -> Totals:
        """From the sums of some ranges of classes, which are in order and may reach beyond the span."""
        assert self.weight is not None
        box, counts = self._stored(span, (0, self.features)), Totals()
        output = Sink.buffer(self.weight, box, space, "head gradient")
        by_class, filled = output.T if self.transposed else output, span[0]
        for own, sums in parts:
            common = overlap((own,), (span,))
            if extent(common)[0] > 0:
                part = sums[index(common, (own,))]
                by_class[index(common, (span,))] = rounded = narrow(part, self.dtype)
                counts, filled = counts.plus(_losses(part, rounded)), common[0][1]
        by_class[filled - span[0] :] = np.zeros((), self.dtype)
        space.write(self.weight, box, output)
        return counts

    def write_all(self, weight: Array | None, bias: Array | None, math: RowMath, context: Context) -> None:
        """The sums of a small head, which are None if no row counted."""
        parts, rounding = [] if weight is None else [((0, len(weight)), weight)], Totals()
        step = -(-self.tile_width // self.unit) * self.unit
        for span in spans((0, self.classes), step) if self.weight else ():
            rounding = rounding.plus(self.write_weight(span, parts, context.space))
        self.finish(bias, rounding, math, context)

    def finish(self, bias: Array | None, rounding: Totals, math: RowMath, context: Context) -> None:
        """Once the matrix is written, with what rounding did to it."""
        if self.bias:
            values = np.zeros(self.classes)
            if bias is not None:
                values[: len(bias)] = bias * self.bias_factor
            context.space.write(self.bias, ((0, self.classes),), rounded := narrow(values, self.dtype))
            rounding = rounding.plus(_losses(values, rounded))
        warn_of_rounding(rounding, math, context)


def _losses(values: Array, rounded: Array) -> Totals:
    """What rounding has made infinite, or in float16 taken away."""
    if rounded.dtype == values.dtype:
        return Totals()
    kept, counted = widen(rounded, values.dtype), (values != 0) & (rounded.dtype == FLOAT16)
    return Totals(
        overflowed=int((np.isfinite(values) & np.isinf(kept)).sum()),
        nonzero=int(counted.sum()),
        rounded_away=int((counted & (kept == 0)).sum()),
    )
