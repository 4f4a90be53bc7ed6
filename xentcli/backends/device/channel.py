"""A queue with its reused buffers, lent to one call at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xentcli.backends.device.adapter import Buffer, Device, Launch
from xentcli.backends.device.call import COUNTERS, SLOTS, SUMS, Call, pack
from xentcli.backends.device.variants import Variant
from xentcli.backends.protocol import Totals
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, on_device
from xentcli.errors import XentError

# Enough for an upload, a kernel and a download to overlap while a fourth call is being queued.
# More threads than this wait their turn, which is what bounds the device's memory.
CHANNELS = 4
TOTALS_THREADS = 256
SUM_BYTES = len(SUMS) * SLOTS * 8
TALLY_BYTES = SUM_BYTES + len(COUNTERS) * SLOTS * 4


class DeviceBuffers:
    """Device buffers by role, each kept and grown to the largest size asked for."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_role: dict[str, Buffer] = {}

    def get(self, role: str, nbytes: int) -> Buffer:
        if role not in self._by_role or self._by_role[role].nbytes < nbytes:
            self._by_role.pop(role, None)  # first, so that old and new need not both fit
            try:
                self._by_role[role] = self._device.allocate(nbytes)
            except MemoryError:
                raise XentError(
                    f"{self._device.name} has no room for a buffer of {nbytes / 2**20:,.1f} MiB; "
                    "lower --memory, free the device's memory, or use another --device"
                ) from None
        return self._by_role[role]


class Kernels:
    """Each variant is built when first launched."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._built: dict[Variant, Any] = {}
        self._building = threading.Lock()

    def get(self, variant: Variant) -> Any:
        if variant not in self._built:
            if variant.real == FLOAT64:
                require_float64(self._device)
            with self._building:
                if variant not in self._built:
                    self._built[variant] = self._device.build(variant)
        return self._built[variant]


def require_float64(device: Device) -> None:
    if not device.has_float64:
        raise XentError(
            f"{device.name} has no float64, which float64 tensors, --from-probs and compare with "
            "--softcap need; use another --device, or --backend cpu"
        )


class Channel:
    def __init__(self, device: Device, kernels: Kernels) -> None:
        self.device, self.queue, self.buffers = device, device.new_queue(), DeviceBuffers(device)
        self._kernels = kernels
        self._tally = self.buffers.get("tally", TALLY_BYTES)
        self._zeros, self._host_tally = device.allocate_host(2 * TALLY_BYTES).reshape(2, -1)
        self._zeros[:] = 0
        # Sources of copies that may still be running.
        self._in_flight: list[Array] = []

    def send(self, buffers: DeviceBuffers, role: str, array: Array | None) -> int:
        """The address of the array's values on the device."""
        if array is None:
            return 0
        if on_device(array):
            return self.queue.adopt(array)
        buffer = buffers.get(role, array.nbytes)
        self._in_flight.append(array)
        self.queue.upload(buffer, array)
        return buffer.address

    def reserve(self, role: str, array: Array | None) -> int:
        """Where a kernel should write what `receive` then puts in the array."""
        if array is None:
            return 0
        return self.queue.adopt(array) if on_device(array) else self.buffers.get(role, array.nbytes).address

    def receive(self, role: str, array: Array | None) -> None:
        if array is not None and not on_device(array):
            self.queue.download(array, self.buffers.get(role, array.nbytes))

    def launch(self, variant: Variant, grid: Launch, call: Call) -> None:
        self.queue.launch(self._kernels.get(variant), grid, pack(call, variant.real))

    def start_totals(self, call: Call) -> None:
        self.queue.upload(self._tally, self._zeros)
        call.sums, call.counters = self._tally.address, self._tally.address + SUM_BYTES

    def totals(self, call: Call, real: DType) -> Totals:
        """Waits for all work, and gives the counters and the sums of the call's per-row terms."""
        terms = {total: field for total, field in SUMS.items() if getattr(call, field)}
        if terms and self.device.has_float64:
            threads = min(TOTALS_THREADS, self.device.max_threads)
            grid = Launch(min(SLOTS, -(-call.rows // threads)), threads, threads * 8)
            self.launch(Variant("totals", real), grid, call)
        self.queue.download(self._host_tally, self._tally)
        self.wait()
        sums = self._host_tally[:SUM_BYTES].view(FLOAT64).reshape(-1, SLOTS)
        counts = self._host_tally[SUM_BYTES:].view(np.uint32).reshape(-1, SLOTS).sum(axis=1, dtype=np.int64)
        with np.errstate(all="ignore"):
            totals = dict(zip((*SUMS, *COUNTERS), sums.sum(axis=1).tolist() + counts.tolist(), strict=True))
            if not self.device.has_float64:
                totals |= {total: self._sum_on_host(field, call.rows) for total, field in terms.items()}
        return Totals(**totals)

    def _sum_on_host(self, role: str, rows: int) -> float:
        terms = np.empty(rows, FLOAT32)
        self.receive(role, terms)
        self.wait()
        return float(terms.sum(dtype=FLOAT64))

    def wait(self) -> None:
        self.queue.wait()
        self._in_flight.clear()


class Channels:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._kernels = Kernels(device)
        self._idle: list[Channel] = []
        self._free = threading.Semaphore(CHANNELS)

    @contextmanager
    def lend(self) -> Iterator[Channel]:
        """All of the work is done on leaving, so the next call may use another queue."""
        with self._free, self.device.current():
            try:
                channel = self._idle.pop()
            except IndexError:
                channel = Channel(self.device, self._kernels)
            try:
                yield channel
            finally:
                channel.wait()
            # Not after a failure: its buffers may be what filled the device.
            self._idle.append(channel)
