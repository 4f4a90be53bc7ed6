"""Outputs with one value for each sequence: the rows along the last axis of the row shape."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import FLOAT64, INT32, INT64, Array
from xentcli.engine.plan import common_unit
from xentcli.engine.work import Workspace
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.outputs import piece_sink, whole_job_sink
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.keyed_sums import LINE_BYTES, KeyedSums, Summing
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.stores.boxes import Box, Shape, extent, grown, index, whole, without
from xentcli.stores.protocol import Sink, Wanted

DTYPES = {"sequence_sum": FLOAT64, "sequence_rows": INT64, "sequence_matches": INT64}
# Few or very long sequences are cut across blocks, to keep every thread busy, and are written at the
# end. Others would make the tally grow with the rows, so each block holds whole ones and writes them.
MOST_IN_TALLY, LONGEST_IN_BLOCK = 1024, 1 << 18
ROWS_IN_CHUNK = 1 << 16
# Bytes in such a block: for a row's value and match, which are held twice; for a sequence's results.
KEPT_ROW_BYTES, RESULT_BYTES = 20, 24


class _SequenceLayout(NamedTuple):
    """The sequences of one piece."""

    shape: Shape
    axis: int
    # The key of its first sequence; the others follow in C order.
    first_key: int
    sinks: dict[str, Sink]
    # The boxes of rows that a block must hold whole; None if the sums wait in the tally.
    unit: Shape | None
    # If each file of a joined pattern is a sequence, the row at which each begins.
    starts: Array | None = None

    def keys(self, box: Box) -> Array:
        keys = np.zeros((), INT64)
        for (start, stop), size in zip(box, self.shape, strict=True):
            keys = keys[..., None] * size + np.arange(start, stop)
        return self.first_key + keys.reshape(-1)

    def write(self, box: Box, results: dict[str, Array], space: Workspace) -> None:
        for name, sink in self.sinks.items():
            space.write(sink, box, np.ascontiguousarray(results[name]).reshape(extent(box)))


class _BandRows(NamedTuple):
    """One band's rows, in the shape of their box."""

    box: Box
    values: Array
    # 1 or 0, and -1 in an ignored row.
    matches: Array


class Sequences(Statistic[KeyedSums | list[_BandRows]]):
    """Sequences that span blocks are summed in `KeyedSums`, under the key `2 * sequence + match`.

    For the others the value is a list of their rows, until their block is done.
    """

    name = "sequences"
    columns = ("value", "match")

    def __init__(self, written: Iterable[str]) -> None:
        self.outputs = [name for name in written if name in DTYPES]
        self.layouts: list[_SequenceLayout] = []

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        axis, parts = pieces[0].logits.axis, [each.pairing.part for each in pieces]
        if len(parts[0].shape) < 2:
            raise BadInputError(f"{parts[0].name} is a single row, so it has no sequences to sum along")
        axes = without(tuple(range(len(parts[0].shape))), axis)[:-1]
        starts, places = pieces[0].pairing.document_starts, pieces[0].pairing.outputs
        is_whole = [isinstance(places[n], list) or places[n] is context.results[n] for n in self.outputs]
        if starts is not None and all(is_whole):
            files, self.row_bytes = (len(starts),), Summing.row_bytes
            sinks = {
                name: piece_sink(
                    name, Wanted(files, DTYPES[name], parts[0], (), files), pieces[0], context, True
                )
                if isinstance(places[name], list)
                else whole_job_sink(name, files, DTYPES[name], ("file",), files, context)
                for name in self.outputs
            }
            self.layouts = [_SequenceLayout(files, axis, 0, sinks, None, starts)]
            return
        total, first_key = sum(prod(part.shape[a] for a in axes) for part in parts), 0
        for each, part in zip(pieces, parts, strict=True):
            *lengths, length = without(part.shape, axis)
            shape, ones = tuple(lengths), (1,) * len(axes)
            in_blocks = total > MOST_IN_TALLY and 0 < length <= LONGEST_IN_BLOCK
            most = min(ROWS_IN_CHUNK // length, total // 64) if in_blocks else ROWS_IN_CHUNK
            sinks = {}
            for name in self.outputs:
                wanted = Wanted(shape, DTYPES[name], part, axes, grown(ones, shape, most))
                sinks[name] = piece_sink(name, wanted, each, context)
            unit = (*common_unit(shape, [sink.chunks for sink in sinks.values()]), length)
            self.layouts.append(_SequenceLayout(shape, axis, first_key, sinks, unit if in_blocks else None))
            if in_blocks:
                self.block_row_bytes = max(self.block_row_bytes, KEPT_ROW_BYTES + RESULT_BYTES // length)
            else:
                self.row_bytes = max(self.row_bytes, Summing.row_bytes + 2 * LINE_BYTES // max(1, length))
            first_key += prod(shape)

    def block_unit(self, piece: int) -> Shape | None:
        unit, axis = self.layouts[piece].unit, self.layouts[piece].axis
        return unit and (*unit[:axis], 1, *unit[axis:])

    def of(self, band: Band) -> KeyedSums | list[_BandRows]:
        layout, box = self.layouts[band.piece], band.row_box
        if layout.unit is not None:
            values, matches = (band.column(name).reshape(extent(box)) for name in self.columns)
            return [_BandRows(box, values.astype(FLOAT64), matches.astype(np.int8))]
        if layout.starts is None:
            sequences = layout.keys(box[:-1])
            own = np.repeat(np.arange(len(sequences), dtype=INT32), band.rows // len(sequences))
        else:
            files = layout.starts.searchsorted(np.arange(*box[0]), "right") - 1
            sequences, own = np.arange(files[0], files[-1] + 1), (files - files[0]).astype(INT32)
        # An ignored row's `match` is -1, which leaves it out.
        keys = [Key(own, len(sequences)), Key(band.columns["match"], 2)]
        sums = KeyedSums.of(band, keys, band.columns["value"])
        local, last = sums.occurring(), self.layouts[-1]
        return KeyedSums(
            2 * (last.first_key + prod(last.shape)), 2 * sequences[local // 2] + local % 2, sums.table
        )

    def after_block(self, value: Any, piece: int, block: Box, space: Workspace) -> Any:
        layout = self.layouts[piece]
        if layout.unit is None:
            return value
        box = without(block, layout.axis)
        layout.write(box[:-1], _summed(box, value or ()), space)
        return None

    def write_outputs(self, value: Any, findings: Findings) -> None:
        waiting = [each for each in self.layouts if each.unit is None and 0 not in each.shape]
        if not waiting:
            return
        keys = [each.keys(whole(each.shape)) for each in waiting]
        results, start = _looked_up(np.concatenate(keys), value), 0
        for layout, own in zip(waiting, keys, strict=True):
            own_results = {name: array[start : start + len(own)] for name, array in results.items()}
            layout.write(whole(layout.shape), own_results, findings.context.space)
            start += len(own)


@np.errstate(all="ignore")
def _summed(box: Box, parts: Sequence[_BandRows]) -> dict[str, Array]:
    """Each sequence is added up in one piece, so that its bits do not depend on the bands."""
    if len(parts) == 1 and parts[0].box == box:
        _, values, matches = parts[0]
    else:
        values, matches = np.zeros(extent(box)), np.full(extent(box), -1, np.int8)
        for part in parts:
            values[index(part.box, box)], matches[index(part.box, box)] = part.values, part.matches
    return {
        "sequence_sum": values.sum(axis=-1),
        "sequence_rows": (matches >= 0).sum(axis=-1, dtype=INT64),
        "sequence_matches": (matches > 0).sum(axis=-1, dtype=INT64),
    }


def _looked_up(keys: Array, sums: KeyedSums | None) -> dict[str, Array]:
    if sums is None:
        return {name: np.zeros(len(keys), dtype) for name, dtype in DTYPES.items()}
    rows, totals = sums.at(2 * keys, 2 * keys + 1)
    return {"sequence_sum": totals, "sequence_rows": rows, "sequence_matches": sums.at(2 * keys + 1)[0]}
