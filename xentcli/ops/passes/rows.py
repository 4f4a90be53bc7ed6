"""The main pass of softmax, loss and compare: for each band, read its rows, call the kernels, and write."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from copy import copy
from math import prod
from typing import Any

from xentcli.backends.protocol import RowMath, Totals
from xentcli.backends.schema import COLUMNS
from xentcli.device_array import to_host
from xentcli.dtypes import INT32, Array, is_float
from xentcli.engine.job import Passes, Summary
from xentcli.engine.plan import Grid, Grids
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.kernels import score_band
from xentcli.ops.rows.memory import Demands
from xentcli.ops.rows.outputs import RowOutput, open_sinks
from xentcli.ops.rows.piece import Piece
from xentcli.ops.rows.plan import Cut, Planner
from xentcli.ops.statistics.statistic import Findings, Statistic, Statistics, Tally
from xentcli.stores.boxes import Box, Shape, extent, index


class RowPass(Pass):
    name = "rows"

    def __init__(
        self,
        context: Context,
        pieces: Sequence[Piece],
        math: RowMath,
        outputs: Mapping[str, RowOutput],
        statistics: Sequence[Statistic[Any]],
    ) -> None:
        """Opens those `outputs` whose options were given. The `statistics` report in their order."""
        self.pieces, self.math, self.backend = pieces, math, context.backend
        self.on_device, self.has_heads = context.has_device_arrays, bool(context.heads)
        for piece in pieces:
            open_sinks(piece, outputs, context)
        self.rows = sum([piece.rows for piece in pieces])
        for statistic in statistics:
            statistic.plan_outputs(pieces, context)
        self.plan(Demands(math, statistics, context.backend, context.budget, self.rows))

    def plan(self, demands: Demands) -> None:
        self.use(demands, [Planner(demands, piece, number).cut() for number, piece in enumerate(self.pieces)])

    def use(self, demands: Demands, cuts: list[Cut]) -> None:
        """Adopts a plan, which has one cut for each piece."""
        self.demands, self.cuts, self.statistics = demands, cuts, Statistics(demands.statistics)
        # For each piece, how many rows its blocks cover. Under --missing skip that may not be all.
        self.visited: list[int] = []
        self.block_memory = self.input_bytes = 0
        grids, chosen = [], list[Array]()
        for piece, cut in zip(self.pieces, cuts, strict=True):
            grids.append(Grid(piece.frame, cut.block))
            chosen.append(piece.coverage.blocks(cut.block) if piece.coverage else None)
            rows = piece.coverage.rows_in(chosen[-1], cut.block) if piece.coverage else piece.rows
            self.visited.append(rows)
            self.input_bytes += rows * sum([p.read_width * p.dtype.itemsize for p in piece.providers])
            self.block_memory = max(self.block_memory, cut.memory if piece.rows else 0)
        self.grids, self.progress_rows = Grids(grids, chosen), sum(self.visited) if self.has_heads else 0

    def use_block_shapes(self, shapes: list[Shape]) -> bool:
        cuts = [
            own if own.block == block else Planner(self.demands, piece, number, block).cut()
            for number, (piece, own, block) in enumerate(zip(self.pieces, self.cuts, shapes, strict=True))
        ]
        self.use(self.demands, cuts)
        return True

    def without_outputs(self, name: str, statistics: Sequence[Statistic[Any]]) -> "RowPass":
        """Returns a plain `RowPass` over the same blocks, which gathers those statistics instead."""
        other = object.__new__(RowPass)
        vars(other).update(vars(self))
        other.name, other.waits, other.pieces = name, False, list(map(copy, self.pieces))
        other.demands, other.statistics = self.demands._replace(statistics=statistics), Statistics(statistics)
        for piece in other.pieces:
            piece.wide, piece.narrow = None, ()
        return other

    def run_and_report(self, context: Context) -> Passes[Summary]:
        """Runs this pass, and returns the summary that its statistics report."""
        for piece in self.pieces:
            if piece.coverage:
                context.space.counts.update({f"missing {r}": n for r, n in piece.coverage.absent.items()})
                for sink in filter(None, [piece.wide, *(sink for _, sink in piece.narrow)]):
                    sink.clear()
        self.tally: Tally = (yield self) or {"totals": Totals()}
        totals, unvisited = self.tally["totals"], self.rows - sum(self.visited)
        totals = totals.plus(Totals(ignored=unvisited)) if unvisited else totals
        summary: Summary = {"rows": self.rows, "classes": self.math.classes}
        return self.statistics.report(
            Findings(self.pieces, self.math, self.rows, totals, self.tally, summary, context)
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
            for box in self.cuts[which].bands(block):
                if piece.coverage and piece.coverage.skips(box):
                    self.merge(tally, {"totals": Totals(ignored=prod(extent(box)))})
                    continue
                band = piece.read_band(which, box, self.math, self.backend, space)
                band.is_first, is_first = is_first, False
                self.merge(tally, self._do_band(band, block, gathered))
                space.absent.clear()
        for role in piece.coverage.parts if piece.coverage else ():
            # These are counted once for the whole input, since the chunks of skipped blocks are never met.
            del space.counts[f"missing {role}"]
        self.statistics.after_block(tally, which, block, space)
        return tally

    def _do_band(self, band: Band, block: Box, gathered: dict[int, Array]) -> Tally:
        piece, space = self.pieces[band.piece], band.space
        with ExitStack() as writes:
            for slot, (content, sink) in enumerate(piece.narrow):
                part = piece.sink_box(sink, band.box)
                if slot in gathered:
                    array = space.take(f"output {slot}", extent(part), sink.dtype)
                    place = index(part, piece.sink_box(sink, block))
                    writes.callback(gathered[slot].__setitem__, place, array)
                else:
                    array = writes.enter_context(space.writing(sink, part, f"output {slot}"))
                band.outputs.append((content, array))
            written = [(name, array.reshape(band.rows)) for name, array in band.outputs if name in COLUMNS]
            self._place_columns(band, written)
            for rival in piece.scored[1:]:
                _add_rival(band, rival.role)
            score_band(piece, band, self.cuts[band.piece].tiling, self.statistics)
            if band.totals.stray_labels:
                piece.labelling.check_labels(band.input_box, space)
            for name, array in written:
                if array is not band.columns[name]:
                    _convert(band, band.columns[name], array)
            return self.statistics.of(band)

    def _place_columns(self, band: Band, written: list[tuple[str, Array]]) -> None:
        """Kernels fill an output of their own dtype, or an unsigned one, directly. Others get a buffer."""
        dtypes = {"real": band.math.real, "int32": INT32}
        columns = {name: a for name, a in written if a.dtype.kind == "u"}
        columns |= {name: a for name, a in written if a.dtype == dtypes[COLUMNS[name].dtype]}
        wanted = {name for name, _ in written}.union(*[each.columns for each in self.statistics.named])
        for name in wanted - columns.keys():
            columns[name] = band.take(f"column {name}", (band.rows,), dtypes[COLUMNS[name].dtype])
        band.columns = columns


def _add_rival(band: Band, role: str) -> None:
    """Adds a copy of the band, with columns of its own, for one more candidate's results."""
    twin = copy(band)
    twin.rivals, twin.notes = (), dict(band.notes)
    twin.columns = {name: band.take(f"{role} {name}", a.shape, a.dtype) for name, a in band.columns.items()}
    band.rivals += (twin,)


def _convert(band: Band, column: Array, output: Array) -> None:
    if not is_float(output.dtype):
        output[...] = to_host(column).astype(output.dtype)
        return
    from xentcli.backends.terms import Terms

    counts = band.backend.update(Terms(column.dtype, [column], [1.0]), output)
    band.totals = band.totals.plus(Totals(overflowed=counts.overflowed))
