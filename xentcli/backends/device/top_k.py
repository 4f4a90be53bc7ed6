"""Each row's K largest stored values, merged tile by tile. kernels/top_k.h has the method."""

from typing import Any

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channel, DeviceBuffers
from xentcli.backends.device.program import C_REALS, CHUNK, Program, program
from xentcli.backends.protocol import RowMath, Rows, Tile
from xentcli.device_array import on_device
from xentcli.dtypes import BYTE, FLOAT64, Array, DType, dtype_name

LEAST_THREADS, USUAL_THREADS, CLASSES_PER_THREAD = 32, 256, 64
# Lists up to this long are kept by insertion if their rows are strided, or have few classes.
MOST_INSERTED, FEW_CLASSES, VERY_FEW_CLASSES = 8, 64, 32
# Room for this many candidates for each class wanted. Only ties or a rare order of the classes need more.
CANDIDATES_PER_WANTED = 3
# For the candidates of all the rows of one launch, where shared memory is too small for them.
ROOM_BYTES, HOST_ROOM_BYTES = 256 << 20, 8 << 20
MOST_GROUPS = 1 << 30
FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def top_k_program(real: DType, by_insertion: bool = False, in_shared: bool = True) -> Program:
    c_type, key = C_REALS[real], "u64" if real == FLOAT64 else "u32"
    bits = {"Key": key, "BITS_OF": f"bits_of_{c_type}", "FROM_BITS": f"{c_type}_from_bits"}
    return program("top_k", real, **bits, BY_INSERTION=int(by_insertion), IN_SHARED=int(in_shared))


def _power_of_two_from(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


class TopLists:
    """Call `merge` on each tile in order to fill `top_logits`, and finally `receive` the indices."""

    def __init__(self, work: Channel, kept: DeviceBuffers, math: RowMath, per_row: Rows) -> None:
        """`kept` holds the buffers that last from tile to tile."""
        self._math, self._per_row = math, per_row
        given: dict[str, Array] = {"top_logits": per_row.top_logits, "top_indices": per_row.top_indices}
        self._lists = {
            name: a if on_device(a) else kept.get(name, a.shape, a.dtype) for name, a in given.items()
        }
        outer, k, inner = given["top_logits"].shape
        self._call = top_k_program(math.real).new_call(rows=outer * inner, inner=inner, k=k)
        work.fill(self._call, **self._lists, spare_bits=FRACTION_BITS[math.real.name])
        narrow = math.classes <= FEW_CLASSES or inner >= LEAST_THREADS
        self._inserts = math.classes <= VERY_FEW_CLASSES or (k <= MOST_INSERTED and narrow)

    def merge(self, work: Channel, tile: Tile, row_call: Any) -> None:
        """Finds the tile through `row_call`, and gives that the indices, which it blanks in bad rows."""
        call, real = self._call, self._math.real
        call.logits, call.logits_type = row_call.logits, row_call.logits_type
        row_call.top_indices = call.top_indices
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
        if call.sorts:
            self.receive(work, "top_logits")

    def receive(self, work: Channel, name: str) -> None:
        if not on_device(array := getattr(self._per_row, name)):
            work.download(array, self._lists[name])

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
            call.room = work.adopt(work.buffers.get("candidates", (batch, call.room_bytes), BYTE))
        for first_row in range(0, call.rows, batch):
            call.first_row = first_row
            grid = Launch(min(batch, call.rows - call.first_row), threads, shared_bytes)
            work.run(top_k_program(real, in_shared=in_shared), grid, call)
