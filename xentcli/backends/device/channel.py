"""A channel is a device queue with reusable buffers. It is lent to one call at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np

from xentcli.backends.device.adapter import Device, Launch
from xentcli.backends.device.program import Program, type_members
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

    def get(self, role: str, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes = prod(shape) * dtype.itemsize
        if role not in self._by_role or self._by_role[role].size < nbytes:
            self._by_role.pop(role, None)  # free it first, so that old and new need not both fit
            self._by_role[role] = self._channels.allocate((nbytes,), BYTE)
        room = self._by_role[role]
        return DeviceArray(self._channels, room.address, shape, dtype, room.owner)


class Channel:
    def __init__(self, channels: "Channels") -> None:
        self.device, self.queue = channels.device, channels.device.new_queue()
        self._channels, self.buffers = channels, DeviceBuffers(channels)
        # `wait` resets these: the arrays that queued work may be using, the callers' streams that it waits
        # for, and the bytes allocated.
        self._in_flight: list[DeviceArray] = []
        self._followed: set[int] = set()
        self.allocated = 0
        # Host arrays, each with the buffer in which a kernel leaves its values.
        self._awaited: list[tuple[Array, DeviceArray]] = []

    def adopt(self, array: DeviceArray) -> int:
        """Returns the array's address, and makes later work wait for what its owner has queued so far."""
        if array.memory is not self._channels:
            raise XentError(f"an array is not on {self.device.name}, where the job runs; move it there")
        if array.stream is not None and array.stream not in self._followed:
            self.queue.follow(array.stream)
            self._followed.add(array.stream)
        self._in_flight.append(array)
        return array.address

    def send(self, role: str, array: Array, buffers: DeviceBuffers | None = None) -> DeviceArray:
        """Uploads a host array into `buffers`, by default the channel's own. A device array is not copied."""
        if isinstance(array, DeviceArray):
            return array
        placed = (buffers or self.buffers).get(role, array.shape, array.dtype)
        self.queue.upload(placed.address, array)
        return placed

    def fill(self, call: Any, buffers: DeviceBuffers | None = None, /, **members: Any) -> None:
        """Sets members of a kernel's argument. None becomes 0; an array is sent, and becomes its address."""
        for name, value in members.items():
            if isinstance(value, np.ndarray | DeviceArray):
                for member, code in type_members(type(call), name, value.dtype):  # type: ignore[arg-type]
                    setattr(call, member, code)
                value = self.adopt(self.send(name, value, buffers))
            setattr(call, name, 0 if value is None else value)

    def output(self, role: str, array: Array | None) -> Array | None:
        """Returns where a kernel should write the array's values. A host array gets them at `receive`."""
        if not isinstance(array, np.ndarray):
            return array
        self._awaited.append((array, landing := self.buffers.get(role, array.shape, array.dtype)))
        return landing

    def receive(self) -> None:
        while self._awaited:
            self.download(*self._awaited.pop())

    def download(self, target: Array, source: DeviceArray) -> None:
        self.queue.download(target, self.adopt(source))
        self.wait()

    def run(self, program: Program, grid: Launch, call: Any = None, /, **members: Any) -> None:
        """Launches the kernel with `call`, or a new argument, after setting `members` in it."""
        call = program.new_call() if call is None else call
        self.fill(call, **members)
        self.queue.launch(self._channels.kernel(program), grid, bytes(call))

    def wait(self) -> None:
        self.queue.wait()
        self._in_flight.clear()
        self._followed.clear()
        self.allocated = 0


class _Queueing(threading.local):
    # Within `Channels.queued`, the thread's channel.
    channel: Channel | None = None


class Channels(Memory):
    """A device's channels, kernels and allocations. `DeviceMemory` adds the rest of `Memory`."""

    def __init__(self, device: Device) -> None:
        self.device, self.backend, self.index = device, device.backend, device.index
        self._queueing, self._building = _Queueing(), threading.Lock()
        self._kernels: dict[Program, Any] = {}
        self._idle: list[Channel] = []
        # A semaphore, at a twentieth of the cost of Python's.
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(CHANNELS):
            self._turns.put(None)

    def kernel(self, program: Program) -> Any:
        """Builds the kernel on first use."""
        if program not in self._kernels:
            with self._building:
                if program not in self._kernels:
                    self._kernels[program] = self.device.build(program)
        return self._kernels[program]

    @contextmanager
    def queued(self) -> Iterator[None]:
        enclosing = self._queueing.channel
        with self.lend() as self._queueing.channel:
            try:
                yield
            finally:
                self._queueing.channel = enclosing

    @contextmanager
    def lend(self) -> Iterator[Channel]:
        """Lends a channel, and waits for its work on leaving, unless the thread is within `queued`.

        Copy no array meanwhile: that borrows a second channel, and threads could deadlock.
        """
        if channel := self._queueing.channel:
            yield channel
            if channel.allocated > MOST_UNWAITED_BYTES:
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
                # A channel that failed is dropped, since its buffers may be what filled the device.
                self._idle.append(channel)
        finally:
            self._turns.put(None)

    def run(self, program: Program, grid: Launch, call: Any = None, /, **members: Any) -> None:
        with self.lend() as work:
            work.run(program, grid, call, **members)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        if channel := self._queueing.channel:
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
