"""Refusals, before any work, of a mask or a top k that does not line up with the positions of the logits."""

from collections import Counter
from collections.abc import Sequence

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
from xentcli.stores.boxes import extent, grown, moved, replaced

BLOCK_BYTES, ROW_BYTES = 8 << 20, 96


def check_alignment(pieces: Sequence[Piece], context: Context) -> Passes[None]:
    found = Counter[str]((yield _AlignmentPass(pieces)))
    labelling, target = pieces[0].labelling, pieces[0].target
    if found["empty starts"] and not found["listed starts"]:
        context.doubt(
            f"the first row of each sequence in {target.sources[0].name} is empty, as in a server's "
            "log-probabilities of a prompt, whose row i is about token i where logits are about token "
            "i + 1; move that row to the end of its sequence"
        )
    if labelling.mask is None:
        return
    if (share := found["borders"] / max(1, found["neighbours"])) > 0.5:
        context.doubt(
            f"{share:.0%} of the non-zero neighbours in {labelling.mask.name} "
            "differ, and --shift scores no row across such a border; give a mask of 0 and 1, or number "
            "the sequences"
        )
    if found["steps"] and not found["fractions"]:
        context.doubt(
            f"{labelling.mask.name} holds floats that seem to number packed sequences, but only integers "
            "keep --shift from scoring across their borders; save it as integers"
        )
    # Left padding has the same mask as a prompt, but it is all one token.
    if found["enclosed"] or sum(key.startswith("hidden label") for key in found) > 1:
        context.doubt(
            f"{labelling.mask.name} seems to mark answers, not padding, and under --shift a row needs "
            "--mask at its own position and the next, which would drop each answer's first token; give "
            "it as --label-mask. If it numbers packed sequences, start at 1"
        )


class _AlignmentPass(Pass):
    """Counts the signs of misalignment that `check_alignment` judges."""

    name = "checking alignment"

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces, rows = pieces, BLOCK_BYTES // (ROW_BYTES + pieces[0].target.row_bytes)
        self.grids = Grids(Grid(p.frame, grown((1,) * len(p.frame), p.frame, rows)) for p in pieces)
        self.input_bytes = self.progress_rows = sum(piece.rows for piece in pieces)
        sources = [source for piece in pieces for source in piece.row_sources]
        self.block_memory = BLOCK_BYTES + max(source.overhead for source in sources)

    def compute(self, number: int, space: Workspace) -> dict[str, int]:
        which, block = self.grids.locate(number)
        piece = self.pieces[which]
        labelling, along = piece.labelling, piece.labelling.position_axis
        # One more position is read, so that no pair of neighbours falls between two blocks.
        box = labelling.with_next(moved(block, piece.pairing.start))

        def flat(values: Array) -> Array:
            return np.moveaxis(to_host(values).reshape(extent(box)), along, -1).reshape(-1)

        positions = np.resize(labelling.positions(box), np.prod(extent(box)))
        # Whether each value is followed by the next of its sequence.
        goes_on = positions[1:] == positions[:-1] + 1
        found: dict[str, Array] = {}
        mask = np.ones(len(positions), bool)
        if labelling.mask:
            mask = flat(labelling.mask_values(labelling.mask, "mask", box, box, space))
        if labelling.mask and labelling.shift:
            labels = labelling.labels and flat(labelling.checked_labels(labelling.labels, box, box, space))
            found = _signs_in_mask(mask, labels, goes_on)
        if isinstance(top_k := piece.target, TopKReference):
            lists = flat(
                top_k.entries(replaced(box, piece.axis, (0, top_k.listed)), space)[2].any(piece.axis)
            )
            is_start = (mask != 0) & ((positions == 0) | np.append(False, goes_on & (mask[:-1] == 0)))
            found["empty starts"] = is_start[:-1] & ~lists[:-1] & goes_on & lists[1:]
            found["listed starts"] = is_start & lists
        return {sign: int(np.count_nonzero(places)) for sign, places in found.items()}


def _signs_in_mask(mask: Array, labels: Array | None, goes_on: Array) -> dict[str, Array]:
    """Maps each sign of a mistaken mask to the places where it shows."""
    is_set = mask != 0
    neighbours = goes_on & is_set[:-1] & is_set[1:]
    found = {"neighbours": neighbours, "borders": neighbours & ~continues(mask[:-1], mask[1:])}
    if mask.dtype.kind == "f":
        found |= {"steps": neighbours & (mask[:-1] != mask[1:]), "fractions": mask != np.floor(mask)}
    # Split each sequence into segments in which the mask is all set or all 0.
    starts = np.flatnonzero(np.append(True, ~goes_on | (is_set[1:] != is_set[:-1])))
    lengths = np.diff(starts, append=len(mask))
    has_next = np.append(goes_on[starts[1:] - 1], False)
    if labels is None:
        # An answer has a 0 before it and after it, unless all answers are one token long.
        has_previous, are_tokens = np.append(False, has_next[:-1]), (lengths[is_set[starts]] == 1).all()
        return found | {"enclosed": (mask[starts] == 1) & has_previous & (has_next | are_tokens)}
    # The labels that the mask hides before it is set again. Two different ones rule out padding.
    hidden = labels[np.repeat(has_next & ~is_set[starts], lengths) & (labels >= 0)]
    return found | {f"hidden label {label}": np.True_ for label in np.unique(hidden)[:2]}
