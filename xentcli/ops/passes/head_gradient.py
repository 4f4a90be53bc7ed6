"""The main pass of a job with --head-backprop or --head-bias-backprop, and the choice of how to sum those.

A small head's gradient is a statistic (head_sums.py). A large one's is written by a later pass
(head_classes.py), which has to compute the logits again. Where the whole gradient fits in memory, the main
pass spares it that: it adds the same slabs of rows in the same order, so the bits are the same.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from math import inf
from typing import Any

from xentcli.backends.products.protocol import BandProducts
from xentcli.backends.protocol import Totals
from xentcli.engine.job import Passes, Summary
from xentcli.engine.scratch import Scratch
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.provider import projection_of
from xentcli.ops.passes.head_classes import ClassPass, HeadOutputs, RowStates, TileSums
from xentcli.ops.passes.head_sums import HeadSums, in_slabs, sum_head_gradient
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.ops.statistics.statistic import Statistic, Tally
from xentcli.ops.statistics.totals import warn_of_rounding
from xentcli.stores.boxes import Shape

# Up to this many values are cheap to merge, to journal and to send from a worker.
MOST_SMALL_ELEMENTS = 1 << 20


class _SharedSums(Statistic[None]):
    """The whole gradient, in this process. Each block is a slab, and adds to a tile after those before it."""

    name = "shared sums"
    sees_gradient = True

    def __init__(self, summing: ClassPass) -> None:
        self.tiles = {tile: TileSums(summing) for tile in summing.tiles}
        self._most_under_way = summing.projection.multiplier.bands_at_once or inf
        self._changed, self._thread = threading.Condition(), threading.local()
        # The first block that has not ended, and the classes that it and later ones are done with.
        self._oldest = 0
        self._reached: dict[int, float] = {}

    @contextmanager
    def turn_of(self, number: int, space: Workspace) -> Iterator[None]:
        self._thread.number = number
        try:
            # Later blocks must not take all of a device's places, and there wait for this one.
            self._wait(number - self._most_under_way + 1, inf, space)
            yield
        finally:
            self._reach(inf)

    def see_gradient(self, band: Band, class_range: Span, products: BandProducts) -> None:
        self._wait(self._thread.number, class_range[1], band.space)
        self.tiles[class_range].add(class_range, products)
        self._reach(class_range[1])

    def _wait(self, number: float, classes: float, space: Workspace) -> None:
        """Until all blocks before that number are done with so many classes."""

        def is_due() -> bool:
            before = range(self._oldest, int(max(0, number)))
            return all(self._reached.get(each, 0) >= classes for each in before)

        with self._changed:
            if is_due():
                return
        with space.waiting(), self._changed:
            self._changed.wait_for(is_due)

    def _reach(self, classes: float) -> None:
        with self._changed:
            self._reached[self._thread.number] = classes
            while self._reached.get(self._oldest) == inf:
                del self._reached[self._oldest]
                self._oldest += 1
            self._changed.notify_all()


class HeadGradientPass(RowPass):
    shared: _SharedSums | None = None
    # The pass that follows this one, if any does.
    later: RowPass | ClassPass | None = None

    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        self.outputs = outputs = HeadOutputs(projection_of(self.pieces[0].logits), context)
        if self.math.classes * outputs.class_elements > MOST_SMALL_ELEMENTS:
            states = RowStates(self.math.listed, Scratch(context.stagings))
            self.plan(self.demands._replace(statistics=[*self.demands.statistics, states]))
            self.later = ClassPass(self, outputs, states)
            if context.options.scheduler or not self._share_sums(self.later):
                self._keep_slabs(self.later)
        elif not sum_head_gradient(self, outputs.wanted):
            self.later = self.without_outputs(ClassPass.name, [])
            sum_head_gradient(self.later, outputs.wanted)
        self.block_memory = max(self.block_memory, self.later.block_memory if self.later else 0)

    def _share_sums(self, later: ClassPass) -> bool:
        """Only if no thread is lost to them, and the outputs let each block be one slab."""
        budget, size, shared = self.demands.budget, later.class_bytes * self.math.classes, _SharedSums(later)
        planned = in_slabs(self, later.slab_shapes, shared, shared_bytes=size)
        writing = later.block_memory * min(budget.workers(later.block_memory), later.blocks)
        workers = min(budget.workers(self.block_memory), later.slabs.size)
        if (
            not planned
            or max(size + writing, workers * max(cut.memory for cut in planned[1])) > budget.memory
        ):
            return False
        self.unshared, self.shared = self.demands, shared
        self.use(*planned)
        return True

    def _keep_slabs(self, later: ClassPass) -> None:
        """For the same logits as with shared sums, since cuBLAS orders its sums by the shape of a band."""
        if self.backend.memory and (planned := in_slabs(self, later.slab_shapes)):
            self.use(*planned)

    def recut(self, cut: list[Shape]) -> bool:
        """Shared sums were lost with the interrupted attempt, so the later pass must make them."""
        if self.shared and isinstance(self.later, ClassPass):
            self.shared = None
            self.plan(self.unshared)
            self._keep_slabs(self.later)
        return super().recut(cut)

    def compute(self, number: int, space: Workspace) -> Tally:
        # A copy that serves another pass has other statistics.
        if self.shared is None or self.shared not in self.statistics.named:
            return super().compute(number, space)
        with self.shared.turn_of(number, space):
            return super().compute(number, space)

    def reported(self, context: Context) -> Passes[Summary]:
        summary = yield from super().reported(context)
        later, outputs = self.later, self.outputs
        if isinstance(later, ClassPass):
            later.main = self.without_outputs("", [later.states])
            if self.shared:
                later.summed = self.shared.tiles
            else:
                later.widen_blocks()
            rounding = yield later
            context.space.counts["bytes_written"] += sum(sink.nbytes for sink in outputs.sinks if sink)
        else:
            if later:
                later.math = self.math
            sums = (((yield later) if later else self.tally) or {}).get(HeadSums.name)
            parts = {(0, self.math.classes): sums} if sums else {}
            step = -(-MOST_SMALL_ELEMENTS // outputs.class_elements // outputs.unit) * outputs.unit
            written = (
                outputs.write(each, parts, context.space) for each in spans((0, outputs.classes), step)
            )
            rounding = reduce(Totals.plus, written)
        warn_of_rounding(rounding, self.math, context)
        return summary
