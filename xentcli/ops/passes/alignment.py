"""Refusals, before any work, of a mask or a top k that does not line up with the positions of the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import Array
from xentcli.engine.job import Passes
from xentcli.engine.plan import Grid, Grids
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.context import Context
from xentcli.ops.inputs.labels import continues
from xentcli.ops.rows.piece import Piece
from xentcli.ops.scores.top_k import TopKReference
from xentcli.stores.boxes import Box, extent, grown, moved, replaced

BLOCK_BYTES, ROW_BYTES = 8 << 20, 96


def check_alignment(pieces: Sequence[Piece], context: Context) -> Passes[None]:
    found: _Evidence | None = yield _AlignmentPass(pieces)
    labelling, target = pieces[0].labelling, pieces[0].target
    if found and found.empty_starts and not found.listed_starts:
        context.doubt(
            f"the first row of each sequence in {target.sources[0].name} is empty, as in a server's "
            "log-probabilities of a prompt, whose row i is about token i where logits are about token "
            "i + 1; move that row to the end of its sequence"
        )
    if found is None or labelling.mask is None:
        return
    if found.borders * 2 > found.neighbours:
        context.doubt(
            f"{found.borders / found.neighbours:.0%} of the non-zero neighbours in {labelling.mask.name} "
            "differ, and --shift scores no row across such a border; give a mask of 0 and 1, or number "
            "the sequences"
        )
    if found.steps and not found.fractions:
        context.doubt(
            f"{labelling.mask.name} holds floats that seem to number packed sequences, but only integers "
            "keep --shift from scoring across their borders; save it as integers"
        )
    # Left padding has the same mask as a prompt, but it is all one token.
    if len(found.hidden_labels) > 1 if labelling.labels else found.enclosed:
        context.doubt(
            f"{labelling.mask.name} seems to mark answers, not padding, and under --shift a row needs "
            "--mask at its own position and the next, which would drop each answer's first token; give "
            "it as --label-mask. If it numbers packed sequences, start at 1"
        )


class _Evidence(NamedTuple):
    # Pairs of adjacent non-zero values of the mask, and those of them that differ.
    neighbours: int = 0
    borders: int = 0
    # In a mask of floats: non-zero neighbours that differ, and values that are no whole numbers.
    steps: int = 0
    fractions: int = 0
    # Runs of 1 in the mask that have a 0 before them and after them, or all are one token long.
    enclosed: int = 0
    # Sequences whose top k lists nothing in its first row alone, and those where that row lists something.
    empty_starts: int = 0
    listed_starts: int = 0
    # Up to two of the different labels that the mask hides before it is set again.
    hidden_labels: Sequence[int] = ()


class _AlignmentPass(Pass):
    name = "checking alignment"

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces, rows = pieces, BLOCK_BYTES // (ROW_BYTES + pieces[0].target.row_bytes)
        self.grids = Grids(Grid(p.frame, grown((1,) * len(p.frame), p.frame, rows)) for p in pieces)
        self.input_bytes = self.progress_rows = sum(piece.rows for piece in pieces)
        sources = [source for piece in pieces for source in piece.row_sources]
        self.block_memory = BLOCK_BYTES + max(source.overhead for source in sources)

    def merge(self, earlier: _Evidence, later: _Evidence) -> _Evidence:
        counts = [a + b for a, b in zip(earlier[:-1], later[:-1], strict=True)]
        return _Evidence._make([*counts, sorted({*earlier.hidden_labels, *later.hidden_labels})[:2]])

    def compute(self, number: int, space: Workspace) -> _Evidence:
        which, block = self.grids.locate(number)
        piece = self.pieces[which]
        labelling, along = piece.labelling, piece.labelling.position_axis
        # With one more position, so that no pair of neighbours falls between two blocks.
        box = replaced(block, along, (block[along][0], min(block[along][1] + 1, piece.frame[along])))
        box = moved(box, piece.pairing.start)

        def flat(values: Array) -> Array:
            return np.moveaxis(to_host(values).reshape(extent(box)), along, -1).reshape(-1)

        positions = np.resize(labelling.positions(box), np.prod(extent(box)))
        # Whether each value is followed by the next of its sequence.
        goes_on = positions[1:] == positions[:-1] + 1
        found, mask = _Evidence(), np.ones(len(positions), bool)
        if labelling.mask:
            mask = flat(labelling.mask_values(labelling.mask, "mask", box, box, space))
        if labelling.mask and labelling.shift:
            labels = labelling.labels and flat(labelling.checked_labels(labelling.labels, box, box, space))
            found = _of_mask(mask, labels, goes_on)
        if isinstance(piece.target, TopKReference):
            found = _with_top_k(found, flat(_lists_any(piece, box, space)), mask != 0, positions, goes_on)
        return found


def _of_mask(mask: Array, labels: Array | None, goes_on: Array) -> _Evidence:
    is_set = mask != 0
    adjacent = goes_on & is_set[:-1] & is_set[1:]
    found = _Evidence(int(adjacent.sum()), int((adjacent & ~continues(mask[:-1], mask[1:])).sum()))
    if mask.dtype.kind == "f":
        steps, fractions = adjacent & (mask[:-1] != mask[1:]), mask != np.floor(mask)
        found = found._replace(steps=int(steps.sum()), fractions=int(fractions.sum()))
    # Runs of positions that are all set or all 0, within one sequence.
    starts = np.flatnonzero(np.append(True, ~goes_on | (is_set[1:] != is_set[:-1])))
    lengths = np.diff(starts, append=len(mask))
    has_next = np.append(goes_on[starts[1:] - 1], False)
    if labels is None:
        has_previous = np.append(False, has_next[:-1])
        enclosed = (mask[starts] == 1) & has_previous & (has_next | (lengths[is_set[starts]] == 1).all())
        return found._replace(enclosed=int(enclosed.sum()))
    masked = labels[np.repeat(has_next & ~is_set[starts], lengths) & (labels >= 0)]
    return found._replace(hidden_labels=np.unique(masked)[:2].tolist())


def _lists_any(piece: Piece, box: Box, space: Workspace) -> Array:
    assert isinstance(piece.target, TopKReference)
    return piece.target.entries(replaced(box, piece.axis, (0, piece.target.listed)), space)[2].any(piece.axis)


def _with_top_k(found: _Evidence, lists: Array, is_set: Array, positions: Array, goes_on: Array) -> _Evidence:
    is_start = is_set & ((positions == 0) | np.append(False, goes_on & ~is_set[:-1]))
    is_empty = is_start[:-1] & ~lists[:-1] & goes_on & lists[1:]
    return found._replace(empty_starts=int(is_empty.sum()), listed_starts=int((is_start & lists).sum()))
