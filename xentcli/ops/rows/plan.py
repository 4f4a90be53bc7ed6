"""How a tensor of rows is cut up.

A *block* is one task and holds whole chunks of every output. It is done in *bands* of rows, each
in *tiles* of classes. The wide output is written in *spans* of classes.
"""

from functools import partial
from math import lcm, prod
from typing import NamedTuple

from xentcli.backends.protocol import Backend, RowMath, second_passes
from xentcli.dtypes import is_float
from xentcli.engine import plan
from xentcli.engine.plan import Budget
from xentcli.stores.boxes import Shape, replaced
from xentcli.stores.protocol import Sink, Source, Tensor

# Tile widths depend on the inputs' layout alone, which keeps results the same under any budget.
WIDEST_ROW = 1 << 18
WIDEST_STRIDED_ROW, STRIDED_TILE = 1024, 512
SHORT_ROW_BYTES, LEAST_TILE, MOST_TILE_BYTES = 64, 16, 16 << 20
# The labels and results of more rows than this fall out of the cache between NumPy's passes.
MOST_BAND_ROWS = 1 << 20
MOST_BLOCK_ROWS = 1 << 22
# Per row: a stored input with its widened and shifted copies; a result with its statistics.
ROW_INPUT_BYTES, ROW_RESULT_BYTES = 40, 48


class RowPlan(NamedTuple):
    # Both have 1 on the class axis.
    block: Shape
    band: Shape
    width: int
    span: int
    # Decoded tiles are kept for the second pass.
    hold: bool
    memory: int


def tile_width(shape: Shape, axis: int, wide: list[Source]) -> int:
    classes = shape[axis]
    chunked = [(source, source.chunks) for source in wide if source.chunks]
    if not chunked:
        along_rows = all(prod(s.shape[:axis] if s.fortran else s.shape[axis + 1 :]) == 1 for s in wide)
        if along_rows:
            return min(classes, WIDEST_ROW)
        return classes if classes <= WIDEST_STRIDED_ROW else STRIDED_TILE
    lead, chunks = chunked[0]
    column = prod(map(min, replaced(chunks, axis, 1), lead.shape)) * lead.dtype.itemsize
    width = min(classes, lcm(*(step[axis] for _, step in chunked)))
    if width * column > MOST_TILE_BYTES:
        width = min(classes, chunks[axis])
    group = classes if classes * lead.dtype.itemsize <= SHORT_ROW_BYTES else LEAST_TILE
    return min(classes, width * max(1, min(-(-group // width), MOST_TILE_BYTES // max(1, width * column))))


class RowTensors(NamedTuple):
    # The logits, then dense labels or a candidate.
    wide: list[Source]
    wide_sink: Sink | None
    # Those with one value, or the top k, for each row.
    narrow: list[Source]
    narrow_sinks: list[Sink]


class RowPlanner:
    def __init__(
        self,
        shape: Shape,
        axis: int,
        math: RowMath,
        top_k: int,
        tensors: RowTensors,
        backend: Backend,
        budget: Budget,
    ) -> None:
        self.shape, self.axis, self.math, self.top_k = shape, axis, math, top_k
        self.wide, self.wide_sink, self.narrow, self.narrow_sinks = tensors
        self.backend, self.budget = backend, budget
        self.frame = replaced(shape, axis, 1)
        self.wide_tensors: list[Tensor] = [*self.wide, *filter(None, [self.wide_sink])]

    def _framed(self, tensor: Tensor, step: Shape | None) -> Shape | None:
        """One of the tensor's grids, over the rows."""
        if step is None:
            return None
        step = tuple(1 if size == 1 else length for size, length in zip(tensor.shape, step, strict=True))
        if len(step) == len(self.shape):
            return replaced(step, self.axis, 1)
        return (*step[: self.axis], 1, *step[self.axis :])

    def _unit(self, tensors: list[Tensor]) -> Shape:
        return plan.common_unit(self.frame, [self._framed(tensor, tensor.chunks) for tensor in tensors])

    def _block(self, band: Shape, unit: Shape) -> Shape:
        written = self._unit([*self.narrow_sinks, *filter(None, [self.wide_sink])])
        aligned = plan.common_unit(self.frame, [unit, written])
        return plan.rounded_up(band, aligned if prod(aligned) <= MOST_BLOCK_ROWS else written, self.frame)

    def _copy_bytes(self, source: Source) -> int:
        """For each value of dense labels that are converted or broadcast."""
        return 8 * (not is_float(source.dtype) or prod(source.shape) < prod(self.shape))

    def _cost(self, band: Shape, unit: Shape, width: int, span: int) -> int:
        rows, math = prod(band), self.math
        cost = self.backend.scratch_bytes(math, rows, width, width < math.classes or self.top_k > 0)
        cost += rows * (ROW_RESULT_BYTES + ROW_INPUT_BYTES * len(self.narrow) + self.top_k * 20)
        cost += sum(source.overhead for source in self.narrow)
        for source in self.wide:
            cost += plan.box_bytes(source, rows * width)
            cost += rows * width * self._copy_bytes(source)
        if self.wide_sink:
            cost += plan.box_bytes(self.wide_sink, rows * span)
            cost += rows * width * self.wide_sink.dtype.itemsize * (span != width)
        block_rows = prod(self._block(band, unit))
        for sink in self.narrow_sinks:
            cost += plan.box_bytes(sink, (block_rows if sink.chunks else rows) * max(1, self.top_k))
        return cost

    def _candidates(self, width: int) -> list[tuple[Shape, int]]:
        """Smallest bands, each with its span, best first."""
        classes, sink = self.math.classes, self.wide_sink
        # A long run of per-row results is not worth more rows than a band would have anyway.
        most_rows = self._preferred_bytes() // (classes * self.wide[0].dtype.itemsize)
        runs, spans = [], []
        for run_bytes in plan.RUN_BYTES:
            wanted = [(tensor, run_bytes) for tensor in self.wide_tensors]
            wanted += [(t, min(run_bytes, most_rows * t.dtype.itemsize)) for t in self.narrow_sinks]
            each = [self._framed(tensor, plan.long_run(tensor, size)) or () for tensor, size in wanted]
            runs.append(tuple(map(max, zip(*each, strict=True))))
            least = plan.long_run(sink, run_bytes)[self.axis] if sink else 1
            unit = lcm(width, sink.chunks[self.axis]) if sink and sink.chunks else width
            spans.append(min(classes, -(-least // unit) * unit))
        coarsest = max(self.wide, key=lambda source: prod(source.chunks or ()))
        lead, written = self._unit([coarsest]), self._unit(list(filter(None, [sink])))
        units = plan.candidate_units(self.frame, lead, self._unit(list(self.wide)), written, runs)
        step = sink.chunks[self.axis] if sink and sink.chunks else 1
        return list(zip(units, [*spans, spans[-1], min(classes, -(-width // step) * step)], strict=True))

    def _preferred_bytes(self) -> int:
        """Of logits in a band."""
        sink, usual = self.wide_sink, self.backend.block_bytes
        if any(tensor.remote for tensor in self.wide_tensors):
            return usual * 2  # many requests in flight
        if any(source.chunks for source in self.wide):
            return usual // 2  # decoded chunks stay in the cache
        copied = any(t.fortran for t in self.wide_tensors) or (sink and (sink.flat or sink.chunks))
        # What is only mapped need not fit a cache.
        return usual if copied or self.math.strided else usual * 4

    def plan(self, job_bytes: int) -> RowPlan:
        lead, classes = self.wide[0], self.math.classes
        width = tile_width(self.shape, self.axis, self.wide)
        if all(tensor.on_device for tensor in self.wide_tensors):
            # A GPU's own arrays need no buffers, and it is fastest on all rows at once.
            everything = plan.common_unit(self.frame, [self.frame])
            return RowPlan(everything, everything, width, width, hold=False, memory=0)
        candidates = self._candidates(width)
        costs = [self._cost(unit, unit, width, span) for unit, span in candidates]
        unit, span = candidates[plan.first_fitting(costs, self.budget)]
        cost = partial(self._cost, unit=unit, width=width, span=span)
        rows = self.budget.block_bytes(self._preferred_bytes(), job_bytes) // (span * lead.dtype.itemsize)
        rows = min(rows, self.budget.scaled(MOST_BAND_ROWS))
        band = plan.grown_to_fit(unit, self.frame, rows, cost, self.budget, lead.fortran)
        held = prod(band) * (classes - width) * sum(s.dtype.itemsize + self._copy_bytes(s) for s in self.wide)
        twice = bool(second_passes(self.math, (), self.wide_sink is not None))
        costly = lead.remote or (lead.zarr is not None and not lead.zarr.chain.plain)
        hold = twice and costly and held > 0 and cost(band) + held <= self.budget.share
        return RowPlan(self._block(band, unit), band, width, span, hold, cost(band) + held * hold)
