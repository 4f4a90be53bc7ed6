"""How rows are dealt to threads. A row's lanes fix the order of its sums, so only its width sets them."""

from typing import NamedTuple

from xentcli.backends.device.adapter import Device, Grid
from xentcli.backends.device.job import CHUNK, Job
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


def deal_rows(device: Device, job: Job, real: DType, traffic: Traffic | None = None) -> Grid:
    """Sets the job's lanes and, given its traffic, stages what gains from shared memory and fits."""
    wanted = -(-job.width // (STRIDED_CLASSES_PER_LANE if job.strided else CLASSES_PER_LANE))
    job.lanes = min(1 << (wanted - 1).bit_length(), _max_lanes(device, bool(job.strided)))
    job.lane_bits = job.lanes.bit_length() - 1
    threads = max(min(MIN_THREADS, device.max_threads), job.lanes * (STRIDED_ROWS if job.strided else 1))
    rows = threads // job.lanes
    used = threads * (real.itemsize + 4)  # for lanes to exchange a value and a class

    def room(itemsize: int) -> int:
        nonlocal used
        # A copy is as misaligned as its original.
        size = -(-rows * job.width * itemsize // 16) * 16 + 16
        if not itemsize or used + size > device.max_shared_bytes:
            return 0
        used += size
        return used - size

    job.logits_room = job.other_room = job.output_room = 0
    short = job.lanes <= SHORT_ROW_LANES
    if traffic and not job.strided and job.width == job.tile_width and (short or traffic.passes > 1):
        job.logits_room = room(traffic.logits)
        job.other_room = room(traffic.other) if job.logits_room else 0
        job.output_room = room(traffic.output) if short else 0
    return Grid(-(-job.rows // rows), threads, used)
