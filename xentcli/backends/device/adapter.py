"""What the host pipeline needs from a device's library."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from xentcli.backends.device.program import Buildable
from xentcli.dtypes import BYTE, Array
from xentcli.errors import XentError


class Launch(NamedTuple):
    groups: int
    threads: int
    shared_bytes: int = 0


class Mark(Protocol):
    """A point in a queue."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Queue(ABC):
    """Work that runs in order, and may still be running when a call returns. Host arrays are contiguous."""

    # The stream, for libraries that take one.
    handle: int = 0

    @abstractmethod
    def upload(self, address: int, source: Array) -> None: ...

    @abstractmethod
    def download(self, target: Array, address: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def launch(self, kernel: Any, grid: Launch, argument: bytes) -> None: ...

    @abstractmethod
    def mark(self) -> Mark:
        """Done once the work queued so far is."""

    @abstractmethod
    def wait(self) -> None: ...

    def follow(self, stream: int) -> None:
        """Later work waits for what is queued so far on a stream of the caller's."""
        raise NotImplementedError


class Device(ABC):
    # The `--backend` and `--device` that choose it.
    backend: str
    index: int
    name: str
    has_float64: bool
    # The most threads in a group, a power of two, and the most shared memory.
    max_threads: int
    max_shared_bytes: int
    # Whether hot variants are worth their build time.
    specialises: bool
    # Whether buffers on the device take the host's memory.
    shares_host_memory: bool

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Surrounds all use of the device by a thread, and turns the library's failures into XentError."""

    @abstractmethod
    def build(self, program: Buildable) -> Any: ...

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, object]:
        """An address, and what keeps its memory. Raises MemoryError if there is no room."""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much could be allocated now."""

    def allocate_pinned(self, nbytes: int) -> Array:
        """Flat uint8 host memory that the device copies by itself, at the full speed of the bus."""
        return np.empty(nbytes, BYTE)


def no_such_device(backend: str, index: int, listing: str) -> XentError:
    return XentError(f"the {backend} backend has no device {index}; give --device one of {listing}")


def numbered(descriptions: list[str]) -> str:
    return "; ".join(f"{index}: {description}" for index, description in enumerate(descriptions))
