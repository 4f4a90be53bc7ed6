"""The head's gradient as a sum over rows, in an order that no budget can change.

Rows are summed in *runs*: bands whose shape follows from the inputs alone. The runs are added in order.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.products.protocol import BandProducts
from xentcli.backends.protocol import Backend
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array
from xentcli.engine.plan import common_unit
from xentcli.ops.logits.heads.provider import Projection, projection_of
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, Span
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import Shape, grown, replaced

# The features of a small head's run stay in the last cache from the first product to the second.
RUN_ELEMENTS, MOST_RUN_ROWS = 1 << 21, 1 << 14
# A run may be this many times as long, to hold whole chunks of the hidden states.
MOST_STRETCHING = 4
# Copies of a block's result that each thread may have: one in hand, and those that wait to be merged.
LEAD = 2


class HeadGradient(NamedTuple):
    """By the matrix, as `(classes, features)` however it is stored, and by the bias. None if unwanted."""

    weight: Array | None
    bias: Array | None


def zero_sums(
    projection: Projection, span: Span, wanted: tuple[bool, bool], backend: Backend
) -> HeadGradient:
    """For `BandProducts.add_head_gradient`."""
    width, dtype = span[1] - span[0], projection.multiplier.dtype
    shapes = zip([(width, projection.factors.features), (width,)], wanted, strict=True)
    return HeadGradient(
        *(backend.place(np.zeros(shape, dtype)) if is_wanted else None for shape, is_wanted in shapes)
    )


class HeadSums(Statistic[HeadGradient]):
    """The gradient of a small head, in float64. Each block must be one run, as `sum_head_gradient` plans."""

    name = "head gradient"
    sees_gradient = True

    def __init__(self, projection: Projection, wanted: tuple[bool, bool]) -> None:
        self.projection, self.wanted = projection, wanted

    def see_gradient(self, band: Band, span: Span, products: BandProducts) -> None:
        sums = zero_sums(self.projection, span, self.wanted, band.backend)
        products.add_head_gradient(span, *sums)
        band.notes.setdefault(self.name, []).append(sums)

    def of(self, band: Band) -> HeadGradient | None:
        if not (tiles := band.notes.pop(self.name, None)):
            return None
        return HeadGradient(
            *(
                np.concatenate([to_host(part) for part in parts], dtype=FLOAT64) if is_wanted else None
                for parts, is_wanted in zip(zip(*tiles, strict=True), self.wanted, strict=True)
            )
        )


def _run(piece: Piece) -> Shape:
    projection, chunks = projection_of(piece.logits), piece.logits.source.chunks
    fitting = RUN_ELEMENTS // max(projection.factors.features, projection.factors.classes)
    rows = max(projection.multiplier.summed_rows, min(MOST_RUN_ROWS, fitting))
    unit = common_unit(piece.frame, [chunks and replaced(chunks, piece.axis, 1)])
    return grown(unit if prod(unit) <= rows * MOST_STRETCHING else (1,) * len(unit), piece.frame, rows)


def sum_head_gradient(rows: RowPass, wanted: Sequence[bool] = (True, True)) -> bool:
    """Adds `HeadSums` to the pass, for the matrix and the bias as they are wanted.

    False, with the pass unchanged, if its outputs need other blocks than the runs.
    """
    projection, (weight, bias) = projection_of(rows.pieces[0].logits), wanted
    size = projection.factors.classes * (projection.factors.features * weight + bias) * FLOAT64.itemsize
    sums = HeadSums(projection, (weight, bias))
    # Beside the merged sums, a checkpoint takes a compressed and an encoded copy of them.
    is_fixed = rows.fix_bands(list(map(_run, rows.pieces)), sums, (LEAD + 1) * size, 4 * size)
    if is_fixed:
        rows.lead, rows.result_bytes = LEAD, size
    return is_fixed
