"""Cutting tensors into blocks that are aligned to their chunks and fit the memory budget.

A *block* is a box that one thread takes as one piece of work. A *unit* is the smallest block that a plan
allows, and a *step* the shape of its blocks, a multiple of that.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, zip_longest
from math import lcm, prod
from typing import NamedTuple

from xentcli.errors import XentError
from xentcli.stores.boxes import Box, Shape, grown
from xentcli.stores.buffers import HUGE_PAGE, LEAST_ON_HUGE_PAGES
from xentcli.stores.protocol import Sink, TensorInfo

# How many adjacent bytes of a flat file to move at once, best first: each move costs a system call.
ADJACENT_BYTES = (64 << 10, 4 << 10, 0)
# Finer steps for when one file is in C order and another in Fortran order, and so compete.
OPPOSED_ADJACENT_BYTES = (64 << 10, 4 << 10, 2 << 10, 1 << 10, 512, 256, 128, 64, 32, 0)
# Each written file's name is kept until it is synced. Past `FEW_FILES`, that memory is counted.
FEW_FILES, BYTES_PER_FILE = 1 << 14, 512
# Smaller blocks than this do not hide Python's overhead, so small jobs are not cut further.
LEAST_SHARED_BYTES = 1 << 20
# A block may always take this much more than its unit, even if fewer threads then fit the budget.
LEAST_GROWTH_BYTES = 1 << 20
# The last so many of `candidate_units` are not aligned to the inputs.
UNALIGNED_UNITS = 2
# Each thread gets a few blocks, so that all end at about the same time.
BLOCKS_PER_THREAD = 4
# Blocks under way for each core, where they spend most of their time waiting for storage.
BLOCKS_PER_WAITING_CORE = 3
# With more threads than this, blocks grow in proportion.
THREADS_AT_PREFERRED_SIZE = 6


def as_option(size: int) -> tuple[int, str]:
    """Rounds up to whole MiB, or KiB if small. Returns the bytes, and their spelling for --memory."""
    bits, unit = (20, "MiB") if size > 1 << 20 else (10, "KiB")
    return (count := -(-size >> bits)) << bits, f"{count}{unit}"


class Budget(NamedTuple):
    memory: int
    threads: int

    @property
    def share(self) -> int:
        return self.memory // self.threads

    def require_room(self, block_memory: int) -> None:
        if block_memory > self.memory:
            needed = as_option(block_memory)[1]
            raise XentError(
                f"--memory is too small for the smallest block, which needs {needed}; "
                f"use --memory {needed}, or smaller chunks"
            )

    def workers(self, block_memory: int, waits: bool = False) -> int:
        """How many such blocks may be under way at once."""
        most = self.threads * (BLOCKS_PER_WAITING_CORE if waits else 1)
        return max(1, min(most, self.memory // max(1, block_memory)))

    def scaled(self, size: int) -> int:
        """Large and small blocks hold the GIL about equally long, so many threads need large ones."""
        return int(size * max(1, self.threads / THREADS_AT_PREFERRED_SIZE))

    def block_bytes(self, preferred: int, total: int) -> int:
        """The size to aim for: less than `preferred` where that gives every thread a few blocks."""
        shared = max(LEAST_SHARED_BYTES, total // (self.threads * BLOCKS_PER_THREAD))
        return min(self.scaled(preferred), shared)


class Grid(NamedTuple):
    """A shape cut into boxes of `step`, which are numbered in C order."""

    shape: Shape
    step: Shape

    @property
    def size(self) -> int:
        return prod(-(-size // step) for size, step in zip(self.shape, self.step, strict=True))

    def box(self, number: int) -> Box:
        spans = []
        for size, step in zip(self.shape[::-1], self.step[::-1], strict=True):
            number, position = divmod(number, -(-size // step))
            spans.append((position * step, min(size, (position + 1) * step)))
        return tuple(spans[::-1])


class Grids:
    """The boxes of several grids, numbered consecutively."""

    def __init__(self, grids: Iterable[Grid], chosen: Iterable[Sequence[int] | None] = ()) -> None:
        """`chosen` lists, for each grid, the numbers of the boxes to include, or is None for all."""
        self.grids = list(grids)
        pairs = zip_longest(self.grids, chosen)
        self.chosen = [range(grid.size) if numbers is None else numbers for grid, numbers in pairs]
        self.starts = [0, *accumulate(map(len, self.chosen))]
        self.size = self.starts[-1]

    def locate(self, number: int) -> tuple[int, Box]:
        which = bisect_right(self.starts, number) - 1
        return which, self.grids[which].box(int(self.chosen[which][number - self.starts[which]]))


def common_unit(shape: Shape, grids: Iterable[Shape | None]) -> Shape:
    """The smallest box that holds whole cells of every grid."""
    steps = [grid for grid in grids if grid is not None]
    return tuple(max(1, min(size, lcm(*(step[axis] for step in steps)))) for axis, size in enumerate(shape))


def rounded_up(least: Shape, unit: Shape, shape: Shape) -> Shape:
    """The smallest multiple of `unit` that holds `least`, clipped to `shape`."""
    return tuple(max(1, min(size, -(-a // u) * u)) for a, u, size in zip(least, unit, shape, strict=True))


def adjacent_sizes(tensors: Iterable[TensorInfo]) -> tuple[int, ...]:
    """The lengths of contiguous reads and writes to aim for in these tensors' flat files, best first."""
    orders = {tensor.fortran for tensor in tensors if tensor.flat}
    return OPPOSED_ADJACENT_BYTES if len(orders) > 1 else ADJACENT_BYTES


def adjacent_box(tensor: TensorInfo, adjacent_bytes: int) -> Shape:
    """The smallest box that has so many adjacent bytes, if the tensor is a flat file."""
    ones = (1,) * len(tensor.shape)
    elements = adjacent_bytes // tensor.dtype.itemsize
    return grown(ones, tensor.shape, elements, tensor.fortran) if tensor.flat else ones


def candidate_units(
    shape: Shape, lead: Shape | None, read: Shape, written: Shape, wishes: list[Shape]
) -> list[Shape]:
    """Units, best first. All are multiples of `written`, so that no two blocks write one chunk.

    `read` holds whole chunks of every input, and `lead` is the chunk of the input with the largest.
    First come units aligned to all chunks, one for each of `wishes`; then one aligned to `lead` alone
    among the inputs; then one aligned to none, whose chunks may be decoded once more along each axis.
    """
    aligned = common_unit(shape, [read, written])
    units = [rounded_up(wish, aligned, shape) for wish in wishes]
    unaligned = rounded_up(common_unit(shape, [lead]), written, shape)
    return [*units, common_unit(shape, [lead, written]), unaligned]


def first_fitting(costs: list[int], budget: Budget) -> int:
    """Returns the index of the best of `candidate_units`, given the memory that each needs.

    An aligned one that lets every thread work is best. Failing that, fewer threads on aligned blocks
    are quicker than all threads decoding chunks several times over.
    """
    aligned = range(len(costs) - UNALIGNED_UNITS)
    for numbers, limit in ((aligned, budget.share), (range(aligned[-1], len(costs)), budget.memory)):
        for number in numbers:
            if costs[number] <= limit:
                return number
    return costs.index(min(costs))


def grown_to_fit(
    unit: Shape, shape: Shape, elements: int, cost: Callable[[Shape], int], budget: Budget, fortran: bool
) -> Shape:
    """Returns a multiple of `unit`, of up to `elements` elements, whose `cost` fits a thread's share."""
    limit = max(budget.share, min(budget.memory, cost(unit) + LEAST_GROWTH_BYTES))
    while (step := grown(unit, shape, elements, fortran)) != unit and cost(step) > limit:
        elements = min(elements, prod(step)) * 3 // 4
    return step


def box_bytes(tensor: TensorInfo, elements: int) -> int:
    """The bytes that one thread needs to read or write a box of that many elements."""
    if tensor.on_device:
        return 0
    copies = 2 if tensor.fortran or tensor.remote else 1
    size = elements * tensor.dtype.itemsize
    rounding = HUGE_PAGE if isinstance(tensor, Sink) and size >= LEAST_ON_HUGE_PAGES else 0
    files = elements // prod(tensor.chunks) if isinstance(tensor, Sink) and tensor.chunks else 0
    return copies * (size + rounding) + tensor.overhead + BYTES_PER_FILE * max(0, files - FEW_FILES)
