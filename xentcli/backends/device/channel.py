"""A queue with its reused buffers, lent to one call at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from queue import SimpleQueue
from typing import Any

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.program import Buildable, Program
from xentcli.backends.device.ring import LEAST_BYTES, Ring
from xentcli.device_array import DeviceArray, Memory
from xentcli.dtypes import BYTE, Array, DType
from xentcli.errors import XentError

# It takes this many threads, each copying into pinned memory, to fill a PCIe 5 bus. More wait their turn.
CHANNELS = 16
# Queued work keeps its arrays alive, so it is waited for once this much has been allocated meanwhile.
MOST_UNWAITED_BYTES = 256 << 20


class DeviceBuffers:
    """Device buffers by role, each kept and grown to the largest size asked for."""

    def __init__(self, channels: "Channels") -> None:
        self._channels = channels
        self._by_role: dict[str, DeviceArray] = {}

    def get(self, role: str, nbytes: int) -> DeviceArray:
        if role not in self._by_role or self._by_role[role].size < nbytes:
            self._by_role.pop(role, None)  # first, so that old and new need not both fit
            self._by_role[role] = self._channels.allocate((nbytes,), BYTE)
        if work := self._channels.queueing.channel:
            work.adopt(self._by_role[role])  # so that it outlives the work, even if it is replaced
        return self._by_role[role]


def require_float64(device: Device) -> None:
    if not device.has_float64:
        raise XentError(
            f"{device.name} has no float64, which float64 tensors, --from-probs and compare with "
            "--softcap need; use another --device, or --backend cpu"
        )


class Channel:
    def __init__(self, channels: "Channels") -> None:
        self.device, self.queue = channels.device, channels.device.new_queue()
        self._channels, self.buffers = channels, DeviceBuffers(channels)
        # What queued work may still be using.
        self._in_flight: list[Array] = []
        self._followed: set[int] = set()
        # Since the last wait: whether queued work reads or fills host memory, and the bytes of new arrays.
        self.uses_host, self.allocated = False, 0

    def adopt(self, array: DeviceArray | None) -> int:
        """The address of an array on the device, or 0. Later work waits for its owner's work so far."""
        if array is None:
            return 0
        if array.memory is not self._channels:
            raise XentError(f"an array is not on {self.device.name}, where the job runs; move it there")
        if array.stream is not None and array.stream not in self._followed:
            self.queue.follow(array.stream)
            self._followed.add(array.stream)
        self._in_flight.append(array)
        return array.address

    def upload(self, address: int, source: Array) -> None:
        # The caller may change the source before the work runs. On a GPU the ring copies a large one.
        source = source.copy() if source.nbytes < LEAST_BYTES else source
        self.uses_host |= self.device.shares_host_memory
        self._in_flight.append(source)
        self._channels.ring.upload(self.queue, address, source)

    def download(self, target: Array, address: int) -> None:
        self.uses_host = True
        self._channels.ring.download(self.queue, target, address)

    def send(self, buffers: DeviceBuffers, role: str, array: Array | None) -> int:
        """The address of a contiguous array's values on the device."""
        if array is None:
            return 0
        if isinstance(array, DeviceArray):
            return self.adopt(array)
        address = buffers.get(role, array.nbytes).address
        self.upload(address, array)
        return address

    def reserve(self, role: str, array: Array | None) -> int:
        """Where a kernel should write what `receive` then puts in the array."""
        if array is None:
            return 0
        return (
            self.adopt(array)
            if isinstance(array, DeviceArray)
            else self.buffers.get(role, array.nbytes).address
        )

    def receive(self, role: str, array: Array | None) -> None:
        if array is not None and not isinstance(array, DeviceArray):
            self.download(array, self.buffers.get(role, array.nbytes).address)

    def run(self, program: Program, grid: Launch, argument: Any) -> None:
        """`argument` is an instance of the program's dataclass."""
        self.queue.launch(self._channels.kernel(program), grid, program.packed(argument))

    def launch_packed(self, program: Buildable, grid: Launch, argument: bytes) -> None:
        self.queue.launch(self._channels.kernel(program), grid, argument)

    def wait(self) -> None:
        self.queue.wait()
        self._in_flight.clear()
        self._followed.clear()
        self.uses_host, self.allocated = False, 0


class _Queueing(threading.local):
    # Within `Channels.queued`, the thread's channel.
    channel: Channel | None = None


class Channels(Memory):
    """A device's channels, kernels and allocations. `DeviceMemory` adds the rest of `Memory`."""

    def __init__(self, device: Device) -> None:
        self.device, self.backend, self.index = device, device.backend, device.index
        self.ring, self.queueing = Ring(device), _Queueing()
        self._kernels: dict[Buildable, Any] = {}
        self._building = threading.Lock()
        self._idle: list[Channel] = []
        # A semaphore, at a twentieth of the cost of Python's.
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(CHANNELS):
            self._turns.put(None)

    def kernel(self, program: Buildable) -> Any:
        """Built when first launched."""
        if (kernel := self._kernels.get(program)) is not None:
            return kernel
        with self._building:
            if program not in self._kernels:
                self._kernels[program] = self.device.build(program)
        return self._kernels[program]

    @contextmanager
    def queued(self) -> Iterator[None]:
        enclosing = self.queueing.channel
        with self.lend() as self.queueing.channel:
            try:
                yield
            finally:
                self.queueing.channel = enclosing

    @contextmanager
    def lend(self) -> Iterator[Channel]:
        """All of the work is done on leaving, so the next call may use another queue; but see `queued`.

        Threads that each borrowed a second channel could wait for one another, so copy no array meanwhile.
        """
        if channel := self.queueing.channel:
            try:
                yield channel
            finally:
                if channel.uses_host or channel.allocated > MOST_UNWAITED_BYTES:
                    channel.wait()
            return
        self._turns.get()
        try:
            with self.device.current():
                try:
                    channel = self._idle.pop()
                except IndexError:
                    channel = Channel(self)
                try:
                    yield channel
                finally:
                    channel.wait()
                # Not after a failure: its buffers may be what filled the device.
                self._idle.append(channel)
        finally:
            self._turns.put(None)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        if channel := self.queueing.channel:
            channel.allocated += prod(shape) * dtype.itemsize
        return self.allocate(shape, dtype)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes = prod(shape) * dtype.itemsize
        try:
            with self.device.current():
                address, owner = self.device.allocate(max(1, nbytes))
        except MemoryError:
            raise XentError(
                f"{self.device.name} has no room for a buffer of {nbytes / 2**20:,.1f} MiB; "
                "lower --memory, free the device's memory, or use another --device"
            ) from None
        return DeviceArray(self, address, tuple(shape), dtype, owner)
