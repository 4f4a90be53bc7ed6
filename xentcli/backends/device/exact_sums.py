"""Exact sums by key on a device, so that only a small table travels to the host, and no column."""

from collections.abc import Sequence
from dataclasses import dataclass

from xentcli.backends import exact_sums
from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.dtypes import Array

THREADS = 512
# With more rows, a group's sum of 16-bit amounts could overflow.
MOST_ROWS_IN_GROUP, LEAST_ROWS_IN_GROUP = 1 << 15, 1 << 12
# Enough to fill a large GPU.
GROUPS = 512
SHARED_BYTES, MOST_COPIES = 48 << 10, 32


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


_TABLE = ("PLUS_INFINITIES", "MINUS_INFINITIES", "FIRST_DIGIT", "LOWEST_EXPONENT")
_LAYOUT = (
    ("ROW_COUNT", str(exact_sums.COUNT)),
    *((name, f"({getattr(exact_sums, name)})") for name in _TABLE),
)
SUM_BY_KEY = Program("sum_by_key", ("numbers.h", "exact_sums.h"), KeyedSum, _LAYOUT)


def sum_by_key(channels: Channels, keys: Sequence[exact_sums.Key], values: Array | None) -> Array:
    device, rows = channels.device, len(keys[0].array if values is None else values)
    table = exact_sums.new_table(keys, values)
    columns = table.shape[1]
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
