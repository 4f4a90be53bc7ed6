"""Cutting a piece into blocks, bands and tiles that suit its tensors and fit the memory budget.

A *block* is one task, and holds whole chunks of every output. It is done in *bands* of rows, and each
band in *tiles* of classes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import product
from math import lcm, prod
from typing import Any, NamedTuple

from xentcli.backends.protocol import Backend, RowMath, compares_again, second_passes
from xentcli.backends.schema import COLUMNS
from xentcli.engine import plan
from xentcli.engine.plan import Budget
from xentcli.ops.logits.provider import Stored, Tiling, output_bytes
from xentcli.ops.rows.piece import GRADIENT, Piece
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import Shape, grown, replaced
from xentcli.stores.io.reading import LEAST_MAPPED
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Source, TensorInfo

# Tile widths depend on the inputs' layout alone, which keeps results the same under any budget.
WIDEST_ROW = 1 << 18
WIDEST_STRIDED_ROW, STRIDED_TILE = 1024, 512
SHORT_ROW_BYTES, LEAST_TILE, MOST_TILE_BYTES = 64, 16, 16 << 20
# The labels and results of more rows than this fall out of the cache between NumPy's passes.
MOST_BAND_ROWS = 1 << 20
# Under --missing skip, one stored chunk costs the work of a whole band.
MOST_SPARSE_BAND_ROWS = 1 << 16
MOST_BLOCK_ROWS = 1 << 22
TINY_BYTES = 64 << 10
# For each row: a stored input with its widened and shifted copies; its results; one of its top k.
ROW_INPUT_BYTES, ROW_RESULT_BYTES, TOP_ENTRY_BYTES = 40, 48, 20


class Cut(NamedTuple):
    """How a piece is cut up. `block` and `band` have 1 on the class axis."""

    block: Shape
    band: Shape
    tiling: Tiling
    # What one thread needs, in bytes.
    memory: int
    # Bands also end at these places on axis 0, since one that spans two files could not be mapped.
    file_starts: Sequence[int] = ()


def tile_width(shape: Shape, axis: int, sources: list[Source]) -> int:
    """Whole rows where they are short enough; else whole chunks, joined if they have few classes."""
    classes = shape[axis]
    chunked = [(source, source.chunks) for source in sources if source.chunks]
    if not chunked:
        along_rows = all(prod(s.shape[:axis] if s.fortran else s.shape[axis + 1 :]) == 1 for s in sources)
        if along_rows:
            return min(classes, WIDEST_ROW)
        return classes if classes <= WIDEST_STRIDED_ROW else STRIDED_TILE
    lead, chunks = chunked[0]
    class_bytes = prod(map(min, replaced(chunks, axis, 1), lead.shape)) * lead.dtype.itemsize
    width = min(classes, lcm(*(step[axis] for _, step in chunked)))
    if width * class_bytes > MOST_TILE_BYTES:
        width = min(classes, chunks[axis])
    wanted = classes if classes * lead.dtype.itemsize <= SHORT_ROW_BYTES else LEAST_TILE
    joined = min(-(-wanted // width), MOST_TILE_BYTES // max(1, width * class_bytes))
    return min(classes, width * max(1, joined))


class RowPlanner:
    """What the pieces of a pass have in common."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        math: RowMath,
        statistics: Sequence[Statistic[Any]],
        top_k: int,
        backend: Backend,
        budget: Budget,
    ) -> None:
        self.pieces, self.math, self.statistics, self.top_k = pieces, math, statistics, top_k
        self.backend, self.budget = backend, budget
        # Which the threads share. Of the first input that comes in tiles, and never of a far smaller top k.
        self.job_bytes = sum(each.pairing.part_of(each.providers[-1].role).nbytes for each in pieces)

    def cut(self, number: int, block: Shape | None = None) -> Cut:
        """Of that piece. `block` is given where an interrupted attempt has settled it."""
        cut = _PiecePlanner(self, number, block).cut(self.job_bytes)
        starts = _file_starts(self.pieces[number])
        return cut._replace(file_starts=starts) if starts else cut

    def cut_into(self, number: int, band: Shape) -> Cut:
        """The same with bands of exactly that shape, for a piece whose logits come from a head."""
        return _PiecePlanner(self, number, None).cut_computed(prod(band), prod(band), self.job_bytes, band)


def _file_starts(piece: Piece) -> list[int]:
    """Where a pattern's files begin, if they are large enough to be mapped and bands may end there."""
    if not piece.axis or (piece.wide_sink and piece.wide_sink.chunks):
        return []
    joined = [p.source for p in piece.providers if isinstance(p, Stored) and isinstance(p.source, Joined)]
    if not joined:
        return []
    mapped = [each for each in joined if each.flat and each.nbytes >= len(each.parts) * 4 * LEAST_MAPPED]
    first, length = piece.pairing.start, piece.frame[0]
    within = (
        each.starts[bisect_right(each.starts, first) : bisect_left(each.starts, first + length)]
        for each in mapped
    )
    return sorted({start - first for starts in within for start in starts})


def _row_bytes(piece: Piece, has_columns: bool, math: RowMath) -> int:
    """For what goes with each row, beside its tiles."""
    labelling, sources = piece.labelling, piece.labelling.sources
    inputs = len(sources) + bool(piece.coverage)
    reads_only_labels = inputs == (1 if labelling.passes_labels_on else 0)
    if reads_only_labels and not (has_columns or labelling.shift) and math.class_weights is None:
        return sum(2 * source.dtype.itemsize for source in sources)
    return ROW_RESULT_BYTES + ROW_INPUT_BYTES * inputs


class _PiecePlanner:
    def __init__(self, shared: RowPlanner, number: int, block: Shape | None) -> None:
        piece, statistics = shared.pieces[number], shared.statistics
        self.piece, self.backend, self.budget, self.top_k = piece, shared.backend, shared.budget, shared.top_k
        self.frame, self.axis, self.math = piece.frame, piece.axis, piece.own_math(shared.math)
        self.settled_block = block
        # The leading input first: its layout decides.
        self.wide = sorted((each.source for each in piece.providers), key=lambda s: s is not piece.lead)
        self.wide_content, self.wide_sink = piece.wide_content, piece.wide_sink
        self.wide_tensors: list[TensorInfo] = [*self.wide, *filter(None, [self.wide_sink])]
        self.narrow_sinks = [sink for _, sink in piece.narrow]
        columns = COLUMNS.keys() & {content for content, _ in piece.narrow}
        columns.update(*(statistic.columns for statistic in statistics))
        is_emitted = self.wide_sink is not None or any(statistic.sees_gradient for statistic in statistics)
        self.shown_twice = compares_again(self.math) or bool(second_passes(self.math, columns, is_emitted))
        self.statistics_units = [statistic.block_unit(number) for statistic in statistics]
        self.row_bytes = _row_bytes(piece, bool(columns), self.math)
        self.row_bytes += self.top_k * TOP_ENTRY_BYTES + piece.target.row_bytes
        self.row_bytes += sum(statistic.row_bytes for statistic in statistics)
        self.block_row_bytes = sum(statistic.block_row_bytes for statistic in statistics)

    def cut(self, job_bytes: int) -> Cut:
        piece, lead, budget = self.piece, self.wide[0], self.budget
        if wishes := [wish for each in piece.providers if (wish := each.band_rows(self.shown_twice))]:
            least_rows, best_rows = map(min, zip(*wishes, strict=True))
            return self.cut_computed(least_rows, best_rows, job_bytes)
        width = tile_width(piece.shape, self.axis, self.wide)
        everything, tiling = tuple([max(1, size) for size in self.frame]), Tiling(width, width)
        if all(tensor.on_device for tensor in self.wide_tensors):
            # A GPU's own arrays need no buffers, and it is fastest on all rows at once.
            return Cut(self.settled_block or everything, everything, tiling, memory=0)
        is_tiny = 0 < lead.nbytes <= TINY_BYTES and not any(tensor.chunks for tensor in self.wide_tensors)
        if (
            is_tiny
            and width == self.math.classes
            and (cost := self._cost(everything, None, tiling)) <= budget.share
        ):
            # The search below would end at one band too, and take longer than the work.
            return Cut(self.settled_block or everything, everything, tiling, cost)

        candidates = self._candidates(width)
        costs = [self._cost(unit, unit, tiling) for unit, tiling in candidates]
        unit, tiling = candidates[plan.first_fitting(costs, budget)]
        band_bytes = budget.block_bytes(self._preferred_bytes(), job_bytes)
        rows = min(band_bytes // (tiling.written * lead.dtype.itemsize), budget.scaled(MOST_BAND_ROWS))
        rows = min(rows, MOST_SPARSE_BAND_ROWS) if piece.coverage else rows
        return self._grown(unit, tiling, rows, budget)

    def cut_computed(self, least_rows: int, best_rows: int, job_bytes: int, band: Shape | None = None) -> Cut:
        """Computing tiles costs far more than reading or writing them, so bands of many rows come first."""
        lead, providers = self.wide[0], self.piece.providers
        stored = [each.source for each in providers if not each.tile_width]
        # Bands hold whole chunks of every input if they can, and else decode some chunks more than once.
        units = [self._unit([*inputs, self.wide_sink]) for inputs in (self.wide, stored, [])]
        units = [band] if band else units if prod(units[0]) <= best_rows else units[1:]
        tilings = [tiling for _, tiling in self._candidates(self._computed_width(stored))]

        def cost(rows: int, unit: Shape, tiling: Tiling) -> int:
            return self._cost(grown(unit, self.frame, rows, lead.fortran), unit, tiling)

        costs = [(cost(least_rows, *choice), choice) for choice in product(units, tilings)]
        shared, least = sum(each.shared_bytes for each in providers), min(needed for needed, _ in costs)
        memory = self.budget.memory - shared
        # On a GPU's own arrays one thread does all.
        threads = 1 if lead.on_device else min(self.budget.threads, max(1, memory // least))
        budget = Budget(memory, threads)
        unit, tiling = next(choice for needed, choice in costs if needed <= max(least, budget.share))
        # Equal bands, as many for each thread.
        job_rows = max(1, job_bytes // (lead.shape[self.axis] * lead.dtype.itemsize))
        bands = threads * -(-job_rows // (threads * best_rows))
        rows = least_rows * -(-job_rows // (bands * least_rows))
        while rows > least_rows and cost(rows, unit, tiling) > budget.share:
            rows -= least_rows
        cut = self._grown(unit, tiling, rows, budget)
        return cut._replace(memory=cut.memory + shared // budget.threads)

    def _computed_width(self, stored: list[Source]) -> int:
        """The providers' own, but whole chunks of any stored tiles that go with them."""
        width = min(each.tile_width for each in self.piece.providers if each.tile_width)
        if not any(source.chunks for source in stored):
            return width
        step = tile_width(self.piece.shape, self.axis, stored)
        return min(self.math.classes, max(1, width // step) * step)

    def _grown(self, unit: Shape, tiling: Tiling, rows: int, budget: Budget) -> Cut:
        """With bands of up to that many rows. What they leave of the budget holds tiles for a second pass."""
        cost = partial(self._cost, unit=unit, tiling=tiling)
        band = plan.grown_to_fit(unit, self.frame, rows, cost, budget, self.wide[0].fortran)
        memory, holding = cost(band), {}
        for each in self.piece.providers if self.shown_twice else ():
            holding[each.role] = each.holding_bytes(prod(band), tiling.width, max(0, budget.share - memory))
            memory += holding[each.role]
        return Cut(self._block(band, unit), band, tiling._replace(holding=holding), memory)

    def _over_rows(self, tensor: TensorInfo, step: Shape | None) -> Shape | None:
        """One of the tensor's grids, with 1 on the class axis and on axes that it broadcasts."""
        if step is None:
            return None
        step = tuple(1 if size == 1 else length for size, length in zip(tensor.shape, step, strict=True))
        if len(step) == len(self.frame):
            return replaced(step, self.axis, 1)
        return (*step[: self.axis], 1, *step[self.axis :])

    def _unit(self, tensors: Sequence[TensorInfo | None]) -> Shape:
        """The fewest rows that make whole chunks of all these."""
        return plan.common_unit(self.frame, [self._over_rows(t, t.chunks) for t in tensors if t is not None])

    def _block(self, band: Shape, unit: Shape) -> Shape:
        if self.settled_block:
            return self.settled_block
        chunks = self._unit([*self.narrow_sinks, self.wide_sink])
        written = plan.common_unit(self.frame, [chunks, *self.statistics_units])
        aligned = plan.common_unit(self.frame, [unit, written])
        return plan.rounded_up(band, aligned if prod(aligned) <= MOST_BLOCK_ROWS else written, self.frame)

    def _cost(self, band: Shape, unit: Shape | None, tiling: Tiling) -> int:
        """The bytes that one thread needs for a band of that shape. Without a unit it is a whole block."""
        piece, rows, width = self.piece, prod(band), tiling.width
        cost = self.backend.scratch_bytes(self.math, rows, width, width < self.math.classes or self.top_k > 0)
        cost += rows * self.row_bytes
        cost += sum(source.overhead for source in (*piece.labelling.sources, *piece.target.sources))
        cost += sum(provider.band_bytes(rows, width) for provider in piece.providers)
        if self.wide_sink is not None:
            writing = piece.logits.gradient_bytes if self.wide_content == GRADIENT else output_bytes
            cost += writing(rows, tiling, self.wide_sink)
        block_rows = rows if unit is None else prod(self._block(band, unit))
        cost += block_rows * self.block_row_bytes
        for sink in self.narrow_sinks:
            cost += plan.box_bytes(sink, (block_rows if sink.chunks else rows) * max(1, self.top_k))
        return cost

    def _candidates(self, width: int) -> list[tuple[Shape, Tiling]]:
        """Smallest bands, best first, each with the classes of the wide output to write at a time."""
        classes, sink = self.math.classes, self.wide_sink
        # A long run of per-row results is not worth more rows than a band would have anyway.
        most_rows = self._preferred_bytes() // (classes * self.wide[0].dtype.itemsize)
        runs, written = [], []
        for run_bytes in plan.run_lengths(self.wide_tensors):
            wanted = [(tensor, run_bytes) for tensor in self.wide_tensors]
            wanted += [(t, min(run_bytes, most_rows * t.dtype.itemsize)) for t in self.narrow_sinks]
            each = [self._over_rows(tensor, plan.long_run(tensor, size)) or () for tensor, size in wanted]
            runs.append(tuple(map(max, zip(*each, strict=True))))
            least = plan.long_run(sink, run_bytes)[self.axis] if sink else 1
            step = lcm(width, sink.chunks[self.axis]) if sink and sink.chunks else width
            written.append(min(classes, -(-least // step) * step))
        coarsest = max(self.wide, key=lambda source: prod(source.chunks or ()))
        units = plan.candidate_units(
            self.frame, self._unit([coarsest]), self._unit(self.wide), self._unit([sink]), runs
        )
        step = sink.chunks[self.axis] if sink and sink.chunks else 1
        written += [written[-1], min(classes, -(-width // step) * step)]
        return [(unit, Tiling(width, each)) for unit, each in zip(units, written, strict=True)]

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
