"""How rows are dealt to threads, and what is staged in shared memory: the numbers to tune.

A row's *lanes* are the threads that share it. They fix the order of its sums, so nothing but the tile's
width, dtype and layout may set them.
"""

from typing import Any, NamedTuple

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.program import CHUNK
from xentcli.dtypes import DType

MIN_THREADS = 128
# A row gets one lane per this many bytes. With more, combining the lanes would cost more than reading.
BYTES_PER_LANE = 256
# A short row gets one lane per this many classes, up to the number that reads whole cache lines.
CLASSES_PER_LANE = 32
COALESCING_LANES = 8
STRIDED_CLASSES_PER_LANE = 64
# Strided rows lie side by side, and a group takes at least this many to read them coalesced.
STRIDED_ROWS = 32
# A lane's sums are not compensated, so it adds no more chunks than this in one launch.
MAX_CHUNKS_PER_LANE = 64
VECTOR_BYTES = 16


class Traffic(NamedTuple):
    """Bytes for each class in the arrays that a launch touches, or 0; and whether it reads them twice."""

    logits: int
    other: int = 0
    output: int = 0
    rereads: bool = False


def _max_lanes(device: Device, strided: bool) -> int:
    return device.max_threads // STRIDED_ROWS if strided else device.max_threads


def max_launch_width(device: Device, strided: bool) -> int:
    return _max_lanes(device, strided) * MAX_CHUNKS_PER_LANE * CHUNK


def _lanes(device: Device, width: int, itemsize: int, strided: bool) -> int:
    if strided:
        wanted = -(-width // STRIDED_CLASSES_PER_LANE)
    else:
        wanted = max(
            -(-width * itemsize // BYTES_PER_LANE), min(-(-width // CLASSES_PER_LANE), COALESCING_LANES)
        )
    return min(1 << (wanted - 1).bit_length(), _max_lanes(device, strided))


def deal_rows(device: Device, call: Any, real: DType, traffic: Traffic | None = None) -> Launch:
    """Sets the geometry in the row kernel's `call`. Without traffic, a launch reads no tile."""
    strided = call.k.strided
    call.lanes = _lanes(device, call.width, traffic.logits if traffic else real.itemsize, strided)
    call.lane_bits = call.lanes.bit_length() - 1
    call.threads = max(min(MIN_THREADS, device.max_threads), call.lanes * (STRIDED_ROWS if strided else 1))
    used = call.threads * (real.itemsize + 4)  # for lanes to exchange a value and a class
    call.aligned = call.stages_inputs = call.stages_output = call.unstaged = 0
    if traffic and not strided:
        call.aligned = all(
            (getattr(call, name) | call.tile_width * itemsize) % VECTOR_BYTES == 0
            for name, itemsize in zip(("logits", "other", "output"), traffic, strict=False)
            if itemsize
        )
        if call.width == call.tile_width:
            used = _stage(call, traffic, used, device.max_shared_bytes)
    return Launch(-(-call.rows // (call.threads // call.lanes)), call.threads, used)


def _stage(call: Any, traffic: Traffic, used: int, limit: int) -> int:
    """Assigns shared memory to the arrays that gain from it and fit. Returns the bytes then in use."""
    rows = call.threads // call.lanes

    def room(itemsize: int, classes: int) -> int:
        # Add slack, because the copy keeps the misalignment of its original.
        return itemsize and (rows * classes * itemsize // VECTOR_BYTES + 2) * VECTOR_BYTES

    scattered = call.lanes < COALESCING_LANES
    fitting = (limit - used - 4 * VECTOR_BYTES) // (rows * (traffic.logits + traffic.other))
    # Several rows are staged as one stretch of bytes. Rows reached through seats are not contiguous.
    in_one_stretch = fitting >= call.width and not (call.logits_seats or call.other_seats)
    if (traffic.rereads or scattered) and (in_one_stretch or rows == 1):
        classes = min(fitting, call.width)
        call.stages_inputs, call.unstaged = True, call.width - classes
        call.logits_room, call.other_room = used, used + room(traffic.logits, classes)
        used = call.other_room + room(traffic.other, classes)
    if scattered and traffic.output and used + room(traffic.output, call.width) <= limit:
        call.stages_output, call.output_room = True, used
        used += room(traffic.output, call.width)
    return used
