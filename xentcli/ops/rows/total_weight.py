"""The pass over labels and weights that a mean's gradient needs first.

Its blocks depend on the inputs' layout alone, so the total is the same bits under any budget.
"""

from typing import Any

import numpy as np

from xentcli.dtypes import FLOAT64, Array, to_host, widen
from xentcli.engine.plan import Grid, Grids, common_unit
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.operation import BackendWork
from xentcli.ops.rows.inputs import read_dense
from xentcli.ops.rows.work import Piece, RowWork
from xentcli.ops.statistics.tally import Tally
from xentcli.stores.boxes import extent, grown, moved, replaced

BLOCK_ELEMENTS = 1 << 18
BYTES_PER_ELEMENT = 64


def _grid(piece: Piece) -> Grid:
    dense = piece.wide.get("labels")
    shape = piece.shape if dense else replaced(piece.shape, piece.axis, 1)
    unit = common_unit(shape, [dense.chunks if dense and dense.shape == shape else None])
    return Grid(shape, grown(unit, shape, BLOCK_ELEMENTS, bool(dense and dense.fortran)))


class TotalWeight(BackendWork):
    def __init__(self, context: Context, work: RowWork, class_weights: Array | None) -> None:
        super().__init__(context)
        self.pieces, self.class_weights, self.inline = work.pieces, class_weights, work.inline
        self.grids = Grids(map(_grid, self.pieces))
        self.blocks, self.input_bytes = self.grids.size, self.grids.size * BLOCK_ELEMENTS * 8
        self.block_memory = max(work.block_memory, BLOCK_ELEMENTS * BYTES_PER_ELEMENT)

    def partial(self, stored: Any = None) -> Tally:
        return Tally() if stored is None else Tally.from_json(stored)

    @np.errstate(all="ignore")
    def compute(self, number: int, space: Workspace) -> Tally:
        which, box = self.grids.locate(number)
        piece = self.pieces[which]
        box, axis = moved(box, piece.start), piece.axis
        band = piece.inputs.read(rows := replaced(box, axis, (0, 1)), space)
        if "labels" not in piece.wide:
            return Tally(weight_sum=band.weight_sum(self.class_weights))
        labels = np.moveaxis(to_host(read_dense(piece.wide["labels"], box, "labels", False, space)), axis, -1)
        weights = 1.0 if self.class_weights is None else self.class_weights[slice(*box[axis])]
        sums = np.expand_dims((widen(labels, FLOAT64) * weights).sum(axis=-1), axis)
        sums = np.broadcast_to(sums, extent(rows)).reshape(-1)
        if band.weights is not None:
            sums = (sums * to_host(band.weights))[band.live()]
        return Tally(weight_sum=float(sums.sum()))
