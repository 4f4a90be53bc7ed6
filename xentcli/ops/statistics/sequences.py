"""Outputs with one value for each sequence: the rows along the last axis of the row shape."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import FLOAT64, INT32, INT64, Array
from xentcli.engine.job import Summary
from xentcli.engine.plan import common_unit
from xentcli.engine.work import Workspace
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.keyed_sums import LINE_BYTES, KeyedSums, Summing
from xentcli.stores.boxes import Box, Shape, extent, grown, index, whole, without
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.protocol import Sink, Source, Wanted

DTYPES = {"sequence_sum": FLOAT64, "sequence_rows": INT64, "sequence_matches": INT64}
# Few or very long sequences are cut across blocks, to keep every thread busy, and are written at the
# end. Others would make the tally grow with the rows, so each block holds whole ones and writes them.
MOST_IN_TALLY, LONGEST_IN_BLOCK = 1024, 1 << 18
ROWS_IN_CHUNK = 1 << 16
# In such a block: a row's value and match, in its band's part and again in the whole; a sequence's results.
KEPT_ROW_BYTES, RESULT_BYTES = 20, 24


class _Layout(NamedTuple):
    """The sequences of one piece."""

    shape: Shape
    axis: int
    # The key of its first sequence; the others follow in C order.
    first_key: int
    sinks: dict[str, Sink]
    # The boxes of rows that a block must hold whole; None if the sums wait in the tally.
    unit: Shape | None
    # Where each file of a joined pattern is a sequence: the row at which each begins.
    starts: Array | None = None

    def keys(self, box: Box) -> Array:
        keys = np.zeros((), INT64)
        for (start, stop), size in zip(box, self.shape, strict=True):
            keys = keys[..., None] * size + np.arange(start, stop)
        return self.first_key + keys.reshape(-1)

    def write(self, box: Box, results: dict[str, Array], space: Workspace) -> None:
        for name, sink in self.sinks.items():
            space.write(sink, box, np.ascontiguousarray(results[name]).reshape(extent(box)))


class _Part(NamedTuple):
    """One band's rows, in the shape of their box."""

    box: Box
    values: Array
    # 1 or 0, and -1 in an ignored row.
    matches: Array


class Sums(NamedTuple):
    # Of sequences that are cut across blocks, by twice their key plus `match`.
    exact: KeyedSums | None = None
    # The rows of the others, until their block is done.
    parts: tuple[_Part, ...] = ()

    def plus(self, other: "Sums") -> "Sums":
        ours, theirs = self.exact, other.exact
        return Sums(ours.plus(theirs) if ours and theirs else ours or theirs, self.parts + other.parts)

    def to_json(self) -> Any:
        return self.exact and self.exact.to_json()


class Sequences(Statistic[Sums]):
    name = "sequences"
    columns = ("value", "match")

    def __init__(self, written: Iterable[str]) -> None:
        self.outputs = [name for name in written if name in DTYPES]
        self.layouts: list[_Layout] = []

    def plan_outputs(self, operands: Sequence[Operands], context: Context) -> None:
        axis, parts = operands[0].logits.axis, [each.pairing.part for each in operands]
        if len(parts[0].shape) < 2:
            raise BadInputError(f"{parts[0].name} is a single row, so it has no sequences to sum along")
        axes = without(tuple(range(len(parts[0].shape))), axis)[:-1]
        starts, places = operands[0].labelling.document_starts, operands[0].pairing.outputs
        if starts is not None and places[self.outputs[0]] is context.results[self.outputs[0]]:
            files, context.layout = (len(starts),), context.layout._replace(mixed_ranks=True)
            wanted = {n: Wanted(files, DTYPES[n], _unnamed(files), (0,), files) for n in self.outputs}
            sinks = {n: context.sinks_for(n, places[n], {"": each})[""] for n, each in wanted.items()}
            self.layouts, self.row_bytes = [_Layout(files, axis, 0, sinks, None, starts)], Summing.row_bytes
            return
        total, first_key = sum(prod(part.shape[a] for a in axes) for part in parts), 0
        for each, part in zip(operands, parts, strict=True):
            *lengths, length = without(part.shape, axis)
            shape, ones = tuple(lengths), (1,) * len(axes)
            in_blocks = total > MOST_IN_TALLY and 0 < length <= LONGEST_IN_BLOCK
            most = min(ROWS_IN_CHUNK // length, total // 64) if in_blocks else ROWS_IN_CHUNK
            sinks = {}
            for name in self.outputs:
                wanted = Wanted(shape, DTYPES[name], part, axes, grown(ones, shape, most))
                sinks[name] = context.sinks_for(name, each.pairing.outputs[name], {"": wanted})[""]
            unit = (*common_unit(shape, [sink.chunks for sink in sinks.values()]), length)
            self.layouts.append(_Layout(shape, axis, first_key, sinks, unit if in_blocks else None))
            if in_blocks:
                self.block_row_bytes = max(self.block_row_bytes, KEPT_ROW_BYTES + RESULT_BYTES // length)
            else:
                self.row_bytes = max(self.row_bytes, Summing.row_bytes + 2 * LINE_BYTES // max(1, length))
            first_key += prod(shape)

    def block_unit(self, piece: int) -> Shape | None:
        unit, axis = self.layouts[piece].unit, self.layouts[piece].axis
        return unit and (*unit[:axis], 1, *unit[axis:])

    def of(self, band: Band) -> Sums:
        layout, box = self.layouts[band.piece], band.row_box
        if layout.unit is not None:
            values, matches = (band.column(name).reshape(extent(box)) for name in self.columns)
            return Sums(parts=(_Part(box, values.astype(FLOAT64), matches.astype(np.int8)),))
        if layout.starts is None:
            sequences = layout.keys(box[:-1])
            own = np.repeat(np.arange(len(sequences), dtype=INT32), band.rows // len(sequences))
        else:
            files = layout.starts.searchsorted(np.arange(*box[0]), "right") - 1
            sequences, own = np.arange(files[0], files[-1] + 1), (files - files[0]).astype(INT32)
        # An ignored row's `match` is -1, which leaves it out.
        keys = [Key(own, len(sequences)), Key(band.columns["match"], 2)]
        sums = KeyedSums.of(band, keys, band.columns["value"])
        return Sums(sums.rekeyed(lambda key: 2 * sequences[key // 2] + key % 2))

    def from_json(self, stored: Any) -> Sums:
        return Sums(KeyedSums.from_json(stored))

    def after_block(self, value: Sums | None, piece: int, block: Box, space: Workspace) -> Sums | None:
        layout = self.layouts[piece]
        if layout.unit is None:
            return value
        box = without(block, layout.axis)
        layout.write(box[:-1], _summed(box, value.parts if value else ()), space)
        return None

    def report(self, value: Sums | None, findings: Findings) -> Summary:
        waiting = [each for each in self.layouts if each.unit is None and 0 not in each.shape]
        if not waiting:
            return {}
        keys = [each.keys(whole(each.shape)) for each in waiting]
        results, start = _looked_up(np.concatenate(keys), value.exact if value else None), 0
        for layout, own in zip(waiting, keys, strict=True):
            own_results = {name: array[start : start + len(own)] for name, array in results.items()}
            layout.write(whole(layout.shape), own_results, findings.context.space)
            start += len(own)
        return {}


def _unnamed(shape: Shape) -> Source:
    """A stand-in for the input that an output follows, where its axes are no input's."""
    return ArraySource("", np.broadcast_to(INT64.type(0), shape))


@np.errstate(all="ignore")
def _summed(box: Box, parts: Sequence[_Part]) -> dict[str, Array]:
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
    rows, totals = sums.rekeyed(lambda key: key // 2).at(keys)
    return {"sequence_sum": totals, "sequence_rows": rows, "sequence_matches": sums.at(2 * keys + 1)[0]}
