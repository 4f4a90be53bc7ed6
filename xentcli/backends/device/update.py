"""Sums weighted terms on a device, with the kernels of kernels/update.h."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.call import type_code
from xentcli.backends.device.channel import Channels, require_float64
from xentcli.backends.device.program import Address, Float, Int, Long, Program, element_macros
from xentcli.backends.terms import LEADING_MASK, MAGNIFIED, SHRUNK, TINY, Terms, UpdateCounts
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_name, is_float

THREADS = 256
VALUES_PER_THREAD = 32
# Groups take turns among this many sets of counters, so that few contend and none wraps.
COUNTER_SETS = 128
# In 32-bit words: each set has a memory sector of its own.
COUNTER_SET_WORDS = 8


@dataclass(slots=True)
class UpdateCall:
    """backends/terms.py defines these."""

    base: Address
    earlier: Address
    output: Address
    counters: Address
    length: Long
    base_type: Int
    output_type: Int
    output_bytes: Int
    relative: Int
    compensated: Int
    last: Int
    divisor: Int
    # The general kernel reads a table of `Term`. The others take one term, and find it here.
    terms: Address = 0
    term_count: Int = 1
    value: Address = 0
    weight: Float = 0


@cache
def program(kernel: str, real: DType, hot_type: str = "") -> Program:
    """With `hot_type`, a faster build for one term where all arrays have that dtype."""
    settings = element_macros(real)
    settings |= {
        "GENERAL": int(not hot_type),
        "HOT_TYPE": hot_type.upper(),
        "VALUES_PER_THREAD": VALUES_PER_THREAD,
        "COUNTER_SETS": COUNTER_SETS,
        "COUNTER_SET_WORDS": COUNTER_SET_WORDS,
        "TINY_VALUE": TINY.hex(),
        "MAGNIFIED": MAGNIFIED.hex(),
        "SHRUNK": SHRUNK.hex(),
        "LEADING_MASK": hex(LEADING_MASK),
    }
    settings |= {f"{name.upper()}_WORD": word for word, name in enumerate(UpdateCounts._fields)}
    return Program(kernel, ("elements.h", "update.h"), UpdateCall, tuple(settings.items()))


@cache
def _term_layout(real: DType) -> DType:
    """`Term` of update.h."""
    return np.dtype([("address", "u8"), ("weight", real), ("rest", real), ("type", "i4")], align=True)


def _type_of(array: Array | None) -> int:
    return type_code(array) if array is not None and is_float(array.dtype) else 0


@np.errstate(over="ignore")
def sum_terms(channels: Channels, terms: Terms, output: Array) -> UpdateCounts:
    device, floats = channels.device, is_float(output.dtype)
    dtypes = {array.dtype for array in (terms.base, *terms.values, output) if array is not None}
    if floats and FLOAT64 in (terms.real, *dtypes):
        require_float64(device)
    lone = len(terms.values) == 1 and terms.earlier is None and terms.last
    hot = device.specialises and floats and lone and len(dtypes) == 1 and terms.real == FLOAT32
    length, threads = len(terms.values[0]), min(THREADS, device.max_threads)
    counters = np.zeros((COUNTER_SETS, COUNTER_SET_WORDS), np.uint32)
    with channels.lend() as channel:

        def send(role: str, array: Array | None) -> int:
            return channel.send(channel.buffers, role, array)

        call = UpdateCall(
            base=send("base", terms.base),
            earlier=send("earlier sums", terms.earlier),
            output=channel.reserve("output", output),
            counters=send("update counters", counters),
            length=length,
            base_type=_type_of(terms.base),
            output_type=_type_of(output),
            output_bytes=output.itemsize,
            relative=terms.relative,
            compensated=terms.compensated,
            last=terms.last,
            divisor=terms.divisor,
        )
        table = [
            (send(f"term {number}", value), *weight, _type_of(value))
            for number, (value, weight) in enumerate(zip(terms.values, terms.split_weights(), strict=True))
        ]
        if floats and not hot:
            call.terms, call.term_count = send("terms", np.array(table, _term_layout(terms.real))), len(table)
        else:
            call.value, call.weight = table[0][0], float(np.float32(table[0][1]))
        if floats:
            kernel = program("update_floats", terms.real, dtype_name(output.dtype) if hot else "")
        else:
            kernel = program("update_integers", FLOAT32)
        channel.run(kernel, Launch(-(-length // (threads * VALUES_PER_THREAD)), threads), call)
        channel.receive("output", output)
        channel.receive("update counters", counters)
    counts, sums = counters[:, :2], counters[:, 2:4].view(FLOAT32)
    return UpdateCounts(*counts.sum(axis=0).tolist(), *sums.sum(axis=0).tolist())
