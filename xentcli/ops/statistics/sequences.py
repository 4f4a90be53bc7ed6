"""Outputs with one value for each sequence: the rows along the last axis of the row shape."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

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
from xentcli.ops.rows.statistic import Findings
from xentcli.ops.statistics.keyed_sums import LINE_BYTES, KeyedSums, Summing, SumsByName
from xentcli.stores.boxes import Box, Shape, extent, grown, whole, without
from xentcli.stores.protocol import Sink, Wanted

DTYPES = {"sequence_sum": FLOAT64, "sequence_rows": INT64, "sequence_matches": INT64}
# Few or very long sequences are cut across blocks, to keep every thread busy, and are written at the
# end. Others would make the tally grow with the rows, so each block holds whole ones and writes them.
MOST_IN_TALLY, LONGEST_IN_BLOCK = 1024, 1 << 20
ROWS_IN_CHUNK = 1 << 16


class _Layout(NamedTuple):
    """The sequences of one piece."""

    shape: Shape
    axis: int
    # The key of its first sequence; the others follow in C order.
    first_key: int
    sinks: dict[str, Sink]
    # The boxes of rows that a block must hold whole; None if the sums wait in the tally.
    unit: Shape | None

    def keys(self, box: Box) -> Array:
        keys = np.zeros((), INT64)
        for (start, stop), size in zip(box, self.shape, strict=True):
            keys = keys[..., None] * size + np.arange(start, stop)
        return self.first_key + keys.reshape(-1)


class Sequences(Summing):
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
            self.row_bytes = max(self.row_bytes, 2 * LINE_BYTES // max(1, length))
            first_key += prod(shape)

    def block_unit(self, piece: int) -> Shape | None:
        unit, axis = self.layouts[piece].unit, self.layouts[piece].axis
        return unit and (*unit[:axis], 1, *unit[axis:])

    def of(self, band: Band) -> SumsByName:
        sequences = self.layouts[band.piece].keys(band.row_box[:-1])
        own = np.repeat(np.arange(len(sequences), dtype=INT32), band.rows // len(sequences))
        # An ignored row's `match` is -1, which leaves it out.
        keys = [Key(own, len(sequences)), Key(band.columns["match"], 2)]
        sums = KeyedSums.of(band, keys, band.columns["value"])
        return SumsByName(by_match=sums.rekeyed(lambda key: 2 * sequences[key // 2] + key % 2))

    def after_block(
        self, value: SumsByName | None, piece: int, block: Box, space: Workspace
    ) -> SumsByName | None:
        layout = self.layouts[piece]
        if layout.unit is None:
            return value
        _write([(layout, without(block, layout.axis)[:-1])], value, space)
        return None

    def report(self, value: SumsByName | None, findings: Findings) -> Summary:
        waiting = [
            (each, whole(each.shape)) for each in self.layouts if each.unit is None and 0 not in each.shape
        ]
        _write(waiting, value, findings.context.space)
        return {}


def _write(boxes: list[tuple[_Layout, Box]], value: SumsByName | None, space: Workspace) -> None:
    if not boxes:
        return
    keys = np.concatenate([layout.keys(box) for layout, box in boxes])
    results = {name: np.zeros(len(keys), dtype) for name, dtype in DTYPES.items()}
    if value is not None:
        sums = value["by_match"]
        results["sequence_rows"], results["sequence_sum"] = sums.rekeyed(lambda key: key // 2).at(keys)
        results["sequence_matches"] = sums.at(2 * keys + 1)[0]
    start = 0
    for layout, box in boxes:
        stop = start + prod(extent(box))
        for name, sink in layout.sinks.items():
            space.write(sink, box, np.ascontiguousarray(results[name][start:stop]).reshape(extent(box)))
        start = stop
