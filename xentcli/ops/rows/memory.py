"""The memory that one thread needs for a block. tests/test_memory.py holds it near the measured peak."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from xentcli.backends.protocol import Backend, RowMath, compares_again, second_passes
from xentcli.backends.schema import COLUMNS
from xentcli.engine.plan import Budget, box_bytes
from xentcli.ops.logits.provider import Tiling
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistic

# For each row: an input with its widened and shifted copies; a column with NumPy's temporaries.
INPUT_BYTES, COLUMN_BYTES = 40, 16


class Demands(NamedTuple):
    """What a pass over the rows asks of all its pieces."""

    math: RowMath
    statistics: Sequence[Statistic[Any]]
    backend: Backend
    budget: Budget
    # Of the tiles of all pieces, which the threads share out.
    job_bytes: int
    # What the pass holds beside its bands: for each thread, and once.
    thread_bytes: int = 0
    shared_bytes: int = 0


class Footprint:
    """The terms of one piece's formula that no cut changes."""

    def __init__(self, demands: Demands, piece: Piece) -> None:
        self.piece, self.backend, self.math = piece, demands.backend, piece.own_math(demands.math)
        columns = {content for content, _ in piece.narrow if content in COLUMNS}
        self.row_bytes, self.block_row_bytes = piece.target.row_bytes, 0
        self.keeps_states, is_emitted = False, piece.wide is not None
        for each in demands.statistics:
            columns.update(each.columns)
            self.row_bytes += each.row_bytes
            self.block_row_bytes += each.block_row_bytes
            self.keeps_states |= each.sees_state
            is_emitted |= each.sees_gradient
        self.shown_twice = compares_again(self.math) or bool(second_passes(self.math, columns, is_emitted))

        labelling, sources = piece.labelling, piece.labelling.sources
        inputs = len(sources) + bool(piece.coverage) + labelling.shift + (self.math.class_weights is not None)
        if inputs == 1 and labelling.passes_labels_on:
            self.row_bytes += 2 * sources[0].dtype.itemsize
        else:
            self.row_bytes += INPUT_BYTES * inputs
        self.row_bytes += COLUMN_BYTES * len(columns)
        self.fixed_bytes = demands.thread_bytes + sum([source.overhead for source in piece.row_sources])

    def of(self, rows: int, block_rows: int, tiling: Tiling) -> int:
        """In bytes, where a block of `block_rows` is done in bands of `rows`."""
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
