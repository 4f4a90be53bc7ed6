"""Standard errors of means, over sequences where enough of them count, and else over rows."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from math import isfinite, prod, sqrt
from typing import Any, NamedTuple, cast

import numpy as np

from xentcli.backends.protocol import Rows, Tile
from xentcli.dtypes import INT64, Array
from xentcli.engine.job import Summary
from xentcli.engine.results import added
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.wording import finite
from xentcli.stores.boxes import Box, extent, index, moved, whole, without

# With fewer, the sequences' own scatter is too uncertain to go by.
LEAST_SEQUENCES = 10
# For each term and each sequence of a band: its lines of the kernels' table, and NumPy's copies.
SEQUENCE_BYTES = 64
PARTLY_KNOWN = "an older version of xent began this job, so it has no standard error; run it afresh for one"
# A dot product along the last axis. It avoids the BLAS, whose sums depend on its number of threads.
_dot = partial(np.einsum, "...i,...i->...")


class Scatter(NamedTuple):
    """The scatter of groups of rows, where a group of n rows has the sum S. The last three may be arrays."""

    groups: float = 0
    # The sums of n and of n^2.
    rows: float = 0
    squared_rows: float = 0
    mean: Any = 0.0
    # The sums of (S - n * mean)^2 and of n * (S - n * mean). The second lets the first move to another mean.
    squares: Any = 0.0
    cross: Any = 0.0

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: Array, sums: Array) -> "Scatter":
        """The groups lie along the last axis. Those without rows do not count."""
        if not (total := float(rows.sum())):
            return cls()
        mean = sums.sum(-1) / total
        apart = sums - rows * mean[..., None]
        counts = int(np.count_nonzero(rows)), total, float(_dot(rows, rows))
        return cls(*counts, mean, _dot(apart, apart), _dot(rows, apart))

    @classmethod
    def of_single_rows(cls, rows: float, total: float, squares: float) -> "Scatter":
        return cls(rows, rows, rows, total / rows, squares) if rows else cls()

    def plus(self, other: "Scatter") -> "Scatter":
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows, squares, cross = self.rows + other.rows, 0.0, 0.0
        with np.errstate(all="ignore"):
            mean = self.mean + (other.mean - self.mean) * (other.rows / rows)
            for each in (self, other):
                move = mean - each.mean
                squares += each.squares + move * (move * each.squared_rows - 2 * each.cross)
                cross += each.cross - move * each.squared_rows
        squared_rows = self.squared_rows + other.squared_rows
        return Scatter(self.groups + other.groups, rows, squared_rows, mean, squares, cross)

    def standard_error(self) -> float | None:
        if self.groups < 2 or not isfinite(self.mean):
            return None
        return finite(sqrt(self.groups / (self.groups - 1) * max(self.squares, 0)) / self.rows)


class Scatters(NamedTuple):
    """The value of `StandardErrors`. A *table* has a line of row counts, then a line for each term's sums."""

    # Keyed by term. `of_rows` omits bands with enough sequences, since it will then go unused.
    of_rows: dict[str, Scatter]
    of_sequences: dict[str, Scatter]
    # Tables of the sequences that are split between a block's bands, keyed by their box.
    in_block: dict[Box, Array]
    # Tables of those that may go on in the next block, keyed by piece and box. Blocks are merged in C
    # order, a sequence has ended once a block lacks it. So memory does not grow with their number.
    unfinished: dict[str, Array]


class StandardErrors(Statistic[Scatters]):
    name = "standard_errors"

    def __init__(self, *keys: str) -> None:
        """`keys` has a summary key for each of the job's `schema.segment_sums`."""
        self.keys = keys

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        self.pieces, self.axis, count = pieces, pieces[0].axis, 0
        # If the files of a pattern are the sequences, the first row of each file that is not empty.
        starts = pieces[0].labelling.document_starts
        self.starts: Array = None if starts is None else starts[np.diff(starts, prepend=-1) > 0]
        for number, piece in enumerate(pieces):
            if count >= LEAST_SEQUENCES or 0 in (frame := piece.frame):
                continue
            if starts is None:
                count += prod(without(frame, self.axis)[:-1])
            else:
                count += extent(self._sequences(number, whole(frame)))[0]
        self.has_sequences = count >= LEAST_SEQUENCES
        if self.has_sequences and self.starts is None:
            shortest = min(without(piece.frame, self.axis)[-1] for piece in pieces if piece.rows)
            self.row_bytes += SEQUENCE_BYTES * len(self.keys) // shortest

    def _sequences(self, piece: int, box: Box) -> Box:
        """Returns the box of sequences that a box of the piece's rows touches."""
        if (starts := self.starts) is None:
            return without(box, self.axis)[:-1]
        first, last = moved(box, self.pieces[piece].pairing.start)[0]
        return ((int(starts.searchsorted(first, "right")) - 1, int(starts.searchsorted(last))),)

    def _holds_whole(self, piece: int, box: Box) -> bool:
        """Whether the box is sure to cut no sequence."""
        own, along = self.pieces[piece], self.pieces[piece].labelling.position_axis
        return box[along] == (0, own.frame[along])

    def prepare(self, band: Band) -> None:
        if not self.has_sequences:
            ends = np.array([band.rows], INT64)
        elif self.starts is None:
            length = extent(band.row_box)[-1]
            ends = np.arange(length, band.rows + 1, length, dtype=INT64)
        else:
            ((first, last),) = self._sequences(band.piece, band.box)
            ends = np.append(self.starts[first + 1 : last] - band.input_box[0][0], band.rows)
        band.segment_ends, band.segment_table = ends, np.empty((1 + 2 * len(self.keys), len(ends)))

    def of(self, band: Band) -> Scatters:
        if not self.has_sequences:
            return Scatters(self.scatters_of_rows(band), {}, {}, {})
        table = self.table_of(band)
        of_rows = self.scatters_of_rows(band) if np.count_nonzero(table[0]) < LEAST_SEQUENCES else {}
        if self._holds_whole(band.piece, band.box):
            return Scatters(of_rows, self.scatters_of(table), {}, {})
        return Scatters(of_rows, {}, {self._sequences(band.piece, band.box): table}, {})

    def scatters_of_rows(self, band: Band) -> dict[str, Scatter]:
        table = band.segment_table
        if table.shape[1] > 1:
            from xentcli.backends.segments import joined_segments

            table = joined_segments(table, np.array([table.shape[1]]))
        rows, *sums = table.ravel().tolist()
        terms = zip(self.keys, sums[::2], sums[1::2], strict=True)
        return {key: Scatter.of_single_rows(rows, total, squares) for key, total, squares in terms}

    def table_of(self, band: Band) -> Array:
        return band.segment_table.take([0, *range(1, len(band.segment_table), 2)], axis=0)

    def scatters_of(self, table: Array) -> dict[str, Scatter]:
        return {key: Scatter.of(table[0], sums) for key, sums in zip(self.keys, table[1:], strict=True)}

    def merge(self, earlier: Scatters, later: Scatters) -> Scatters:
        for key in [key for key in earlier.unfinished if key not in later.unfinished]:
            added(earlier.of_sequences, self.scatters_of(earlier.unfinished.pop(key)))
        return cast(Scatters, added(earlier, later))

    def after_block(
        self, value: Scatters | None, piece: int, block: Box, space: Workspace
    ) -> Scatters | None:
        if value is None or not value.in_block:
            return value
        box, lines = self._sequences(piece, block), len(next(iter(value.in_block.values())))
        table = np.zeros((lines, *extent(box)))
        with np.errstate(all="ignore"):
            for own, part in value.in_block.items():
                table[:, *index(own, box)] += part.reshape(lines, *extent(own))
        table = table.reshape(lines, -1)
        if self._holds_whole(piece, block):
            return Scatters(value.of_rows, self.scatters_of(table), {}, {})
        if self.starts is None:
            return Scatters(value.of_rows, {}, {}, {f"{piece} {box}": table})
        ends = {f"{piece} {box[0][0] + at}": table[:, [at]] for at in (0, table.shape[1] - 1)}
        return Scatters(value.of_rows, self.scatters_of(table[:, 1:-1]), {}, ends)

    def finished(self, value: Scatters | None) -> tuple[str, dict[str, Scatter]]:
        """The unit of the errors, and the scatters in that unit."""
        of_rows, of_sequences, _, unfinished = value or Scatters({}, {}, {}, {})
        of_sequences = reduce(added, map(self.scatters_of, unfinished.values()), dict(of_sequences))
        is_enough = any(each.groups >= LEAST_SEQUENCES for each in of_sequences.values())
        return ("sequence", of_sequences) if is_enough else ("row", of_rows)

    def report(self, value: Scatters | None, findings: Findings) -> Summary:
        unit, scatters = self.finished(value)
        if scatters.get(self.keys[0], Scatter()).rows != findings.live_rows:
            # Not through `warn`: this is no fault of the input, so --strict lets it pass.
            findings.context.warnings.append(PARTLY_KNOWN)
            return dict.fromkeys((*self.keys, "stderr_unit"))
        errors = {key: scatters.get(key, Scatter()).standard_error() for key in self.keys}
        return errors | {"stderr_unit": unit}


class UnweightedErrors(StandardErrors):
    """Class weights are inside the sum of a row of dense labels, so tiles are scored again without them."""

    # The kernels' state of a row.
    row_bytes = 256

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        if self.name not in band.notes:
            rows = Rows(band.outer, band.inner, weights=band.weights)
            rows.segment_ends, rows.segment_table = band.segment_ends, band.segment_table
            band.notes[self.name] = 0, band.backend.tiled(band.math._replace(class_weights=None), rows)
        start, state = band.notes[self.name]
        state.reduce(Tile(start, tiles["logits"], tiles["labels"]))
        band.notes[self.name] = start + tiles["logits"].shape[1], state

    def of(self, band: Band) -> Scatters:
        # This replaces the table that the weighted rows have left.
        band.notes.pop(self.name)[1].finish()
        return super().of(band)
