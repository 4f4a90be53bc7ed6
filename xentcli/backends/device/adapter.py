"""What the host pipeline needs from a device's library."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from xentcli.backends.device.variants import Variant
from xentcli.dtypes import BYTE, Array
from xentcli.errors import XentError


class Buffer(NamedTuple):
    """Device memory, which lasts as long as `owner`."""

    address: int
    nbytes: int
    owner: Any


class Launch(NamedTuple):
    groups: int
    threads: int
    shared_bytes: int = 0


class Queue(ABC):
    """Work that runs in order, and may still be running when a call returns."""

    @abstractmethod
    def upload(self, target: Buffer, source: Array) -> None: ...

    @abstractmethod
    def download(self, target: Array, source: Buffer) -> None: ...

    @abstractmethod
    def launch(self, kernel: Any, grid: Launch, argument: bytes) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    def adopt(self, array: Array) -> int:
        """The address of an array on the device. Later work waits for the caller's work so far."""
        raise XentError("arrays on a GPU need backend='cuda'; or copy them to the host first")


class Device(ABC):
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
    def build(self, variant: Variant) -> Any: ...

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Raises MemoryError if there is no room."""

    def allocate_host(self, nbytes: int) -> Array:
        """Flat uint8 memory that the device copies fastest."""
        return np.empty(nbytes, BYTE)


def no_such_device(backend: str, index: int, listing: str) -> XentError:
    return XentError(f"the {backend} backend has no device {index}; give --device one of {listing}")


def numbered(descriptions: list[str]) -> str:
    return "; ".join(f"{index}: {description}" for index, description in enumerate(descriptions))
