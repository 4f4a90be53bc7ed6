"""What statistics take from a column on a device, so that only small tables travel to the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from xentcli.backends import exact_sums
from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.device_array import BIN_SHIFT, Moments
from xentcli.dtypes import BYTE, FLOAT64, Array

THREADS = 512
# With more rows, a group's sum of 16-bit amounts could overflow.
MOST_ROWS_IN_GROUP, LEAST_ROWS_IN_GROUP = 1 << 15, 1 << 12
# Enough to fill a large GPU.
GROUPS = 512
SHARED_BYTES, MOST_COPIES = 48 << 10, 32
WINDOW = 8192
BINS = 1 << 31 - BIN_SHIFT


@dataclass(slots=True)
class KeyedSum:
    rows: Long
    rows_in_group: Int
    table: Address
    columns: Int
    slots: Int
    # Of the table in shared memory; 0 where it does not fit.
    copies: Int
    values: Address
    value_size: Int
    # The two keys. One that is absent is 0 for every row.
    major: Address = 0
    major_kind: Int = 0
    major_size: Int = 0
    major_count: Long = 1
    minor: Address = 0
    minor_kind: Int = 0
    minor_size: Int = 0
    minor_count: Long = 1


@dataclass(slots=True)
class Spreading:
    rows: Long
    values: Address
    value_size: Int
    histogram: Address
    parts: Address


_TABLE = ("PLUS_INFINITIES", "MINUS_INFINITIES", "FIRST_DIGIT", "LOWEST_EXPONENT")
_LAYOUT = (
    ("ROW_COUNT", str(exact_sums.COUNT)),
    *((name, f"({getattr(exact_sums, name)})") for name in _TABLE),
)
SUM_BY_KEY = Program("sum_by_key", ("numbers.h", "sums.h"), KeyedSum, _LAYOUT)
SPREAD = Program(
    "spread", ("numbers.h", "spread.h"), Spreading, (("BIN_SHIFT", BIN_SHIFT), ("WINDOW", WINDOW))
)


def sum_by_key(channels: Channels, keys: Sequence[exact_sums.Key], values: Array | None) -> Array:
    device, rows = channels.device, len(keys[0].array if values is None else values)
    columns = exact_sums.table_width(None if values is None else values.dtype)
    table = np.empty((prod(key.size for key in keys), columns), np.int64)
    slots = columns + max(0, columns - exact_sums.FIRST_DIGIT)
    copy_bytes = 4 * len(table) * slots
    copies = min(MOST_COPIES, min(SHARED_BYTES, device.max_shared_bytes) // copy_bytes)
    rows_in_group = min(MOST_ROWS_IN_GROUP, max(LEAST_ROWS_IN_GROUP, rows // GROUPS))
    grid = Launch(-(-rows // rows_in_group), min(THREADS, device.max_threads), copies * copy_bytes)
    with channels.lend() as work:
        fields = [work.send(work.buffers, "summed", values), 0 if values is None else values.itemsize]
        for number, (array, size) in enumerate(keys):
            fields += [
                work.send(work.buffers, f"key {number}", array),
                ord(array.dtype.kind),
                array.itemsize,
                size,
            ]
        call = KeyedSum(rows, rows_in_group, work.reserve("table", table), columns, slots, copies, *fields)
        work.queue.clear(call.table, table.nbytes)
        work.run(SUM_BY_KEY, grid, call)
        work.receive("table", table)
    return table


@np.errstate(all="ignore")
def moments(channels: Channels, values: Array, live: int) -> Moments:
    """The kernel passes over every 0, since it cannot tell an ignored row's. Those that count join here."""
    threads = min(THREADS, channels.device.max_threads)
    groups = min(GROUPS, -(-len(values) // LEAST_ROWS_IN_GROUP))
    found = np.empty(4 * BINS + 4 * groups * FLOAT64.itemsize, BYTE)
    with channels.lend() as work:
        table = work.reserve("table", found)
        work.queue.clear(table, 4 * BINS)
        call = Spreading(len(values), work.adopt(values), values.itemsize, table, table + 4 * BINS)
        work.run(SPREAD, Launch(groups, threads, 4 * WINDOW + threads * FLOAT64.itemsize), call)
        work.receive("table", found)
    histogram = found[: 4 * BINS].view(np.uint32)
    counts, means, squares, peaks = found[4 * BINS :].view(FLOAT64).reshape(-1, 4).T
    zeros, mean = live - int(counts.sum()), (counts * means).sum() / live
    histogram[0] += zeros
    between = (counts * (means - mean) ** 2).sum() + zeros * mean * mean
    peak = peaks.max(initial=0 if zeros else -np.inf)
    return Moments(float(mean), float(squares.sum() + between), float(peak), histogram)
