"""The memory and streams of the emulated GPUs, and a count of what was asked of them.

Queued work runs as late as CUDA allows: only when something waits for it. So a missing wait is never
hidden by luck. It reads the bytes that new memory is filled with, which are NaN in every float type.
"""

import ctypes
import mmap
import threading
from collections import Counter, deque
from contextlib import contextmanager
from itertools import count
from weakref import WeakSet, WeakValueDictionary

GPUS, TOTAL_BYTES, SHARED_BYTES = 2, 85_017_493_504, 227 << 10
# As ON_HOST in intrinsics.h.
DEVICE_BIT = 1 << 62
POISON = 0xFF
# While work is only counted, larger allocations get an address but no memory.
MOST_BACKED_BYTES = 16 << 20

# What other programs leave free. Tests may lower it.
free_bytes = 78 << 30
# The GPUs on which this process has a context, which takes hundreds of MB there.
opened = set()
# The record that is being kept, if any.
record = None

_libc = ctypes.CDLL(None)
_lock = threading.RLock()
_handles = count(1 << 40, 1 << 36)
_allocations = WeakSet()
by_handle = WeakValueDictionary()


class CudaError(RuntimeError):
    status = 1


class Record:
    def __init__(self, only):
        self.only = only
        # How often the host stood still for unfinished work, and the bytes that crossed the bus.
        self.waits = self.moved_bytes = 0
        self.peak_bytes = 0
        # By kernel: its launches, and the groups of threads in them.
        self.launches, self.groups = Counter(), Counter()
        # The operations of matrix products, by the bytes of a factor's element.
        self.operations = Counter()


@contextmanager
def recording(only=None):
    """With `only`, no other kernel or product runs, and new memory holds zeros, so any size can be tried."""
    global record
    record = Record(only)
    try:
        yield record
    finally:
        record = None


def computes(kernel=None):
    """Without a name: whether everything runs."""
    return record is None or record.only is None or kernel in record.only


class _Thread(threading.local):
    def __init__(self):
        self.device, self.has_context = 0, False


thread = _Thread()


def use_device():
    """The calling thread's GPU, on which it gets a context if it has none."""
    thread.has_context = True
    opened.add(thread.device)
    return thread.device


def new_handle(owner):
    handle = next(_handles)
    by_handle[handle] = owner
    return handle


class Queue:
    """The work of one stream."""

    def __init__(self):
        self._work, self.queued, self.finished = deque(), 0, 0

    def put(self, work):
        with _lock:
            self._work.append(work)
            self.queued += 1

    def run(self, until):
        with _lock:
            while self.finished < until:
                self.finished += 1
                self._work.popleft()()

    def wait(self, until):
        """The host waits for the first `until` pieces of work."""
        if record and self.finished < until:
            record.waits += 1
        self.run(until)


def held_bytes():
    with _lock:
        return sum(allocation.nbytes for allocation in _allocations)


class Allocation:
    """It ends at a page that faults, and all of it faults once it is freed."""

    def __init__(self, nbytes):
        self.device, self.nbytes = use_device(), -(-nbytes // 16) * 16
        # False until its stream has reached it, if it was allocated in the order of a stream.
        self.ready = True
        held = held_bytes() + self.nbytes
        if held > free_bytes:
            raise MemoryError(f"out of memory allocating {nbytes:,} bytes")
        if record:
            record.peak_bytes = max(record.peak_bytes, held)
        self.ptr = self._mapped() if computes() or nbytes <= MOST_BACKED_BYTES else next(_handles)
        with _lock:
            _allocations.add(self)

    def _mapped(self):
        room = -(-self.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._pages = mmap.mmap(-1, room + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        _libc.mprotect(ctypes.c_void_p(start + room), mmap.PAGESIZE, 0)
        ctypes.memset(start, POISON if computes() else 0, room)
        return start + room - self.nbytes | DEVICE_BIT


def allocation_at(address, nbytes=1):
    with _lock:
        for allocation in _allocations:
            if allocation.ptr <= address <= allocation.ptr + allocation.nbytes - nbytes:
                return allocation
    raise CudaError(f"no allocation holds {nbytes} bytes at {address:#x}")


def on_host(address, nbytes):
    """Where the emulator keeps those bytes of a GPU."""
    if not allocation_at(address, nbytes).ready:
        raise CudaError("memory was used before its stream had allocated it")
    return address ^ DEVICE_BIT
