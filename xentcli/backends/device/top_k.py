"""Each row's K largest stored values, merged tile by tile. kernels/top_k.h has the method."""

from dataclasses import dataclass
from functools import cache

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.call import type_code
from xentcli.backends.device.channel import Channel, DeviceBuffers
from xentcli.backends.device.program import C_REALS, CHUNK, Address, Int, Long, Program, element_macros
from xentcli.backends.protocol import RowMath, Rows, Tile
from xentcli.device_array import on_device
from xentcli.dtypes import FLOAT64, Array, DType, dtype_name

LEAST_THREADS, USUAL_THREADS, CLASSES_PER_THREAD = 32, 256, 64
# Lists up to this long are kept by insertion if their rows are strided, or have few classes.
MOST_INSERTED, FEW_CLASSES, VERY_FEW_CLASSES = 8, 64, 32
# Room for this many candidates for each class wanted. Only ties or a rare order of the classes need more.
CANDIDATES_PER_WANTED = 3
# For the candidates of all the rows of one launch, where shared memory is too small for them.
ROOM_BYTES, HOST_ROOM_BYTES = 256 << 20, 8 << 20
MOST_GROUPS = 1 << 30
FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


@dataclass(slots=True)
class Selection:
    top_logits: Address
    top_indices: Address
    rows: Long
    inner: Long
    k: Int
    logits: Address = 0
    logits_type: Int = 0
    # Low bits of `real` that are 0 in every value so far.
    spare_bits: Int = 0
    # The tile's first class, and how many it has.
    start: Int = 0
    width: Int = 0
    # Entries of the list before and after this tile.
    listed: Int = 0
    wanted: Int = 0
    filters: Int = 0
    sorts: Int = 0
    capacity: Int = 0
    sort_length: Int = 0
    counter_bytes: Int = 0
    first_row: Long = 0
    room: Address = 0
    room_bytes: Long = 0


@cache
def top_k_program(real: DType, by_insertion: bool = False, in_shared: bool = True) -> Program:
    c_type = C_REALS[real]
    settings = element_macros(real) | {
        "Key": "u64" if real == FLOAT64 else "u32",
        "BITS_OF": f"bits_of_{c_type}",
        "FROM_BITS": f"{c_type}_from_bits",
        "BY_INSERTION": int(by_insertion),
        "IN_SHARED": int(in_shared),
    }
    return Program("top_k", ("elements.h", "top_k.h"), Selection, tuple(settings.items()))


def _power_of_two_from(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


class TopLists:
    """`merge` each tile in order; that fills `rows.top_logits`. Then `receive_classes`."""

    def __init__(self, work: Channel, kept: DeviceBuffers, math: RowMath, rows: Rows) -> None:
        """`kept` are buffers that last from tile to tile."""
        self._math, self._rows = math, rows

        def place(role: str, array: Array) -> int:
            return work.adopt(array) if on_device(array) else kept.get(role, array.nbytes).address

        assert rows.top_logits is not None
        k = rows.top_logits.shape[1]
        self.classes_address = place("top classes", rows.top_indices)
        values_address = place("top values", rows.top_logits)
        self._call = Selection(values_address, self.classes_address, rows.outer * rows.inner, rows.inner, k)
        self._call.spare_bits = FRACTION_BITS[math.real.name]
        narrow = math.classes <= FEW_CLASSES or rows.inner >= LEAST_THREADS
        self._inserts = math.classes <= VERY_FEW_CLASSES or (k <= MOST_INSERTED and narrow)

    def merge(self, work: Channel, tile: Tile, logits_address: int) -> None:
        call, real = self._call, self._math.real
        call.logits, call.logits_type = logits_address, type_code(tile.logits)
        call.start, call.width = tile.start, tile.logits.shape[1]
        call.listed, call.wanted = min(call.k, call.start), min(call.k, call.start + call.width)
        call.sorts = call.start + call.width == self._math.classes
        # Whole numbers of up to 16 bits fit in the fraction of a float32.
        used_bits = FRACTION_BITS.get(dtype_name(tile.logits.dtype), 16)
        call.spare_bits = max(0, min(call.spare_bits, FRACTION_BITS[real.name] - used_bits))
        if self._inserts:
            threads = min(USUAL_THREADS, work.device.max_threads)
            work.run(top_k_program(real, by_insertion=True), Launch(-(-call.rows // threads), threads), call)
        else:
            self._select(work)
        if call.sorts and not on_device(self._rows.top_logits):
            work.download(self._rows.top_logits, call.top_logits)

    def receive_classes(self, work: Channel) -> None:
        if not on_device(self._rows.top_indices):
            work.download(self._rows.top_indices, self.classes_address)

    def _select(self, work: Channel) -> None:
        call, device, real = self._call, work.device, self._math.real
        call.sort_length = max(CHUNK, _power_of_two_from(call.wanted))
        filtered = CANDIDATES_PER_WANTED * call.wanted
        # A threshold needs twice as many maxima as classes are wanted, and pays only if it leaves most out.
        call.filters = call.width > 2 * filtered and 2 * call.wanted <= CHUNK * device.max_threads
        for_list = call.sort_length // CHUNK * (2 if call.filters else 1)
        for_tile = min(USUAL_THREADS, _power_of_two_from(call.width // CLASSES_PER_THREAD))
        threads = min(device.max_threads, max(LEAST_THREADS, for_list, for_tile))
        gathered = max(filtered, CHUNK * threads) if call.filters else -(-call.width // CHUNK) * CHUNK
        call.capacity = gathered + call.listed
        call.counter_bytes = 16 + 4 * threads
        sort_bytes = call.sort_length * 9 // 8 * 2 * real.itemsize
        call.room_bytes = -(-(sort_bytes + call.capacity * (real.itemsize + 4)) // 16) * 16

        in_shared = call.counter_bytes + call.room_bytes <= device.max_shared_bytes
        batch, shared_bytes = MOST_GROUPS, call.counter_bytes + call.room_bytes * in_shared
        if not in_shared:
            allowed = HOST_ROOM_BYTES if device.shares_host_memory else ROOM_BYTES
            batch = min(call.rows, max(1, allowed // call.room_bytes))
            call.room = work.buffers.get("candidates", batch * call.room_bytes).address
        for first_row in range(0, call.rows, batch):
            call.first_row = first_row
            grid = Launch(min(batch, call.rows - call.first_row), threads, shared_bytes)
            work.run(top_k_program(real, in_shared=in_shared), grid, call)
