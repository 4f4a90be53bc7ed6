"""The blocks of softmax, loss and compare: read, reduce, emit, write."""

from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

from xentcli.backends.protocol import RowMath, Rows, Tile, Totals, second_passes
from xentcli.dtypes import INT32, Array, broadcast, is_float
from xentcli.engine.plan import Grid, Grids
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.operation import BackendWork
from xentcli.ops.rows.inputs import RowInputs, read_dense
from xentcli.ops.rows.plan import RowPlan
from xentcli.ops.statistics.band import ProbabilityCheck, Statistics
from xentcli.ops.statistics.tally import Tally
from xentcli.stores.boxes import Box, Shape, cells, extent, index, moved, overlap, replaced, whole, without
from xentcli.stores.protocol import Sink, Source


class Piece(NamedTuple):
    """Rows that share their outputs: a whole job, or one part of a pattern."""

    shape: Shape
    axis: int
    # Where the sources' axis 0 has this piece's first row; sinks start at 0.
    start: int
    math: RowMath
    plan: RowPlan
    # By role: the logits, then dense labels or a candidate.
    wide: dict[str, Source]
    inputs: RowInputs
    # The softmax or gradient.
    wide_sink: Sink | None
    # A loss, KL or top-k values for each row, and an argmax or top-k classes.
    value_sink: Sink | None
    class_sink: Sink | None

    def sink_box(self, sink: Sink, rows: Box) -> Box:
        if len(sink.shape) < len(rows):
            return without(rows, self.axis)
        return replaced(rows, self.axis, (0, sink.shape[self.axis]))


class _Band:
    """The passes over one band's tiles."""

    def __init__(self, work: "RowWork", piece: Piece, box: Box, space: Workspace) -> None:
        self.backend, self.piece, self.box, self.space = work.backend, piece, box, space
        self.outer, self.inner = prod(extent(box[: piece.axis])), prod(extent(box[piece.axis + 1 :]))
        self.held: dict[tuple[int, int], Tile] = {}

    def _spans(self, step: int, within: tuple[int, int] | None = None) -> list[tuple[int, int]]:
        classes = (within or (0, self.piece.math.classes),)
        return [overlap(cell, classes)[0] for cell in cells(classes, (step,))]

    def _folded(self, array: Array) -> Array:
        return array.reshape(self.outer, -1, self.inner)

    def tile(self, span: tuple[int, int], first: bool) -> Tile:
        if span in self.held:
            return self.held[span]
        piece, arrays = self.piece, []
        box = moved(replaced(self.box, piece.axis, span), piece.start)
        for role, source in piece.wide.items():
            slot = f"{role} {span[0]}" if piece.plan.hold and first else role
            array = read_dense(source, box, role, first, self.space, slot)
            if array.shape != extent(box) or not is_float(array.dtype):
                dtype = array.dtype if is_float(array.dtype) else piece.math.real
                array = broadcast(array, extent(box)).astype(dtype, order="C")
            arrays.append(self._folded(array))
        tile = Tile(span[0], *(arrays[::-1] if piece.math.target == "reference" else arrays))
        if piece.plan.hold and first:
            self.held[span] = tile
        return tile

    def run(self, rows: Rows, top: Array | None, check: ProbabilityCheck | None) -> Totals:
        piece, sink, space = self.piece, self.piece.wide_sink, self.space
        spans = self._spans(piece.plan.width)
        if len(spans) == 1 and rows.top_logits is None:
            tile = self.tile(spans[0], True)
            if check:
                check.add(tile)
            if sink is None:
                return self.backend.whole(piece.math, rows, tile)
            with space.writing(sink, piece.sink_box(sink, self.box), "wide") as output:
                return self.backend.whole(piece.math, rows, tile._replace(output=self._folded(output)))

        state = self.backend.tiled(piece.math, rows)
        for span in spans:
            state.reduce(tile := self.tile(span, True))
            if check:
                check.add(tile)
            del tile
        if top is not None:
            state.emit(Tile(0, rows.top_logits, output=self._folded(top)))
        for span in spans if second_passes(piece.math, (), False) else ():
            state.emit(self.tile(span, False))
        for span in self._spans(piece.plan.span) if sink else ():
            assert sink is not None
            box = replaced(self.box, piece.axis, span)
            with space.writing(sink, box, "wide") as output:
                for part in self._spans(piece.plan.width, span):
                    target = self._folded(output)[:, part[0] - span[0] : part[1] - span[0]]
                    direct = target.flags.c_contiguous
                    emitted = target if direct else space.take("part", target.shape, target.dtype)
                    state.emit(self.tile(part, False)._replace(output=emitted))
                    if not direct:
                        target[...] = emitted
        return state.finish()


class RowWork(BackendWork):
    def __init__(self, context: Context, pieces: list[Piece], statistics: Statistics, top_k: int) -> None:
        super().__init__(context)
        self.pieces, self.statistics, self.top_k = pieces, statistics, top_k
        self.grids = Grids(Grid(replaced(p.shape, p.axis, 1), p.plan.block) for p in pieces)
        self.blocks, self.plan = self.grids.size, [(p.shape, p.plan.block) for p in pieces]
        self.block_memory = max((p.plan.memory for p in pieces if prod(p.shape)), default=0)
        self.input_bytes = sum(prod(p.shape) * s.dtype.itemsize for p in pieces for s in p.wide.values())

    def partial(self, stored: Any = None) -> Tally:
        return Tally() if stored is None else Tally.from_json(stored)

    def compute(self, number: int, space: Workspace) -> Tally:
        which, block = self.grids.locate(number)
        piece, tally = self.pieces[which], Tally()
        origin = whole(extent(block))
        with ExitStack() as written:
            # A chunked output is gathered over the block's bands and written once.
            gathered = {
                role: written.enter_context(space.writing(sink, piece.sink_box(sink, block), f"{role} block"))
                for role, sink in (("values", piece.value_sink), ("classes", piece.class_sink))
                if sink is not None and sink.chunks
            }
            for cell in cells(origin, piece.plan.band):
                spans = zip(overlap(cell, origin), block, strict=True)
                band = tuple([(start + a, start + b) for (a, b), (start, _) in spans])
                first = number == 0 and not any(start for start, _ in cell)
                tally = tally.plus(self._band(which, band, block, gathered, first, space))
        return tally

    def _band(
        self, which: int, box: Box, block: Box, gathered: dict[str, Array], first: bool, space: Workspace
    ) -> Tally:
        piece, statistics = self.pieces[which], self.statistics
        math, band = piece.math, _Band(self, piece, box, space)
        inputs = piece.inputs.read(moved(box, piece.start), space)
        rows, count = Rows(band.outer, band.inner, *inputs), (band.outer * band.inner,)
        with ExitStack() as written:

            def destination(role: str, sink: Sink | None) -> Array | None:
                if sink is None:
                    return None
                part = piece.sink_box(sink, box)
                if role not in gathered:
                    return written.enter_context(space.writing(sink, part, role))
                array = space.take(role, extent(part), sink.dtype)
                written.callback(gathered[role].__setitem__, index(part, piece.sink_box(sink, block)), array)
                return array

            values, classes = (
                destination("values", piece.value_sink),
                destination("classes", piece.class_sink),
            )
            if self.top_k:
                shape = (band.outer, self.top_k, band.inner)
                rows.top_logits = space.take("top logits", shape, math.real)
                rows.top_indices = (
                    space.take("top", shape, INT32) if classes is None else classes.reshape(shape)
                )
            elif math.target == "none":
                rows.columns = {} if classes is None else {"predicted": classes.reshape(count)}
            elif values is not None and values.dtype == math.real:
                rows.columns["value"] = values.reshape(count)
            elif values is not None or statistics.wanted:
                rows.columns["value"] = space.take("real values", count, math.real)
            if statistics.worst:
                rows.columns["predicted"] = space.take("predicted", count, INT32)
                if math.target == "reference":
                    rows.columns["reference_predicted"] = space.take("other", count, INT32)
            check = ProbabilityCheck(math) if first and not math.from_probs else None
            totals = band.run(rows, values if self.top_k else None, check)
            if values is not None and "value" in rows.columns and values.dtype != math.real:
                rounding = self.backend.update(
                    "assign", 1.0, math.real, None, rows.columns["value"], values.reshape(count)
                )
                totals = totals.plus(Totals(overflowed=rounding.overflowed))
            tally = statistics.of(rows, inputs, which, box, piece.shape, piece.axis)
        weighted = inputs.labels is not None and (
            piece.inputs.sample_weights or math.class_weights is not None
        )
        weight_sum = inputs.weight_sum(statistics.class_weights) if weighted else 0.0
        return tally._replace(
            totals=totals, weight_sum=weight_sum, like_probabilities=check.verdict() if check else 0
        )
