"""What a format provides: sources to read, and outputs that hand out sinks to write.

Sources and sinks are plain picklable values that hold no open file, and any thread may use them.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xentcli.dtypes import BYTE, Array, DType
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, extent

if TYPE_CHECKING:
    from xentcli.stores.formats.zarr.metadata import ArrayMetadata

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
LEAST_ON_HUGE_PAGES = 1 << 20
MAX_RANK = 32
MAX_ELEMENTS = 1 << 53


def checked_shape(shape: Any, name: str) -> Shape:
    """A shape from a file's header."""
    if not isinstance(shape, list | tuple) or any(type(size) is not int or size < 0 for size in shape):
        raise BadInputError(f"{name}: its header has no valid shape; the file is damaged, so save it again")
    if len(shape) > MAX_RANK:
        raise BadInputError(f"{name} has rank {len(shape)}, past the limit of {MAX_RANK}; reshape it")
    if prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise BadInputError(f"{name} claims over 2^53 elements, the limit; its header is probably damaged")
    return tuple(shape)


class End(NamedTuple):
    """The part of a page at either end of a direct write."""

    path: str
    offset: int
    data: bytes


class Buffers:
    """One thread's memory, reused from block to block under slot names."""

    def __init__(self, allocate: Callable[[int], Array] = lambda size: np.empty(size, BYTE)) -> None:
        self._allocate = allocate
        # Each with its address.
        self._slots: dict[str, tuple[Array, int]] = {}
        # Entered while this thread only waits for storage, so that another may use its core.
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        # What a source wants to find again when it is next read into the same slot.
        self.memo: dict[str, Any] = {}
        # Files and folders that were written and are not yet synced.
        self.dirty: set[str] = set()
        # To be written before those are synced.
        self.ends: list[End] = []

    def take(self, slot: str, shape: Shape, dtype: DType, offset: int | None = None) -> Array:
        """With the offset in a file that it is bound for, the array is placed for a direct write."""
        size = prod(shape) * dtype.itemsize
        # A disk takes huge pages three times as fast. NumPy asks for them when it allocates 4 MiB.
        boundary = HUGE_PAGE if offset is not None and size >= LEAST_ON_HUGE_PAGES else PAGE
        if slot not in self._slots or len(self._slots[slot][0]) < size + 2 * boundary:
            self._slots.pop(slot, None)
            memory = self._allocate(size + 2 * boundary)
            self._slots[slot] = memory, memory.ctypes.data
        memory, address = self._slots[slot]
        return np.ndarray(shape, dtype, memory, -address % boundary + (offset or 0) % PAGE)


class Tensor:
    """What planning needs to know of a source or a sink."""

    # As the user wrote it.
    name: str
    shape: Shape
    # In native byte order.
    dtype: DType
    # What is decoded or written as one piece; None if any box will do.
    chunks: Shape | None = None
    fortran = False
    # A flat file, which is slow to reach in short runs.
    flat = False
    # On an object store: all the chunks of a box are in flight at once.
    remote = False
    # An array in a GPU's memory.
    on_device = False
    # Bytes that a read or write takes beside the box itself.
    overhead = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def view(self, box: Box) -> Array | None:
        """The box as a C-contiguous array, if that takes no copy."""
        return None


class Source(Tensor, ABC):
    # The absolute paths or URLs that hold the data; none for an array in memory.
    paths: tuple[str, ...] = ()
    zarr: "ArrayMetadata | None" = None
    # The name of a stored type that xent can copy but not compute with.
    opaque: str | None = None

    @abstractmethod
    def read(self, box: Box, out: Array, buffers: Buffers, slot: str) -> list[Box]:
        """Fill the C-contiguous `out`. Returns the absent chunks that the box touches."""


class Sink(Tensor, ABC):
    def buffer(self, box: Box, buffers: Buffers, slot: str) -> Array:
        """The memory from which the box is best written."""
        return buffers.take(slot, extent(box), self.dtype, offset=0)

    @abstractmethod
    def write(self, box: Box, data: Array, buffers: Buffers) -> None:
        """Write C-contiguous data, which covers whole chunks. Doing so twice is harmless."""


class Container:
    """Named tensors. A lone array is the member with the empty name."""

    # The absolute path or URL; None for an array in memory.
    path: str | None = None
    # The member that the user named, if any.
    selected: str | None = None

    def __init__(self, name: str, members: dict[str, Source], path: str | None = None) -> None:
        self.name, self.members, self.path = name, members, path

    @property
    def chosen(self) -> dict[str, Source]:
        return self.members if self.selected is None else {self.selected: self.members[self.selected]}


class Wanted(NamedTuple):
    """A tensor to be written."""

    shape: Shape
    dtype: DType
    # The input whose layout it follows, and which of that input's axes it has.
    like: Source
    axes: tuple[int, ...]
    # For Zarr, where neither the user nor `like` gives chunks.
    default_chunks: Shape
    # It holds new values of `like`, not another quantity.
    same_quantity: bool = False


class Layout(NamedTuple):
    """What the user asked of Zarr outputs."""

    chunks: Shape | None
    compression: str | None
    zarr_format: int | None
    memory: int
    in_place: bool = False
    # The tensors are a container's, so `chunks` is for those of its rank alone.
    mixed_ranks: bool = False


class Place:
    """Where an output is being written. It is known only once staging begins, after planning."""

    root = ""
    # On an object store, where the root is the same for every attempt.
    attempt: str | None = None


class Output(ABC):
    """One file or folder in some format."""

    is_folder = False
    # Its version, where it has several.
    format = 0

    def __init__(self, name: str) -> None:
        self.name = name
        self.place = Place()
        self.sinks: dict[str, Sink] = {}

    @abstractmethod
    def create(self) -> None:
        """Make what the sinks write into, at `place.root`."""

    def seal(self) -> None:  # noqa: B027
        """Write what must come after the data."""

    def obstacle(self, path: str) -> str | None:
        """Why what is at `path` may not be overwritten by this output."""
        return None

    def update_parents(self, present: bool = True) -> None:  # noqa: B027
        """Tell the folders above that the output has come, or gone. This may be called twice."""
