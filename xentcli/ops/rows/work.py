"""The blocks of a row job: for each band, read what goes with its rows, run the kernels, and write."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any

import numpy as np

from xentcli.backends.protocol import Rows, Totals
from xentcli.backends.schema import COLUMNS
from xentcli.dtypes import INT32, Array, is_float, narrow
from xentcli.engine.plan import Grid, Grids
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.operation import BackendWork
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.kernels import run_kernels
from xentcli.ops.rows.outputs import TOP_CLASSES, TOP_VALUES
from xentcli.ops.rows.piece import Cut, Piece
from xentcli.ops.rows.statistic import Statistic, Tally
from xentcli.placement import to_host
from xentcli.stores.boxes import Box, cells, extent, index, overlap, whole


class RowWork(BackendWork):
    def __init__(
        self, context: Context, pieces: list[Piece], cuts: list[Cut], statistics: Sequence[Statistic[Any]]
    ) -> None:
        super().__init__(context)
        self.pieces, self.cuts = pieces, cuts
        self.statistics = [statistic for statistic in statistics if statistic.name]
        self.plan = [(piece.shape, cut.block) for piece, cut in zip(pieces, cuts, strict=True)]
        grids = [Grid(piece.frame, cut.block) for piece, cut in zip(pieces, cuts, strict=True)]
        self.grids = Grids(grids, [piece.blocks(cut.block) for piece, cut in zip(pieces, cuts, strict=True)])
        # By piece: the rows in those blocks.
        self.visited = [
            piece.coverage.rows_in(numbers, cut.block) if piece.coverage else piece.rows
            for piece, cut, numbers in zip(pieces, cuts, self.grids.chosen, strict=True)
        ]
        self.blocks = self.grids.size
        self.block_memory = max((c.memory for p, c in zip(pieces, cuts, strict=True) if p.rows), default=0)
        self.input_bytes = sum(
            rows * each.read_width * each.source.dtype.itemsize
            for piece, rows in zip(pieces, self.visited, strict=True)
            for each in piece.providers
        )

    def partial(self, stored: Any = None) -> Tally:
        if stored is None:
            return Tally(Totals(), dict.fromkeys(statistic.name for statistic in self.statistics))
        return Tally.from_json(stored, self.statistics, self.pieces[0].math)

    def unvisited(self, counts: Counter[str]) -> Totals:
        """The rows that are in no block, which count as ignored. Adds their absent chunks to `counts`."""
        absent = sum((piece.coverage.absent for piece in self.pieces if piece.coverage), Counter[str]())
        counts |= Counter({f"missing {role}": count for role, count in absent.items()})
        return Totals(ignored=sum(piece.rows for piece in self.pieces) - sum(self.visited))

    def compute(self, number: int, space: Workspace) -> Tally:
        which, block = self.grids.locate(number)
        piece, tally, origin = self.pieces[which], None, whole(extent(block))
        is_first = number == 0
        with ExitStack() as writes:
            # A chunked output is gathered over the block's bands, and written once.
            gathered = {
                slot: writes.enter_context(space.writing(sink, piece.sink_box(sink, block), f"block {slot}"))
                for slot, (_, sink) in enumerate(piece.narrow)
                if sink.chunks
            }
            for cell in cells(origin, self.cuts[which].band):
                within = zip(overlap(cell, origin), block, strict=True)
                box = tuple([(start + a, start + b) for (a, b), (start, _) in within])
                if piece.coverage and piece.coverage.skips(box):
                    found = self._skip_band(piece, box, block, gathered)
                else:
                    band, rows = piece.read_band(which, box, self.backend, space)
                    band.is_first, is_first = is_first, False
                    found = self._do_band(band, rows, block, gathered)
                    space.absent.clear()
                tally = found if tally is None else tally.plus(found)
        assert tally is not None
        values = {s.name: s.after_block(tally.values[s.name], which, block, space) for s in self.statistics}
        return Tally(tally.totals, values)

    def _skip_band(self, piece: Piece, box: Box, block: Box, gathered: dict[int, Array]) -> Tally:
        for slot, array in gathered.items():
            sink = piece.narrow[slot][1]
            part = piece.sink_box(sink, box)
            array[index(part, piece.sink_box(sink, block))] = narrow(
                np.full(extent(part), sink.blank), sink.dtype
            )
        return self.partial()._replace(totals=Totals(ignored=prod(extent(box))))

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
            top_values = _place_top_k(piece, band, rows, dict(outputs))
            columns = [(name, array.reshape(band.rows)) for name, array in outputs if name in COLUMNS]
            self._place_columns(band, rows, columns)
            totals = run_kernels(piece, band, self.cuts[band.piece].tiling, rows, top_values, self.statistics)
            if totals.stray_labels:
                piece.labelling.check_labels(band.input_box, space)
            for name, array in columns:
                if array is not rows.columns[name]:
                    totals = totals.plus(Totals(overflowed=self._convert(rows.columns[name], array)))
            if (classes := dict(outputs).get(TOP_CLASSES)) is not None and classes.dtype != INT32:
                assert rows.top_indices is not None
                self._convert(rows.top_indices.reshape(classes.shape), classes)
            band.columns |= rows.columns
            band.totals = totals
            found = Tally(totals, {statistic.name: statistic.of(band) for statistic in self.statistics})
            for content, array in outputs:
                if piece.coverage:
                    piece.coverage.blank(
                        band, array, -np.inf if content == TOP_VALUES and band.math.log else 0.0
                    )
            return found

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


def _place_top_k(piece: Piece, band: Band, rows: Rows, outputs: dict[str, Array]) -> Array | None:
    """Gives the kernels room for the top k. Returns the array for its values, if those are written."""
    if not piece.top_k:
        return None
    shape = (band.outer, piece.top_k, band.inner)
    rows.top_logits = band.take("top logits", shape, band.math.real)
    classes, values = outputs.get(TOP_CLASSES), outputs.get(TOP_VALUES)
    if classes is None or classes.dtype != INT32:
        classes = band.take("top classes", shape, INT32)
    rows.top_indices = classes.reshape(shape)
    return None if values is None else values.reshape(shape)
