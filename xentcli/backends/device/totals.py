"""How a band's totals come back from a device.

The row kernel adds to the counts itself. For the sums it writes each row's term, and those are then added in
float64 and in a fixed order: by a second kernel, or on the host if they are few or the device has no float64.
The sums over runs of rows go the same way.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from xentcli.backends import schema
from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.call import Call
from xentcli.backends.device.channel import Channel, DeviceBuffers
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.backends.protocol import Rows
from xentcli.backends.schema import Has, Totals
from xentcli.backends.segments import joined_segments, segment_table
from xentcli.dtypes import BYTE, FLOAT32, FLOAT64, INT64, Array, DType

COUNTS = tuple(name for name, total in schema.totals().items() if total.kind != "row sum")
# The counts have this many copies, each in memory sectors of its own. Groups take turns among them, so that
# few wait for one another and no copy wraps round.
SLOTS = 64
SLOT_WORDS = -(-len(COUNTS) // 8) * 8
COUNT_BYTES = 4 * SLOTS * SLOT_WORDS

# The second kernel leaves this many parts of each sum.
PARTS = 128
THREADS = 512
# Up to this many rows, bringing their terms to the host is faster than a launch.
FEW_ROWS = 1024
# That kernel also sums stretches of each run of rows.
LEAST_STRETCH, ROWS_OF_THREAD = 4096, 16


@dataclass
class TermSum:
    terms: Address
    parts: Address
    stops: Address
    rows: Long
    stretches: Long
    sums: Int
    segment_sums: Int
    # How many threads share a stretch.
    team: Int


SUM_TERMS = {
    real: Program("sum_terms", ("totals.h",), TermSum, (("real", c_type), ("PARTS", PARTS)))
    for real, c_type in ((FLOAT32, "float"), (FLOAT64, "double"))
}


@cache
def sums_of(has: int) -> tuple[str, ...]:
    """The sums that a job has, in the order in which the row kernel writes their terms."""
    totals = schema.totals().items()
    return tuple(name for name, total in totals if total.kind == "row sum" and total.needs in Has(has))


def count_macros() -> str:
    settings = {"SLOTS": SLOTS, "SLOT_WORDS": SLOT_WORDS} | {
        f"COUNT_{name}": at for at, name in enumerate(COUNTS)
    }
    return "".join(f"#define {name} {value}\n" for name, value in settings.items())


class PendingTotals:
    """The totals, and the sums over runs, of the launches from its making until `collect`.

    Its buffer holds the counts, then what the host is to add up, so that one copy brings both.
    """

    def __init__(self, work: Channel, buffers: DeviceBuffers, call: Call, real: DType, rows: Rows) -> None:
        self._rows, self._real, self._buffers, has = call.rows, real, buffers, int(call.constants["has"])
        self._segment_ends, self._segment_table = rows.segment_ends, rows.segment_table
        self._sums, self._segment_sums = (
            sums_of(has),
            0 if rows.segment_ends is None else len(schema.segment_sums(has)),
        )
        self._on_host = not self._sums or call.rows <= FEW_ROWS or not work.device.has_float64
        line_bytes, part_bytes = call.rows * real.itemsize, 0
        if not self._on_host:
            self._stops = _stretch_stops(rows.segment_ends, call.rows)
            parts = len(self._sums) * PARTS + (1 + 2 * self._segment_sums) * len(self._stops)
            part_bytes = parts * FLOAT64.itemsize
        term_bytes = (len(self._sums) + self._segment_sums) * line_bytes
        self._fetched_bytes = COUNT_BYTES + (part_bytes or term_bytes)
        self._counts = call.counts = buffers.get("totals", COUNT_BYTES + part_bytes + term_bytes).address
        self._terms = call.terms = call.counts + COUNT_BYTES + part_bytes
        call.segment_terms = self._segment_sums and call.terms + len(self._sums) * line_bytes
        work.queue.clear(call.counts, COUNT_BYTES)

    def _add_on_device(self, work: Channel) -> None:
        threads, stretches = min(THREADS, work.device.max_threads), len(self._stops)
        team = min(threads, 1 << (self._rows // max(1, stretches) // ROWS_OF_THREAD).bit_length())
        stops = work.send(self._buffers, "stretch stops", self._stops) if stretches else 0
        groups = len(self._sums) * PARTS + -(-stretches // (threads // team))
        sizes = self._rows, stretches, len(self._sums), self._segment_sums, team
        call = TermSum(self._terms, self._counts + COUNT_BYTES, stops, *sizes)
        work.run(SUM_TERMS[self._real], Launch(groups, threads, threads * FLOAT64.itemsize), call)

    @np.errstate(all="ignore")
    def collect(self, work: Channel) -> Totals:
        """Waits for all of the channel's work."""
        if not self._on_host:
            self._add_on_device(work)
        fetched = np.empty(self._fetched_bytes, BYTE)
        work.queue.download(fetched, self._counts)
        work.wait()
        counts = fetched[:COUNT_BYTES].view(np.uint32).reshape(SLOTS, -1).sum(axis=0, dtype=np.int64)
        totals = dict(zip(COUNTS, counts.tolist(), strict=False))
        parts = fetched[COUNT_BYTES:].view(self._real if self._on_host else FLOAT64)
        length = self._rows if self._on_host else PARTS
        parts, of_runs = parts[: len(self._sums) * length], parts[len(self._sums) * length :]
        sums = parts.reshape(-1, length).sum(axis=1, dtype=FLOAT64)
        totals.update(zip(self._sums, sums.tolist(), strict=True))
        if self._segment_table is not None:
            self._segment_table[...] = self._table_of_runs(of_runs)
        return Totals(**totals)

    def _table_of_runs(self, fetched: Array) -> Array:
        if self._on_host:
            terms = fetched.reshape(self._segment_sums, -1)
            return segment_table(terms, (terms[0] != 0) | ~np.signbit(terms[0]), self._segment_ends)
        table = fetched.reshape(-1, len(self._stops))
        if self._stops is self._segment_ends:
            return table
        return joined_segments(table, self._stops.searchsorted(self._segment_ends, "right"))


def _stretch_stops(segment_ends: Array | None, rows: int) -> Array:
    """Long runs are cut into stretches, so that they keep the whole device busy."""
    if segment_ends is None:
        return np.zeros(0, INT64)
    step = max(LEAST_STRETCH, rows // (4 * PARTS))
    is_short = np.diff(segment_ends, prepend=0).max() <= step
    return segment_ends if is_short else np.union1d(segment_ends, np.arange(step, rows, step))
