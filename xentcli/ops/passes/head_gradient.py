"""The main pass of a job with --head-backprop or --head-bias-backprop, which chooses how to sum them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import reduce
from math import inf
from typing import Any

from xentcli.backends.products.protocol import BandProducts, Span
from xentcli.backends.protocol import Totals
from xentcli.engine.job import Passes, Summary
from xentcli.engine.scratch import SavedArrays
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.provider import projection_of
from xentcli.ops.passes.head_classes import ClassPass, HeadOutputs, RowStates, TileSums
from xentcli.ops.passes.head_sums import HeadSums, in_slabs, sum_head_gradient
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.statistics.statistic import Statistic, Tally
from xentcli.ops.statistics.totals import warn_of_rounding
from xentcli.stores.boxes import Shape

# Up to this many values are cheap to merge, to journal and to send from a worker.
MOST_SMALL_ELEMENTS = 1 << 20


class Strategy(Enum):
    """Where the gradient is summed. Either choice for a head adds the same slabs in the same order."""

    # A small head's gradient is a statistic (head_sums.py) of the main pass.
    SMALL_IN_MAIN_PASS = auto()
    # The outputs' chunks do not let a block be one slab, so a second pass over the rows has that statistic.
    SMALL_IN_LATER_PASS = auto()
    # A large head's gradient fits in memory, where all threads add to it. A `ClassPass` only writes it.
    LARGE_IN_MAIN_PASS = auto()
    # A `ClassPass` (head_classes.py) computes the logits again, and sums a few classes at a time.
    LARGE_IN_LATER_PASS = auto()


class _SharedSums(Statistic[None]):
    """The whole gradient in memory. Each block is one slab, and blocks add to each tile in block order."""

    name = "shared sums"
    sees_gradient = True

    def __init__(self, summing: ClassPass) -> None:
        self.tiles = {tile: TileSums(summing) for tile in summing.tiles}
        self._most_under_way = summing.projection.multiplier.bands_at_once or inf
        self._changed, self._thread = threading.Condition(), threading.local()
        # The first unfinished block, and how many classes it and each later block have added so far.
        self._oldest = 0
        self._reached: dict[int, float] = {}

    @contextmanager
    def turn_of(self, number: int, space: Workspace) -> Iterator[None]:
        self._thread.number = number
        try:
            # A device holds few bands at once. Later blocks must not fill it while they wait for this one.
            self._wait(number - self._most_under_way + 1, inf, space)
            yield
        finally:
            self._reach(inf)

    def see_gradient(self, band: Band, class_range: Span, products: BandProducts) -> None:
        self._wait(self._thread.number, class_range[1], band.space)
        self.tiles[class_range].add(class_range, products)
        self._reach(class_range[1])

    def _wait(self, number: float, classes: float, space: Workspace) -> None:
        """Waits until all blocks before `number` have added that many classes."""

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
    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        self.outputs = HeadOutputs(projection_of(self.pieces[0].logits), context)
        if self.math.classes * self.outputs.class_elements <= MOST_SMALL_ELEMENTS:
            self._plan_small()
        else:
            self._plan_large(context)

    def _plan_small(self) -> None:
        if sum_head_gradient(self, self.outputs.wanted):
            self.strategy = Strategy.SMALL_IN_MAIN_PASS
            return
        self.strategy = Strategy.SMALL_IN_LATER_PASS
        self.sums_pass = self.without_outputs(ClassPass.name, [])
        sum_head_gradient(self.sums_pass, self.outputs.wanted)
        self.block_memory = max(self.block_memory, self.sums_pass.block_memory)

    def _plan_large(self, context: Context) -> None:
        states = RowStates(self.math.listed, SavedArrays(context.stagings))
        self.unshared_demands = self.demands._replace(statistics=[*self.demands.statistics, states])
        self.plan(self.unshared_demands)
        self.class_pass = ClassPass(self, self.outputs, states)
        if context.options.scheduler or not self._try_sharing_sums():
            self._leave_sums_to_class_pass()
        self.block_memory = max(self.block_memory, self.class_pass.block_memory)

    def _try_sharing_sums(self) -> bool:
        """Fails if the sums would leave memory for fewer threads, or a block cannot be one slab."""
        budget, later = self.demands.budget, self.class_pass
        size, shared = later.class_bytes * self.math.classes, _SharedSums(later)
        if not (planned := in_slabs(self, later.slab_shapes, shared, shared_bytes=size)):
            return False
        workers = min(budget.workers(self.block_memory), later.slabs.size)
        summing = workers * max(cut.memory for cut in planned[1])
        writing = size + later.block_memory * min(budget.workers(later.block_memory), later.blocks)
        if max(summing, writing) > budget.memory:
            return False
        self.strategy, self.shared = Strategy.LARGE_IN_MAIN_PASS, shared
        self.use(*planned)
        return True

    def _leave_sums_to_class_pass(self) -> None:
        self.strategy = Strategy.LARGE_IN_LATER_PASS
        # A device still works in slabs, since the bits of cuBLAS's logits depend on the shape of a band.
        if self.backend.memory and (planned := in_slabs(self, self.class_pass.slab_shapes)):
            self.use(*planned)

    def use_block_shapes(self, shapes: list[Shape]) -> bool:
        if self.strategy is Strategy.LARGE_IN_MAIN_PASS:
            # The interrupted attempt's sums were only in its memory.
            self.plan(self.unshared_demands)
            self._leave_sums_to_class_pass()
        return super().use_block_shapes(shapes)

    def compute(self, number: int, space: Workspace) -> Tally:
        if self.strategy is not Strategy.LARGE_IN_MAIN_PASS:
            return super().compute(number, space)
        with self.shared.turn_of(number, space):
            return super().compute(number, space)

    def run_and_report(self, context: Context) -> Passes[Summary]:
        summary = yield from super().run_and_report(context)
        if self.strategy is Strategy.SMALL_IN_MAIN_PASS:
            rounding = self._write_small(self.tally, context.space)
        elif self.strategy is Strategy.SMALL_IN_LATER_PASS:
            self.sums_pass.math = self.math
            tally = yield self.sums_pass
            rounding = self._write_small(tally or {}, context.space)
        else:
            self.class_pass.main = self.without_outputs("", [self.class_pass.states])
            if self.strategy is Strategy.LARGE_IN_MAIN_PASS:
                self.class_pass.summed = self.shared.tiles
            else:
                self.class_pass.widen_blocks()
            rounding = yield self.class_pass
            context.space.counts["bytes_written"] += sum(sink.nbytes for sink in self.outputs.sinks if sink)
        warn_of_rounding(rounding, self.math, context)
        return summary

    def _write_small(self, tally: Tally, space: Workspace) -> Totals:
        outputs, sums = self.outputs, tally.get(HeadSums.name)
        parts = {(0, self.math.classes): sums} if sums else {}
        step = -(-MOST_SMALL_ELEMENTS // outputs.class_elements // outputs.unit) * outputs.unit
        written = (outputs.write(each, parts, space) for each in spans((0, outputs.classes), step))
        return reduce(Totals.plus, written)
