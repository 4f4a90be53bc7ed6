"""The main pass of softmax, loss and compare: for each band, read its rows, run the kernels, and write."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from xentcli.backends.protocol import RowMath, Rows, Totals
from xentcli.backends.schema import COLUMNS
from xentcli.device_array import to_host
from xentcli.dtypes import INT32, Array, is_float, narrow
from xentcli.engine.job import Passes, Summary
from xentcli.engine.plan import Budget, Grid, Grids
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.kernels import run_kernels
from xentcli.ops.rows.outputs import RowOutput, with_outputs
from xentcli.ops.rows.piece import TOP_CLASSES, TOP_VALUES, Piece
from xentcli.ops.rows.plan import Cut, RowPlanner
from xentcli.ops.statistics.statistic import Findings, Statistic, Statistics, Tally
from xentcli.stores.boxes import Box, Shape, cells, extent, index, overlap, replaced, whole


class RowPass(Pass):
    name = "rows"

    def __init__(
        self,
        context: Context,
        pieces: Sequence[Piece],
        math: RowMath,
        outputs: Mapping[str, RowOutput],
        statistics: Sequence[Statistic[Any]],
        top_k: int = 0,
    ) -> None:
        """Opens those of `outputs`, by option, that were asked for. `statistics` report in their order."""
        self.pieces = [with_outputs(piece, outputs, context) for piece in pieces]
        for statistic in statistics:
            statistic.plan_outputs(self.pieces, context)
        self.math, self.top_k, self.statistics = math, top_k, Statistics(statistics)
        self.backend, self.on_device = context.backend, context.has_device_arrays
        self.rows = sum(piece.rows for piece in self.pieces)
        self.has_heads = bool(context.heads)
        self.planner = RowPlanner(self.pieces, math, statistics, top_k, context.backend, context.budget)
        self._use([self.planner.cut(number) for number in range(len(self.pieces))])

    def _use(self, cuts: list[Cut]) -> None:
        self.cuts, planned = cuts, list(zip(self.pieces, cuts, strict=True))
        grids = [Grid(piece.frame, cut.block) for piece, cut in planned]
        self.grids = Grids(grids, [piece.blocks(cut.block) for piece, cut in planned])
        self.block_memory = max((cut.memory for piece, cut in planned if piece.rows), default=0)
        # By piece: the rows that lie in a block, which under --missing skip not all do.
        self.visited = [
            piece.coverage.rows_in(numbers, cut.block) if piece.coverage else piece.rows
            for (piece, cut), numbers in zip(planned, self.grids.chosen, strict=True)
        ]
        self.progress_rows = sum(self.visited) if self.has_heads else 0
        self.input_bytes = sum(
            rows * each.read_width * each.source.dtype.itemsize
            for piece, rows in zip(self.pieces, self.visited, strict=True)
            for each in piece.providers
        )

    def fix_bands(self, bands: list[Shape], added: Statistic[Any], own_bytes: int, shared_bytes: int) -> bool:
        """Makes each block one band of its piece's shape, if the outputs allow that, and adds the statistic.

        That takes `own_bytes` for each thread, and `shared_bytes` once.
        """
        (memory, threads), statistics = self.planner.budget, [*self.statistics.reporting, added]
        budget = Budget(max(1, memory - shared_bytes - threads * own_bytes), threads)
        planner = RowPlanner(self.pieces, self.math, statistics, self.top_k, self.backend, budget)
        cuts = [planner.cut_into(number, band) for number, band in enumerate(bands)]
        if [cut.block for cut in cuts] != bands:
            return False
        each = max(cut.memory for cut in cuts) + own_bytes
        workers = max(1, min(threads, (memory - shared_bytes) // each))
        self.statistics = Statistics(statistics)
        self._use([cut._replace(memory=each + shared_bytes // workers) for cut in cuts])
        return True

    def recut(self, cut: list[Shape]) -> bool:
        pairs = enumerate(zip(self.cuts, cut, strict=True))
        self._use([own if own.block == block else self.planner.cut(n, block) for n, (own, block) in pairs])
        return True

    def without_outputs(self, name: str, statistics: Sequence[Statistic[Any]]) -> "RowPass":
        """The same blocks, for the sake of other statistics."""
        other = copy(self)
        other.name, other.statistics, other.waits = name, Statistics(statistics), False
        other.pieces = [piece._replace(sinks=()) for piece in self.pieces]
        return other

    def reported(self, context: Context) -> Passes[Summary]:
        """This pass, and then what its statistics make of it."""
        for piece in self.pieces:
            if piece.coverage:
                context.space.counts.update({f"missing {r}": n for r, n in piece.coverage.absent.items()})
                for _, sink in piece.sinks:
                    sink.clear()
        tally: Tally = (yield self) or {"totals": Totals()}
        totals, unvisited = tally["totals"], self.rows - sum(self.visited)
        totals = totals.plus(Totals(ignored=unvisited)) if unvisited else totals
        summary: Summary = {"rows": self.rows, "classes": self.math.classes}
        return self.statistics.report(
            Findings(self.pieces, self.math, self.rows, totals, tally, summary, context)
        )

    def merge(self, earlier: Tally, later: Tally) -> Tally:
        return self.statistics.merge(earlier, later)

    def compute(self, number: int, space: Workspace) -> Tally:
        which, block = self.grids.locate(number)
        piece, is_first, tally = self.pieces[which], number == 0, Tally()
        # A GPU is waited for once at the end of the block, and not after each of its kernels.
        memory = self.backend.memory if self.on_device else None
        with memory.queued() if memory else nullcontext(), ExitStack() as writes:
            # A chunked output is gathered over the block's bands, and written once.
            gathered = {
                slot: writes.enter_context(space.writing(sink, piece.sink_box(sink, block), f"block {slot}"))
                for slot, (_, sink) in enumerate(piece.narrow)
                if sink.chunks
            }
            for box in _bands(block, self.cuts[which]):
                if piece.coverage and piece.coverage.skips(box):
                    self.merge(tally, self._skip_band(piece, box, block, gathered))
                    continue
                band, rows = piece.read_band(which, box, self.math, self.backend, space)
                band.is_first, is_first = is_first, False
                self.merge(tally, self._do_band(band, rows, block, gathered))
                space.absent.clear()
        for role in piece.coverage.parts if piece.coverage else ():
            # These are counted once for the whole input, since the chunks of skipped blocks are never met.
            del space.counts[f"missing {role}"]
        self.statistics.after_block(tally, which, block, space)
        return tally

    def _skip_band(self, piece: Piece, box: Box, block: Box, gathered: dict[int, Array]) -> Tally:
        for slot, array in gathered.items():
            sink = piece.narrow[slot][1]
            part = piece.sink_box(sink, box)
            array[index(part, piece.sink_box(sink, block))] = narrow(
                np.full(extent(part), sink.blank), sink.dtype
            )
        return {"totals": Totals(ignored=prod(extent(box)))}

    def _do_band(self, band: Band, rows: Rows, block: Box, gathered: dict[int, Array]) -> Tally:
        piece, space = self.pieces[band.piece], band.space
        with ExitStack() as writes:
            outputs = []
            for slot, (content, sink) in enumerate(piece.narrow):
                part = piece.sink_box(sink, band.box)
                if slot in gathered:
                    array = space.take(f"output {slot}", extent(part), sink.dtype)
                    writes.callback(
                        gathered[slot].__setitem__, index(part, piece.sink_box(sink, block)), array
                    )
                else:
                    array = writes.enter_context(space.writing(sink, part, f"output {slot}"))
                outputs.append((content, array))
            top_values = _place_top_k(self.top_k, band, rows, dict(outputs))
            columns = [(name, array.reshape(band.rows)) for name, array in outputs if name in COLUMNS]
            self._place_columns(band, rows, columns)
            each_rows = [rows, *(self._add_rival(band, rows, rival.role) for rival in piece.rivals)]
            run_kernels(piece, band, self.cuts[band.piece].tiling, each_rows, top_values, self.statistics)
            if band.totals.stray_labels:
                piece.labelling.check_labels(band.input_box, space)
            for name, array in columns:
                if array is not rows.columns[name]:
                    overflowed = self._convert(rows.columns[name], array)
                    band.totals = band.totals.plus(Totals(overflowed=overflowed))
            if (classes := dict(outputs).get(TOP_CLASSES)) is not None and classes.dtype != INT32:
                assert rows.top_indices is not None
                self._convert(rows.top_indices.reshape(classes.shape), classes)
            found = self.statistics.of(band)
            for content, array in outputs if piece.coverage else ():
                assert piece.coverage
                piece.coverage.blank(band, array, -np.inf if content == TOP_VALUES and band.math.log else 0.0)
            return found

    def _add_rival(self, band: Band, rows: Rows, role: str) -> Rows:
        """Gives the band a twin for one more input's results. Returns what the kernels need for that."""
        twin = copy(band)
        twin.rivals, twin.columns, twin.notes = (), dict(band.columns), {}
        band.rivals += (twin,)
        columns = {name: band.take(f"{role} {name}", a.shape, a.dtype) for name, a in rows.columns.items()}
        return replace(rows, columns=columns)

    def _place_columns(self, band: Band, rows: Rows, outputs: list[tuple[str, Array]]) -> None:
        """Kernels write a column straight into an output of its own dtype, and else into a buffer."""
        dtypes = {"real": band.math.real, "int32": INT32}
        rows.columns = {name: a for name, a in outputs if a.dtype == dtypes[COLUMNS[name].dtype]}
        # They also write classes in small unsigned types.
        rows.columns = {name: a for name, a in outputs if a.dtype.kind == "u"} | rows.columns
        wanted = {name for name, _ in outputs}.union(*(statistic.columns for statistic in self.statistics))
        for name in wanted - rows.columns.keys():
            rows.columns[name] = band.take(f"column {name}", (band.rows,), dtypes[COLUMNS[name].dtype])

    def _convert(self, column: Array, output: Array) -> float:
        """Returns how many values overflowed."""
        if not is_float(output.dtype):
            output[...] = to_host(column).astype(output.dtype)
            return 0
        from xentcli.backends.terms import Terms

        return self.backend.update(Terms(column.dtype, [column], [1.0]), output).overflowed


def _place_top_k(top_k: int, band: Band, rows: Rows, outputs: dict[str, Array]) -> Array | None:
    """Gives the kernels room for the top k. Returns the array for its values, if those are written."""
    if not top_k:
        return None
    shape = (band.outer, top_k, band.inner)
    rows.top_logits = band.take("top logits", shape, band.math.real)
    classes, values = outputs.get(TOP_CLASSES), outputs.get(TOP_VALUES)
    if classes is None or classes.dtype != INT32:
        classes = band.take("top classes", shape, INT32)
    rows.top_indices = classes.reshape(shape)
    return None if values is None else values.reshape(shape)


def _bands(block: Box, cut: Cut) -> Iterator[Box]:
    if cut.band == cut.block and not cut.file_starts:
        yield block
        return
    origin = whole(extent(block))
    for cell in cells(origin, cut.band):
        within = zip(overlap(cell, origin), block, strict=True)
        box = tuple([(start + a, start + b) for (a, b), (start, _) in within])
        first, last = box[0]
        ends = cut.file_starts[bisect_right(cut.file_starts, first) : bisect_left(cut.file_starts, last)]
        for span in pairwise([first, *ends, last]):
            yield replaced(box, 0, span)
