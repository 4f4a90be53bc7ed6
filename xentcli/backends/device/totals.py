"""How a band's totals come back from a device.

The row kernel adds to the counts itself. For the sums it writes each row's term, and those are then added in
float64 and in a fixed order: by a second kernel, or on the host if they are few or the device has no float64.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from xentcli.backends import schema
from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.call import Call
from xentcli.backends.device.channel import Channel, DeviceBuffers
from xentcli.backends.device.program import Address, Long, Program
from xentcli.backends.schema import Has, Totals
from xentcli.dtypes import BYTE, FLOAT32, FLOAT64, DType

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


@dataclass
class TermSum:
    terms: Address
    parts: Address
    rows: Long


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
    """The totals of the launches from its making until `collect`.

    Its buffer holds the counts, then what the host is to add up, so that one copy brings both.
    """

    def __init__(self, work: Channel, buffers: DeviceBuffers, call: Call, real: DType) -> None:
        self._rows, self._real = call.rows, real
        self._sums = sums_of(int(call.constants["has"]))
        self._on_host = not self._sums or call.rows <= FEW_ROWS or not work.device.has_float64
        term_bytes = len(self._sums) * call.rows * real.itemsize
        part_bytes = 0 if self._on_host else len(self._sums) * PARTS * FLOAT64.itemsize
        self._fetched_bytes = COUNT_BYTES + (part_bytes or term_bytes)
        self._counts = call.counts = buffers.get("totals", COUNT_BYTES + part_bytes + term_bytes).address
        self._terms = call.terms = call.counts + COUNT_BYTES + part_bytes
        work.queue.clear(call.counts, COUNT_BYTES)

    def collect(self, work: Channel) -> Totals:
        """Waits for all of the channel's work."""
        if not self._on_host:
            threads = min(THREADS, work.device.max_threads)
            grid = Launch(len(self._sums) * PARTS, threads, threads * FLOAT64.itemsize)
            work.run(
                SUM_TERMS[self._real], grid, TermSum(self._terms, self._counts + COUNT_BYTES, self._rows)
            )
        fetched = np.empty(self._fetched_bytes, BYTE)
        work.queue.download(fetched, self._counts)
        work.wait()
        counts = fetched[:COUNT_BYTES].view(np.uint32).reshape(SLOTS, -1).sum(axis=0, dtype=np.int64)
        totals = dict(zip(COUNTS, counts.tolist(), strict=False))
        if self._sums:
            parts = fetched[COUNT_BYTES:].view(self._real if self._on_host else FLOAT64)
            with np.errstate(all="ignore"):
                sums = parts.reshape(len(self._sums), -1).sum(axis=1, dtype=FLOAT64)
            totals.update(zip(self._sums, sums.tolist(), strict=True))
        return Totals(**totals)
