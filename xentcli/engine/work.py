"""A pass of numbered blocks, the workspace that a block runs in, and the ledger of finished blocks."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, TypeAlias

from xentcli.device_array import to_host
from xentcli.dtypes import Array
from xentcli.engine.journal import Record
from xentcli.engine.plan import Grids
from xentcli.engine.results import added, from_journal, to_journal
from xentcli.stores.boxes import Box, Shape, extent
from xentcli.stores.buffers import Buffers, PartialPage
from xentcli.stores.chunks import Holes
from xentcli.stores.io.faults import failing_on_faults
from xentcli.stores.io.writing import write_partial_pages
from xentcli.stores.protocol import Sink, Source

# This many partial pages may wait, to be written together.
MOST_PARTIAL_PAGES = 512


class Workspace(Buffers):
    """One thread's buffers, and its counts for the block in hand."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        # The absent chunks that the latest reads have met, each with its input's role and source.
        self.absent: list[tuple[str, Source, Holes]] = []

    def read(
        self, source: Source, box: Box, role: str, counted: Box | None, slot: str | None = None
    ) -> Array:
        """Reads a box. Only the part `counted` adds to the summary, so that nothing is counted twice."""
        data = source.view(box)
        if data is None:
            data = self.take(slot or role, extent(box), source.dtype)
            absent = source.read(box, data, self, role)
            if absent and counted is not None:
                self.absent += [(role, source, holes) for holes in absent]
                self.counts[f"missing {role}"] += sum(holes.starting_in(counted) for holes in absent)
        if counted is not None:
            self.counts["bytes_read"] += prod(extent(counted)) * source.dtype.itemsize
        return data

    def write(self, sink: Sink, box: Box, data: Array) -> None:
        sink.write(box, data if sink.on_device else to_host(data), self)
        self.counts["bytes_written"] += data.nbytes

    @contextmanager
    def writing(self, sink: Sink, box: Box, slot: str) -> Iterator[Array]:
        """Yields an array to fill, and then writes it. It is the sink's own memory if possible."""
        if (data := sink.view(box)) is not None:
            yield data
            self.counts["bytes_written"] += data.nbytes
        else:
            yield (data := sink.buffer(box, self, slot))
            self.write(sink, box, data)


class Outcome(NamedTuple):
    result: Any
    counts: Counter[str]
    # The files and folders that the block wrote, which are not yet synced.
    dirty: set[str]
    # The parts of pages that its direct writes left out, which are not yet written.
    partial_pages: list[PartialPage]


class Pass(ABC):
    """One reading of some inputs, in blocks whose results are merged in order.

    It is a plain picklable value. A block writes only to staging, so running it twice is harmless.
    results.py says what a result may be. A pass with no blocks has the result None.
    The journal may store it after the job has been sent it, so the job must not change it.
    """

    # Its key in the journal and its label in progress. It must be unique within the job.
    name: str
    grids: Grids
    # The bytes that one thread needs.
    block_memory: int
    input_bytes: int
    # If set, progress shows these rows instead of bytes. It suits passes that mostly compute.
    progress_rows = 0
    # True if blocks wait for a disk or a network, so that more of them than cores should be under way.
    waits = False
    # Blocks per thread that may start past the oldest unfinished one. This bounds the unmerged results.
    run_ahead = 8
    # The size of one block's result, if that is large.
    result_bytes = 0

    @property
    def blocks(self) -> int:
        return self.grids.size

    @property
    def block_shapes(self) -> list[Shape]:
        """The shape of the blocks of each grid, which decides what a block's number means."""
        return [grid.step for grid in self.grids.grids]

    def use_block_shapes(self, shapes: list[Shape]) -> bool:
        """Switches to an interrupted attempt's block shapes, and returns whether it could."""
        return shapes == self.block_shapes

    def try_resume(self, entry: Record) -> bool:
        """Re-plans the pass to match its entry in a journal, and returns whether it could."""
        return self.use_block_shapes([tuple(step) for step in entry["block_shapes"]])

    @abstractmethod
    def compute(self, number: int, space: Workspace) -> Any: ...

    def merge(self, earlier: Any, later: Any) -> Any:
        """Merges two results. It may change `earlier` and return that."""
        return added(earlier, later)

    def run(self, number: int, space: Workspace) -> Outcome:
        space.counts, space.dirty, space.partial_pages, space.absent = Counter(), set(), [], []
        with failing_on_faults():
            result = self.compute(number, space)
        return Outcome(result, space.counts, space.dirty, space.partial_pages)


class Ledger:
    """Merges a pass's outcomes in block order, so that its result does not depend on who finished first."""

    def __init__(self, work: Pass, entry: Record | None = None) -> None:
        """`entry` is what `snapshot` gave in an interrupted attempt."""
        self.work = work
        self.result = from_journal(entry) if entry else None
        self.done: int = entry["done"] if entry else 0
        self.counts: Counter[str] = Counter(entry["counts"] if entry else {})
        self.changed = threading.Condition()
        # True while a block is half merged. If an interrupt leaves it so, the result is not journalled.
        self.is_torn = False
        self._early: dict[int, Outcome] = {}
        self._dirty: set[str] = set()
        self._partial_pages: list[PartialPage] = []

    def record(self, number: int, outcome: Outcome) -> None:
        with self.changed:
            self._early[number] = outcome
            while not self.is_torn and (ready := self._early.pop(self.done, None)) is not None:
                self._dirty |= ready.dirty
                self._partial_pages += ready.partial_pages
                self.is_torn = True
                self.result = self.work.merge(self.result, ready.result) if self.done else ready.result
                self.counts.update(ready.counts)
                self.done += 1
                self.is_torn = False
            self.changed.notify_all()
            if len(self._partial_pages) >= MOST_PARTIAL_PAGES:
                self.flush()

    def flush(self) -> None:
        """Writes the partial pages that the recorded blocks have left."""
        with self.changed:
            write_partial_pages(self._partial_pages)
            self._partial_pages = []

    def snapshot(self, dirty: set[str]) -> Record | None:
        """Returns the pass's journal entry, and adds to `dirty` the paths that must be synced first."""
        with self.changed:
            if self.is_torn:
                return None
            self.flush()
            dirty |= self._dirty
            self._dirty = set()
            entry = {"block_shapes": self.work.block_shapes, "done": self.done, "counts": dict(self.counts)}
            return entry | to_journal(self.result)


# Given a ledger, `workers` and `tick`, it runs the blocks from `ledger.done` on and records each outcome.
# One process has at most `workers` blocks under way, and `tick` is called often, on the calling thread.
# Of several failures the earliest block's is raised, so that the message does not depend on timing.
Executor: TypeAlias = Callable[[Ledger, int, Callable[[], None]], None]
