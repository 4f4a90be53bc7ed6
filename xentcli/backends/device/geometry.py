"""How rows are dealt to threads. A row's lanes fix the order of its sums, so only its width sets them."""

from typing import NamedTuple

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.call import CHUNK, Call
from xentcli.dtypes import DType

MIN_THREADS = 128
# A row gets a lane for each so many classes, as far as a group's size allows.
CLASSES_PER_LANE = 32
STRIDED_CLASSES_PER_LANE = 64
# Strided rows lie side by side, and a group takes at least this many to read them coalesced.
STRIDED_ROWS = 32
# A lane's sums are not compensated, so it adds no more chunks than this in one launch.
MAX_CHUNKS_PER_LANE = 64
# Up to this many lanes, a team's loads and stores are too short to be coalesced.
SHORT_ROW_LANES = 8


class Traffic(NamedTuple):
    """Bytes per class of each tile that a launch touches, or 0, and how often it reads them."""

    logits: int
    other: int
    output: int
    passes: int


def _max_lanes(device: Device, strided: bool) -> int:
    return device.max_threads // STRIDED_ROWS if strided else device.max_threads


def max_launch_width(device: Device, strided: bool) -> int:
    return _max_lanes(device, strided) * MAX_CHUNKS_PER_LANE * CHUNK


def deal_rows(device: Device, call: Call, real: DType, traffic: Traffic | None = None) -> Launch:
    """Sets the call's lanes and, given its traffic, stages what gains from shared memory and fits."""
    wanted = -(-call.width // (STRIDED_CLASSES_PER_LANE if call.strided else CLASSES_PER_LANE))
    call.lanes = min(1 << (wanted - 1).bit_length(), _max_lanes(device, bool(call.strided)))
    call.lane_bits = call.lanes.bit_length() - 1
    threads = max(min(MIN_THREADS, device.max_threads), call.lanes * (STRIDED_ROWS if call.strided else 1))
    rows = threads // call.lanes
    used = threads * (real.itemsize + 4)  # for lanes to exchange a value and a class

    def room(itemsize: int) -> int:
        nonlocal used
        # A copy is as misaligned as its original.
        size = -(-rows * call.width * itemsize // 16) * 16 + 16
        if not itemsize or used + size > device.max_shared_bytes:
            return 0
        used += size
        return used - size

    call.logits_room = call.other_room = call.output_room = 0
    short = call.lanes <= SHORT_ROW_LANES
    if traffic and not call.strided and call.width == call.tile_width and (short or traffic.passes > 1):
        call.logits_room = room(traffic.logits)
        call.other_room = room(traffic.other) if call.logits_room else 0
        call.output_room = room(traffic.output) if short else 0
    return Launch(-(-call.rows // rows), threads, used)
