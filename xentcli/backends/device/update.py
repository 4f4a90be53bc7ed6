"""Sums weighted terms on a device, with the kernels of kernels/update.h."""

from functools import cache

import numpy as np

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Program, program
from xentcli.backends.schema import TYPES
from xentcli.backends.terms import LEADING_MASK, MAGNIFIED, SHRUNK, TINY, Terms, UpdateCounts
from xentcli.dtypes import FLOAT32, Array, DType, dtype_name, is_float

THREADS = 256
VALUES_PER_THREAD = 32
# Groups are spread over this many sets of counters, so that few contend and none overflows.
COUNTER_SETS = 128
# A set takes this many 32-bit words, so that each has a memory sector of its own.
COUNTER_SET_WORDS = 8


@cache
def update_program(real: DType, hot_type: str = "", integers: bool = False) -> Program:
    """`hot_type` selects a faster build for a single term whose arrays all have that dtype."""
    return program(
        "update",
        real,
        INTEGERS=int(integers),
        GENERAL=int(not hot_type),
        HOT_TYPE=hot_type.upper(),
        VALUES_PER_THREAD=VALUES_PER_THREAD,
        COUNTER_SETS=COUNTER_SETS,
        COUNTER_SET_WORDS=COUNTER_SET_WORDS,
        TINY_VALUE=TINY.hex(),
        MAGNIFIED=MAGNIFIED.hex(),
        SHRUNK=SHRUNK.hex(),
        LEADING_MASK=hex(LEADING_MASK),
        **{f"{name.upper()}_WORD": word for word, name in enumerate(UpdateCounts._fields)},
    )


@np.errstate(over="ignore")
def sum_terms(channels: Channels, terms: Terms, output: Array) -> UpdateCounts:
    device, floats = channels.device, is_float(output.dtype)
    dtypes = {array.dtype for array in (terms.base, *terms.values, output) if array is not None}
    real = terms.real if floats else FLOAT32
    device.require(real, *dtypes)
    lone = len(terms.values) == 1 and terms.earlier is None and terms.last
    hot = device.specialises and floats and lone and len(dtypes) == 1 and real == FLOAT32
    kernel = update_program(real, dtype_name(output.dtype) if hot else "", not floats)
    call = kernel.new_call(length=len(terms.values[0]), term_count=len(terms.values), divisor=terms.divisor)
    call.relative, call.compensated, call.last = terms.relative, terms.compensated, terms.last
    counters = np.empty((COUNTER_SETS, COUNTER_SET_WORDS), np.uint32)
    threads = min(THREADS, device.max_threads)
    with channels.lend() as work:
        outputs = {"output": work.output("output", output), "counters": work.output("counters", counters)}
        work.fill(call, base=terms.base, earlier=terms.earlier, **outputs)
        work.queue.clear(call.counters, counters.nbytes)
        if hot or not floats:
            work.fill(call, value=terms.values[0], weight=terms.split_weights()[0][0])
        else:
            placed = [work.send(f"term {number}", value) for number, value in enumerate(terms.values)]
            weighted = zip(placed, terms.split_weights(), strict=True)
            table = [(work.adopt(a), *weight, TYPES.index(dtype_name(a.dtype))) for a, weight in weighted]
            # The layout must match `Term` in update.h.
            work.fill(call, terms=np.array(table, np.dtype(f"u8,{real.char},{real.char},i4", align=True)))
        work.run(kernel, Launch(-(-call.length // (threads * VALUES_PER_THREAD)), threads), call)
        work.receive()
    counts, sums = counters[:, :2], counters[:, 2:4].view(FLOAT32)
    return UpdateCounts(*counts.sum(axis=0).tolist(), *sums.sum(axis=0).tolist())
