"""The head's gradient as a sum over rows, in an order that no budget can change.

Rows are summed in *slabs*: bands whose shape follows from the inputs alone. The slabs are added in order.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.products.protocol import BandProducts, Span
from xentcli.backends.protocol import Backend
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array
from xentcli.engine.plan import common_unit
from xentcli.ops.logits.heads.provider import Projection, projection_of
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.memory import Demands
from xentcli.ops.rows.piece import Piece
from xentcli.ops.rows.plan import Cut, Planner
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import Shape, grown, replaced

# The features of a small head's slab stay in the last cache from the first product to the second.
SLAB_ELEMENTS, MOST_SLAB_ROWS = 1 << 21, 1 << 14
# A slab may be this many times as long, to hold whole chunks of the hidden states.
MOST_LENGTHENING = 4
# How many blocks' results each thread may have waiting to be merged.
RUN_AHEAD = 2


class HeadGradient(NamedTuple):
    """With respect to the matrix, always as `(classes, features)`, and to the bias. None if unwanted."""

    weight: Array | None
    bias: Array | None


def zero_sums(
    projection: Projection, classes: int, wanted: tuple[bool, bool], backend: Backend
) -> HeadGradient:
    """Returns zeroed arrays for `BandProducts.add_head_gradient` to add to."""
    shapes = zip([(classes, projection.factors.features), (classes,)], wanted, strict=True)
    dtype = projection.multiplier.dtype
    # Pages from np.zeros would fault twice: when they are read, and again when they are written.
    zeros = (np.full(shape, 0, dtype) if want else None for shape, want in shapes)
    return HeadGradient(*(None if each is None else backend.place(each) for each in zeros))


class HeadSums(Statistic[HeadGradient]):
    """The gradient of a small head, in float64. Each block must be one slab, as `sum_head_gradient` plans."""

    name = "head gradient"
    sees_gradient = True

    def __init__(self, projection: Projection, wanted: tuple[bool, bool]) -> None:
        self.projection, self.wanted = projection, wanted

    def see_gradient(self, band: Band, class_range: Span, products: BandProducts) -> None:
        sums = zero_sums(self.projection, class_range[1] - class_range[0], self.wanted, band.backend)
        products.add_head_gradient(class_range, *sums)
        band.notes.setdefault(self.name, []).append(sums)

    def of(self, band: Band) -> HeadGradient | None:
        joined = [
            None if parts[0] is None else np.concatenate(list(map(to_host, parts)), dtype=FLOAT64)
            for parts in zip(*band.notes.pop(self.name, ()), strict=True)
        ]
        return HeadGradient(*joined) if joined else None


def in_slabs(
    main: RowPass, slabs: list[Shape], *added: Statistic[Any], thread_bytes: int = 0, shared_bytes: int = 0
) -> tuple[Demands, list[Cut]] | None:
    """Plans one slab to a block, for `RowPass.use`. `slabs` is per piece. None if the outputs forbid it."""
    demands = main.demands._replace(
        statistics=[*main.demands.statistics, *added], thread_bytes=thread_bytes, shared_bytes=shared_bytes
    )
    cuts = [Planner(demands, piece, at).cut_computed(slabs[at]) for at, piece in enumerate(main.pieces)]
    return (demands, cuts) if [cut.block for cut in cuts] == slabs else None


def _small_heads_slab(piece: Piece) -> Shape:
    projection, chunks = projection_of(piece.logits), piece.logits.source.chunks
    fitting = SLAB_ELEMENTS // max(projection.factors.features, projection.factors.classes)
    rows = max(projection.multiplier.summed_rows, min(MOST_SLAB_ROWS, fitting))
    unit = common_unit(piece.frame, [chunks and replaced(chunks, piece.axis, 1)])
    return grown(unit if prod(unit) <= rows * MOST_LENGTHENING else (1,) * len(unit), piece.frame, rows)


def sum_head_gradient(main: RowPass, wanted: tuple[bool, bool] = (True, True)) -> bool:
    """Adds `HeadSums` to the pass, for the matrix and the bias as they are wanted.

    Returns False, and leaves the pass unchanged, if its outputs need other blocks than the slabs.
    """
    projection, slabs = projection_of(main.pieces[0].logits), list(map(_small_heads_slab, main.pieces))
    size = main.math.classes * (projection.factors.features * wanted[0] + wanted[1]) * FLOAT64.itemsize
    # Beside the merged sums, a checkpoint takes a compressed and an encoded copy of them.
    sums = HeadSums(projection, wanted)
    if planned := in_slabs(main, slabs, sums, thread_bytes=(RUN_AHEAD + 1) * size, shared_bytes=4 * size):
        main.use(*planned)
        main.run_ahead, main.result_bytes = RUN_AHEAD, size
    return planned is not None
