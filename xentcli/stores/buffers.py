"""The memory that one thread reads into and writes from."""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.dtypes import BYTE, Array, DType
from xentcli.stores.boxes import Shape

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
LEAST_ON_HUGE_PAGES = 1 << 20


class PartialPage(NamedTuple):
    """The end of a segment that fills no whole page, and so cannot be part of a direct write."""

    path: str
    offset: int
    data: bytes


class Buffers:
    """One thread's memory, reused from block to block under slot names."""

    def __init__(self) -> None:
        # Each slot's memory and its address.
        self._slots: dict[str, tuple[Array, int]] = {}
        # Entered while this thread only waits for storage, so that another may use its core.
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        # State that a source keeps between reads into the same slot.
        self.memo: dict[str, Any] = {}
        # Files and folders that were written and are not yet synced.
        self.dirty: set[str] = set()
        # What direct writes have left out. It must be written before the files are synced.
        self.partial_pages: list[PartialPage] = []

    def take(self, slot: str, shape: Shape, dtype: DType, offset: int | None = None) -> Array:
        """Returns an array in the slot. Given a file offset, it is aligned for a direct write there."""
        size = prod(shape) * dtype.itemsize
        # A disk takes huge pages three times as fast. NumPy asks for them when it allocates 4 MiB.
        boundary = HUGE_PAGE if offset is not None and size >= LEAST_ON_HUGE_PAGES else PAGE
        if slot not in self._slots or len(self._slots[slot][0]) < size + 2 * boundary:
            self._slots.pop(slot, None)
            memory = np.empty(size + 2 * boundary, BYTE)
            self._slots[slot] = memory, memory.ctypes.data
        memory, address = self._slots[slot]
        return np.ndarray(shape, dtype, memory, -address % boundary + (offset or 0) % PAGE)
