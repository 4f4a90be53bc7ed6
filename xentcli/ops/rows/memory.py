"""The memory that one thread needs for a block. tests/test_memory.py holds it near the measured peak."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from xentcli.backends.protocol import Backend, RowMath, compares_again, needs_emit
from xentcli.backends.schema import COLUMNS
from xentcli.engine.plan import Budget, box_bytes
from xentcli.ops.logits.provider import Tiling
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistic

# Measured, for each row: the widened and shifted copies of a label, mask or weight; finding the class of a
# one-hot label; and NumPy's temporaries while statistics go through their columns.
COPY_BYTES, ONE_HOT_BYTES, TEMPORARY_BYTES = 20, 48, 16


class Demands(NamedTuple):
    """What planning needs to know of a pass over the rows, besides its pieces."""

    math: RowMath
    statistics: Sequence[Statistic[Any]]
    backend: Backend
    budget: Budget
    # The rows of all pieces together, which the threads share out.
    rows: int
    # What the pass holds beside its bands: for each thread, and once.
    thread_bytes: int = 0
    shared_bytes: int = 0


class Footprint:
    """The formula for one piece's memory. The terms that no cut changes are computed once."""

    def __init__(self, demands: Demands, piece: Piece) -> None:
        self.piece, self.backend = piece, demands.backend
        self.math = demands.math._replace(strided=True) if piece.is_strided else demands.math
        columns: set[str] = set()
        self.row_bytes, self.block_row_bytes = piece.target.row_bytes, 0
        self.keeps_states, is_emitted = False, piece.wide is not None
        for each in demands.statistics:
            columns.update(each.columns)
            self.row_bytes += each.row_bytes
            self.block_row_bytes += each.block_row_bytes
            self.keeps_states |= each.sees_state
            is_emitted |= each.sees_gradient
        self.row_bytes += TEMPORARY_BYTES * bool(columns)
        columns.update([content for content, _ in piece.narrow if content in COLUMNS])
        self.shown_twice = compares_again(self.math) or needs_emit(columns, is_emitted)

        labelling, labels = piece.labelling, piece.labelling.labels
        copies = len(labelling.sources) - labelling.passes_labels_on
        copies += bool(piece.coverage) + (self.math.class_weights is not None)
        copies += labelling.shift and not labels
        self.row_bytes += sum([source.dtype.itemsize for source in labelling.sources]) + COPY_BYTES * copies
        self.row_bytes += ONE_HOT_BYTES * bool(labels and labels.shape == labelling.shape)
        self.row_bytes += self.math.real.itemsize * len(columns)
        self.fixed_bytes = demands.thread_bytes + sum([source.overhead for source in piece.row_sources])

    def of(self, rows: int, block_rows: int, tiling: Tiling) -> int:
        """Returns the bytes needed to do a block of `block_rows` in bands of `rows`."""
        piece, is_tiled = self.piece, tiling.width < self.math.classes or self.keeps_states
        size = self.fixed_bytes + rows * self.row_bytes + block_rows * self.block_row_bytes
        size += self.backend.scratch_bytes(self.math, rows, tiling.width, is_tiled)
        for provider in piece.providers:
            step = provider.multiplier.width if provider.multiplier else tiling.read
            is_copied_together = step != tiling.width or tiling.written % self.math.classes % tiling.width > 0
            size += provider.band_bytes(rows, tiling) + rows * tiling.width * 8 * is_copied_together
        for _, each in piece.narrow:
            values = prod(each.shape) // max(1, piece.rows)
            size += box_bytes(each, (block_rows if each.chunks else rows) * values)
        if (sink := piece.wide) and piece.logits.goes_back:
            size += box_bytes(sink, rows * piece.logits.read_width)
        elif sink:
            size += box_bytes(sink, rows * tiling.written)
            size += rows * tiling.width * sink.dtype.itemsize * (tiling.written != tiling.width)
        return size
