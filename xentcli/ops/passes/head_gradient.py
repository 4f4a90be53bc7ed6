"""The main pass of a job with --head-backprop or --head-bias-backprop, and the choice of how to sum those.

A small head's gradient is a statistic (head_sums.py). A large one's is written by a later pass
(head_classes.py), which has to compute the logits again. Where the whole gradient fits in memory, the main
pass spares it that: it adds the same runs of rows in the same order, so the bits are the same.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from math import inf
from typing import Any

from xentcli.backends.products.protocol import BandProducts
from xentcli.backends.protocol import RowMath
from xentcli.engine.job import Passes, Summary
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.passes.gradient_outputs import HeadOutputs
from xentcli.ops.passes.head_classes import ClassPass, RowStates, TileSums
from xentcli.ops.passes.head_sums import HeadSums, sum_head_gradient
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, Span
from xentcli.ops.rows.outputs import RowOutput
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistic, Tally
from xentcli.stores.boxes import Shape

# Up to this many values are cheap to merge, to journal and to send from a worker.
MOST_SMALL_ELEMENTS = 1 << 20


class _SharedSums(Statistic[None]):
    """The whole gradient, in this process. Each block is a run, and adds to a tile after those before it."""

    name = "shared sums"
    sees_gradient = True

    def __init__(self, summing: "ClassPass") -> None:
        self.tiles = {span: TileSums(summing, span) for span in summing.tiles}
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

    def see_gradient(self, band: Band, span: Span, products: BandProducts) -> None:
        self._wait(self._thread.number, span[1], band.space)
        self.tiles[span].add(products)
        self._reach(span[1])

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
    def __init__(
        self,
        context: Context,
        pieces: Sequence[Piece],
        math: RowMath,
        outputs: Mapping[str, RowOutput],
        statistics: Sequence[Statistic[Any]],
    ) -> None:
        self.outputs = HeadOutputs(pieces[0], context)
        is_small = math.classes * self.outputs.class_elements <= MOST_SMALL_ELEMENTS
        states = None if is_small else RowStates(math)
        super().__init__(context, pieces, math, outputs, [*statistics, self.outputs, *filter(None, [states])])
        self.later: RowPass | ClassPass | None = None
        if states:
            self.later = ClassPass(self, self.outputs, states)
            self._share_sums(self.later, context)
        elif not sum_head_gradient(self, self.outputs.wanted):
            self.later = self.without_outputs(ClassPass.name, [])
            sum_head_gradient(self.later, self.outputs.wanted)
        self.block_memory = max(self.block_memory, self.later.block_memory if self.later else 0)

    def _share_sums(self, later: ClassPass, context: Context) -> None:
        """Only if no thread is lost to them, and the outputs let each block be one run."""
        budget, size = context.budget, later.class_bytes * self.math.classes

        def takes(added: Statistic[None], shared_bytes: int) -> bool:
            trial, workers = copy(self), min(budget.workers(self.block_memory), later.runs.size)
            writing = shared_bytes + later.block_memory * min(
                budget.workers(later.block_memory), later.blocks
            )
            return (
                trial.fix_bands(later.run_shapes, added, 0, shared_bytes)
                and max(writing, trial.block_memory * max(1, workers)) <= budget.memory
                and self.fix_bands(later.run_shapes, added, 0, shared_bytes)
            )

        is_shared = not context.options.scheduler and takes(_SharedSums(later), size)
        if self.backend.memory and not is_shared:
            # For the same logits either way, since cuBLAS orders its sums by the shape of a band.
            takes(Statistic(), 0)

    @property
    def _shared_sums(self) -> _SharedSums | None:
        shared = (each for each in self.statistics if isinstance(each, _SharedSums) and each.sees_gradient)
        return next(shared, None)

    def recut(self, cut: list[Shape]) -> bool:
        """Shared sums were lost with the interrupted attempt, so the later pass must make them."""
        if shared := self._shared_sums:
            shared.sees_gradient = False
            self._use([self.planner.cut_into(number, run) for number, run in enumerate(self.cut)])
        return super().recut(cut)

    def compute(self, number: int, space: Workspace) -> Tally:
        if (shared := self._shared_sums) is None:
            return super().compute(number, space)
        with shared.turn_of(number, space):
            return super().compute(number, space)

    def reported(self, context: Context) -> Passes[Summary]:
        summary = yield from super().reported(context)
        if isinstance(later := self.later, ClassPass):
            later.follow(self, shared.tiles if (shared := self._shared_sums) else None)
            if not shared:
                later.widen_blocks(context.budget)
            bias, rounding = yield later
            self.outputs.finish(bias, rounding, self.math, context)
            context.space.counts["bytes_written"] += self.outputs.weight.nbytes if self.outputs.weight else 0
        else:
            if later:
                later.math = self.math
            tally = (yield later) if later else self.outputs.tally
            weight, bias = (tally or {}).get(HeadSums.name, (None, None))
            self.outputs.write_all(weight, bias, self.math, context)
        return summary
