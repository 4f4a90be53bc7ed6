"""How a band's totals, and its sums over segments, come back from a device.

The row kernel adds to the counts itself. For the sums it writes each row's term, and those are then added in
float64 and in a fixed order: by a second kernel, or on the host if they are few or the device has no float64.
"""

from functools import cache
from typing import Any

import numpy as np

from xentcli.backends import schema
from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channel, DeviceBuffers
from xentcli.backends.device.program import program
from xentcli.backends.protocol import Rows
from xentcli.backends.schema import Has, Totals
from xentcli.backends.segments import joined_segments, segment_table
from xentcli.dtypes import BYTE, FLOAT64, INT64, Array, DType

COUNTS = tuple(name for name, total in schema.totals().items() if total.kind != "row sum")
# The counts have this many copies, each in memory sectors of its own. Groups are spread over them, so that
# few contend and no copy overflows.
SLOTS = 64
SLOT_WORDS = -(-len(COUNTS) // 8) * 8
COUNT_BYTES = 4 * SLOTS * SLOT_WORDS
COUNT_MACROS = {"SLOTS": SLOTS, "SLOT_WORDS": SLOT_WORDS} | {f"COUNT_{n}": at for at, n in enumerate(COUNTS)}

# The second kernel leaves this many partial sums of each total.
PARTS = 128
THREADS = 512
# Up to this many rows, bringing their terms to the host is faster than a launch.
FEW_ROWS = 1024
# That kernel sums a long segment in stretches, so that it keeps the whole device busy.
LEAST_STRETCH, ROWS_OF_THREAD = 4096, 16


@cache
def sums_of(has: int) -> tuple[str, ...]:
    """Names a job's sums, in the order in which the row kernel writes their terms."""
    totals = schema.totals().items()
    return tuple(name for name, total in totals if total.kind == "row sum" and total.needs in Has(has))


def _stretch_stops(segment_ends: Array | None, rows: int) -> Array:
    if segment_ends is None:
        return np.zeros(0, INT64)
    step = max(LEAST_STRETCH, rows // (4 * PARTS))
    is_short = np.diff(segment_ends, prepend=0).max() <= step
    return segment_ends if is_short else np.union1d(segment_ends, np.arange(step, rows, step))


class PendingTotals:
    """Gathers the totals of all launches with this `call`, until `collect`.

    Its buffer holds the counts, then what the host is to add up, so that one copy brings both.
    """

    def __init__(self, work: Channel, buffers: DeviceBuffers, call: Any, real: DType, per_row: Rows) -> None:
        self._call, self._real, self._sums = call, real, sums_of(call.k.has)
        self._ends, self._table = per_row.segment_ends, per_row.segment_table
        self._segment_sums = 0 if self._ends is None else len(schema.segment_sums(call.k.has))
        self._on_host = not self._sums or call.rows <= FEW_ROWS or not work.device.has_float64
        line_bytes, part_bytes = call.rows * real.itemsize, 0
        if not self._on_host:
            self._stops = _stretch_stops(self._ends, call.rows)
            parts = len(self._sums) * PARTS + (1 + 2 * self._segment_sums) * len(self._stops)
            part_bytes = parts * FLOAT64.itemsize
        term_bytes = (len(self._sums) + self._segment_sums) * line_bytes
        buffer = buffers.get("totals", (COUNT_BYTES + part_bytes + term_bytes,), BYTE)
        self._results, call.counts = buffer[: COUNT_BYTES + (part_bytes or term_bytes)], work.adopt(buffer)
        call.terms = call.counts + COUNT_BYTES + part_bytes
        call.segment_terms = self._segment_sums and call.terms + len(self._sums) * line_bytes
        work.queue.clear(call.counts, COUNT_BYTES)

    def _add_on_device(self, work: Channel) -> None:
        call, threads, stretches = self._call, min(THREADS, work.device.max_threads), len(self._stops)
        team = min(threads, 1 << (call.rows // max(1, stretches) // ROWS_OF_THREAD).bit_length())
        groups = len(self._sums) * PARTS + -(-stretches // (threads // team))
        kernel = program("totals", self._real, PARTS=PARTS)
        adding = kernel.new_call(terms=call.terms, parts=call.counts + COUNT_BYTES, rows=call.rows, team=team)
        adding.sums, adding.segment_sums, adding.stretches = len(self._sums), self._segment_sums, stretches
        grid = Launch(groups, threads, threads * FLOAT64.itemsize)
        work.run(kernel, grid, adding, stops=self._stops if stretches else None)

    @np.errstate(all="ignore")
    def collect(self, work: Channel) -> Totals:
        """Fetches the totals, and the channel's other outputs too."""
        if not self._on_host:
            self._add_on_device(work)
        work.receive()
        work.download(fetched := np.empty(self._results.shape, BYTE), self._results)
        counts = fetched[:COUNT_BYTES].view(np.uint32).reshape(SLOTS, -1).sum(axis=0, dtype=np.int64)
        totals = dict(zip(COUNTS, counts.tolist(), strict=False))
        length, dtype = (self._call.rows, self._real) if self._on_host else (PARTS, FLOAT64)
        added, split = fetched[COUNT_BYTES:].view(dtype), len(self._sums) * length
        sums = added[:split].reshape(-1, length).sum(axis=1, dtype=FLOAT64)
        totals.update(zip(self._sums, sums.tolist(), strict=True))
        if self._table is not None:
            self._table[...] = self._segment_table(added[split:])
        return Totals(**totals)

    def _segment_table(self, fetched: Array) -> Array:
        if self._on_host:
            terms = fetched.reshape(self._segment_sums, -1)
            return segment_table(terms, (terms[0] != 0) | ~np.signbit(terms[0]), self._ends)
        table = fetched.reshape(-1, len(self._stops))
        if self._stops is self._ends:
            return table
        return joined_segments(table, self._stops.searchsorted(self._ends, "right"))
