"""What the host pipeline needs from a device's library."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from xentcli.backends.device.program import Program
from xentcli.dtypes import FLOAT64, Array, DType
from xentcli.errors import XentError


class Launch(NamedTuple):
    groups: int
    threads: int
    shared_bytes: int = 0


class Queue(ABC):
    """Work that runs in order. Host arrays must be contiguous, and may be reused once a call returns."""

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
    def wait(self) -> None: ...

    def follow(self, stream: int) -> None:
        """Makes later work wait for what is queued so far on the caller's stream."""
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
    # Whether builds specialised for a call (see row_kernel.py) are worth their build time.
    specialises: bool
    # Whether buffers on the device take the host's memory.
    shares_host_memory: bool

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Surrounds all use of the device by a thread, and turns the library's failures into XentError."""

    @abstractmethod
    def build(self, program: Program) -> Any: ...

    @abstractmethod
    def new_queue(self) -> Queue: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Returns an address and the object that keeps it allocated, or raises MemoryError."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def require(self, *dtypes: DType) -> None:
        if not self.has_float64 and FLOAT64 in dtypes:
            raise XentError(
                f"{self.name} has no float64, which float64 tensors, merge, --from-probs and compare with "
                "--softcap need; use another --device, or --backend cpu"
            )


def check_index(backend: str, index: int, descriptions: list[str]) -> None:
    if not 0 <= index < len(descriptions):
        choices = numbered(descriptions)
        raise XentError(f"the {backend} backend has no device {index}; give --device one of {choices}")


def numbered(descriptions: list[str]) -> str:
    return "; ".join(f"{index}: {description}" for index, description in enumerate(descriptions))
