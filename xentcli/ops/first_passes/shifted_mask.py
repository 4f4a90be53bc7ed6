"""Warnings for masks that lose rows to --shift, which counts a row only if the mask is set at i and i + 1."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from xentcli.engine.plan import Grid, Grids, common_unit
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.operation import BackendWork
from xentcli.ops.rows.band import spans
from xentcli.ops.rows.labels import Labelling, continues
from xentcli.ops.rows.piece import Piece
from xentcli.ops.rows.procedure import FirstPass, Runner
from xentcli.ops.rows.work import RowWork
from xentcli.ops.wording import counted
from xentcli.stores.boxes import grown, moved, replaced

BLOCK_ELEMENTS = 1 << 18
BYTES_PER_ELEMENT = 32


class ShiftedMask(FirstPass):
    def __init__(self, name: str) -> None:
        self.name = name

    def run(self, work: RowWork, context: Context, runner: Runner) -> Mapping[str, Any]:
        found: _Counts = runner(_Counting(context, work.pieces))
        if found.borders * 2 > found.neighbours:
            context.warn(
                f"{found.borders / found.neighbours:.0%} of the non-zero neighbours in {self.name} differ, "
                "and --shift scores no row across such a border; give a mask of 0 and 1, or number the "
                "sequences"
            )
        elif found.emptied:
            context.warn(
                f"--shift left {counted(found.emptied, 'sequence')} of {self.name} empty, since a row needs "
                "the mask at its own position and the next; if it marks the answer's tokens, use --label-mask"
            )
        return {}


class _Counts(NamedTuple):
    # Pairs of adjacent non-zero values, and those of them that differ.
    neighbours: int = 0
    borders: int = 0
    # Sequences in which the mask marks a label, but no row counts.
    emptied: int = 0

    def plus(self, other: "_Counts") -> "_Counts":
        return _Counts(*(a + b for a, b in zip(self, other, strict=True)))

    def to_json(self) -> Any:
        return list(self)


def _grid(piece: Piece) -> Grid:
    """Each block has whole sequences."""
    frame, along = piece.frame, piece.labelling.position_axis
    unit = common_unit(frame, [replaced((1,) * len(frame), along, frame[along])])
    return Grid(frame, grown(unit, frame, BLOCK_ELEMENTS))


class _Counting(BackendWork):
    def __init__(self, context: Context, pieces: list[Piece]) -> None:
        super().__init__(context)
        self.labellings: list[tuple[Labelling, int]] = [(piece.labelling, piece.start) for piece in pieces]
        self.grids = Grids(map(_grid, pieces))
        self.blocks, self.input_bytes = self.grids.size, sum(piece.rows for piece in pieces)
        overhead = max(source.overhead for piece in pieces for source in piece.labelling.sources)
        self.block_memory = BLOCK_ELEMENTS * BYTES_PER_ELEMENT + overhead

    def partial(self, stored: Any = None) -> _Counts:
        return _Counts()

    def compute(self, number: int, space: Workspace) -> _Counts:
        which, block = self.grids.locate(number)
        labelling, start = self.labellings[which]
        assert labelling.mask is not None
        block, along = moved(block, start), labelling.position_axis
        neighbours = borders = 0
        marks_label = has_row = np.zeros((), bool)
        for first, last in spans((block[along][0], block[along][1] - 1), BLOCK_ELEMENTS):
            box = replaced(block, along, (first, last + 1))
            mask = np.moveaxis(labelling.values(labelling.mask, "mask", box, box, space), along, -1)
            here, following = mask[..., :-1], mask[..., 1:]
            adjacent, live = int(np.count_nonzero((here != 0) & (following != 0))), continues(here, following)
            neighbours, borders = neighbours + adjacent, borders + adjacent - int(np.count_nonzero(live))
            marks_label, has_row = marks_label | following.any(axis=-1), has_row | live.any(axis=-1)
        return _Counts(neighbours, borders, int(np.count_nonzero(marks_label & ~has_row)))
