"""Work that comes in numbered blocks, the room that a block runs in, and the record of those done."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, Protocol, Self

from xentcli.dtypes import Array
from xentcli.placement import to_host
from xentcli.stores.boxes import Box, extent
from xentcli.stores.buffers import Buffers, End
from xentcli.stores.chunks import Holes
from xentcli.stores.io.faults import failing_on_faults
from xentcli.stores.io.writing import write_ends
from xentcli.stores.protocol import Sink, Source

# Ends of direct writes that may wait to be written together.
MOST_ENDS = 512


class Partial(Protocol):
    """A block's small share of the summary."""

    def plus(self, other: Self) -> Self: ...

    def to_json(self) -> Any: ...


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
        """`counted` is the part of the box that nothing else in the job counts."""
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
        """An array to fill, which is the sink's own memory where that can be."""
        if (data := sink.view(box)) is not None:
            yield data
            self.counts["bytes_written"] += data.nbytes
        else:
            yield (data := sink.buffer(box, self, slot))
            self.write(sink, box, data)


class Outcome(NamedTuple):
    partial: Any
    counts: Counter[str]
    # The files and folders that the block wrote, which are not yet synced.
    dirty: set[str]
    # The parts of pages that its direct writes left out, which are not yet written.
    ends: list[End]


class Work(ABC):
    """A plain picklable value. A block writes only to staging, so running it twice is harmless."""

    blocks: int
    # What one thread needs.
    block_memory: int
    input_bytes: int
    # Decides which elements each block holds; a journal is good for one plan.
    plan: Any
    # On a GPU's arrays: threads would gain nothing, and lose the caller's stream and device.
    inline = False
    # Blocks wait for a disk or a network, so more of them than cores should be under way.
    waits = False

    @abstractmethod
    def compute(self, number: int, space: Workspace) -> Partial: ...

    @abstractmethod
    def partial(self, stored: Any = None) -> Partial:
        """From what `to_json` gave, or else the partial of no blocks."""

    def run(self, number: int, space: Workspace) -> Outcome:
        space.counts, space.dirty, space.ends, space.absent = Counter(), set(), [], []
        with failing_on_faults():
            partial = self.compute(number, space)
        return Outcome(partial, space.counts, space.dirty, space.ends)


class Ledger:
    """Merges outcomes in block order, so that totals do not depend on who finished first."""

    def __init__(self, partial: Any, done: int = 0, counts: dict[str, int] | None = None) -> None:
        self.partial, self.done, self.counts = partial, done, Counter(counts)
        self.changed = threading.Condition()
        self._early: dict[int, Outcome] = {}
        self._dirty: set[str] = set()
        self._ends: list[End] = []

    def record(self, number: int, outcome: Outcome) -> None:
        with self.changed:
            self._early[number] = outcome
            while (ready := self._early.pop(self.done, None)) is not None:
                self._dirty |= ready.dirty
                self._ends += ready.ends
                # One statement, so that an interrupt cannot leave a block half counted.
                merged = self.partial.plus(ready.partial), self.counts + ready.counts, self.done + 1
                self.partial, self.counts, self.done = merged
            self.changed.notify_all()
            if len(self._ends) >= MOST_ENDS:
                self.flush()

    def flush(self) -> None:
        """Write the ends that the recorded blocks have left."""
        with self.changed:
            write_ends(self._ends)
            self._ends = []

    def snapshot(self, dirty: set[str]) -> dict[str, Any]:
        """What a journal may say of the finished blocks, once `dirty` is synced. This adds to that set."""
        with self.changed:
            self.flush()
            dirty |= self._dirty
            self._dirty = set()
            done, partial, counts = self.done, self.partial, self.counts
        return {"done": done, "partial": partial.to_json(), "counts": counts}
