"""The sum of all rows' weights, by which the gradient of a mean is divided.

Its blocks depend on the inputs' layout alone, so the total is the same bits under any budget.
"""

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.engine.plan import Grid, Grids, common_unit
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.logits.provider import read_broadcast
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.totals import weight_of
from xentcli.stores.boxes import extent, grown, replaced
from xentcli.stores.protocol import Source

BLOCK_ELEMENTS = 1 << 18
BYTES_PER_ELEMENT = 64


def _dense_labels(piece: Piece) -> Source | None:
    return piece.target.provider.source if piece.target.provider and piece.target.kind == "dense" else None


def _grid(piece: Piece) -> Grid:
    dense, sources = _dense_labels(piece), piece.row_sources
    if not dense and sources and all(source.on_device for source in sources):
        # As in the main pass, a device is fastest on all rows at once.
        return Grid(piece.frame, common_unit(piece.frame, [piece.frame]))
    shape = piece.shape if dense else piece.frame
    unit = common_unit(shape, [dense.chunks if dense and dense.shape == shape else None])
    # A target's own tensors have several values for each row.
    elements = BLOCK_ELEMENTS * BYTES_PER_ELEMENT // (BYTES_PER_ELEMENT + piece.target.row_bytes)
    return Grid(shape, grown(unit, shape, elements, bool(dense and dense.fortran)))


def _blocks(piece: Piece, grid: Grid) -> Array | None:
    """Returns the numbers of the blocks with rows that --missing skip keeps, or None for all blocks."""
    has_whole_rows = grid.step[piece.axis] >= grid.shape[piece.axis]
    return piece.coverage.blocks(grid.step) if piece.coverage and has_whole_rows else None


class TotalWeight(Pass):
    name = "summing weights"

    def __init__(self, main: RowPass, class_weights: Array | None) -> None:
        self.pieces, self.math, self.backend = main.pieces, main.math, main.backend
        self.class_weights, grids = class_weights, [_grid(piece) for piece in self.pieces]
        self.grids = Grids(grids, map(_blocks, self.pieces, grids))
        self.input_bytes, self.progress_rows = self.grids.size * BLOCK_ELEMENTS * 8, main.rows
        self.block_memory = max(main.block_memory, BLOCK_ELEMENTS * BYTES_PER_ELEMENT)

    @np.errstate(all="ignore")
    def compute(self, number: int, space: Workspace) -> float:
        which, box = self.grids.locate(number)
        piece = self.pieces[which]
        axis, dense = piece.axis, _dense_labels(piece)
        band = piece.read_band(which, replaced(box, axis, (0, 1)), self.math, self.backend, space)
        if dense is None:
            if self.class_weights is not None:
                # The labels index the class weights here, before the kernels could refuse a bad one.
                piece.labelling.check_labels(band.input_box, space)
            return weight_of(band, self.class_weights)
        labels = to_host(read_broadcast(dense, band.classes_box(box[axis]), "labels", False, space))
        weights = 1.0 if self.class_weights is None else self.class_weights[slice(*box[axis])]
        sums = np.expand_dims((widen(np.moveaxis(labels, axis, -1), FLOAT64) * weights).sum(axis=-1), axis)
        sums = np.broadcast_to(sums, extent(band.box)).reshape(-1)
        if band.weights is not None:
            sums = (sums * to_host(band.weights))[band.live]
        return float(sums.sum())
