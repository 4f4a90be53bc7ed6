"""Cutting a piece into blocks, bands and tiles that suit its tensors and fit the memory budget.

A *block* is one task, and holds whole chunks of every output. It is done in *bands* of rows, and each
band in *tiles* of classes. A *unit* is the least box of rows from which a band may be built.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from math import lcm, prod
from typing import NamedTuple

from xentcli.engine import plan
from xentcli.engine.plan import Budget
from xentcli.ops.logits.provider import Tiling
from xentcli.ops.rows.memory import Demands, Footprint
from xentcli.ops.rows.piece import Piece
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, overlap, replaced, whole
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


class Cut(NamedTuple):
    """How a piece is cut up. `block` and `band` have 1 on the class axis."""

    block: Shape
    band: Shape
    tiling: Tiling
    # What one thread needs, in bytes.
    memory: int
    # Bands also end at these places on axis 0, since one that spans two files could not be mapped.
    file_starts: Sequence[int] = ()

    def bands(self, block: Box) -> Iterator[Box]:
        if self.band == self.block and not self.file_starts:
            yield block
            return
        origin, starts = whole(extent(block)), self.file_starts
        for cell in cells(origin, self.band):
            within = zip(overlap(cell, origin), block, strict=True)
            box = tuple([(start + a, start + b) for (a, b), (start, _) in within])
            first, last = box[0]
            ends = starts[bisect_right(starts, first) : bisect_left(starts, last)]
            yield from (replaced(box, 0, row_range) for row_range in pairwise([first, *ends, last]))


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


class Planner:
    def __init__(self, demands: Demands, piece: Piece, number: int, block: Shape | None = None) -> None:
        """`number` is the piece's index. `block` is given if an interrupted attempt has settled it."""
        self.demands, self.piece, self.number, self.settled_block = demands, piece, number, block
        self.frame, self.axis, self.footprint = piece.frame, piece.axis, Footprint(demands, piece)
        # The leading input first: its layout decides.
        self.sources = sorted([each.source for each in piece.providers], key=lambda s: s is not piece.lead)
        self.wide_tensors: list[TensorInfo] = [*self.sources, *filter(None, [piece.wide])]
        self.stored = [each.source for each in piece.providers if not each.multiplier]
        self.narrow_sinks = [sink for _, sink in piece.narrow]

    def cut(self) -> Cut:
        piece, lead, budget = self.piece, self.sources[0], self.demands.budget
        if len(self.stored) < len(self.sources):
            return self.cut_computed()
        width = tile_width(piece.shape, self.axis, self.sources)
        everything, tiling = tuple([max(1, size) for size in self.frame]), Tiling(width, width, width)
        if all(tensor.on_device for tensor in self.wide_tensors):
            # A GPU's own arrays need no buffers, and it is fastest on all rows at once.
            return Cut(self.settled_block or everything, everything, tiling, memory=0)
        is_tiny = 0 < lead.nbytes <= TINY_BYTES and not any(tensor.chunks for tensor in self.wide_tensors)
        if is_tiny and (cost := self.footprint.of(piece.rows, piece.rows, tiling)) <= budget.share:
            # The search below would end at one band too, and take longer than the work.
            return Cut(self.settled_block or everything, everything, tiling, cost)

        candidates = self._candidates(width, width)
        costs = [self._cost(unit, unit, tiling) for unit, tiling in candidates]
        unit, tiling = candidates[plan.first_fitting(costs, budget)]
        job_bytes = self.demands.rows * lead.shape[self.axis] * lead.dtype.itemsize
        band_bytes = budget.block_bytes(self._preferred_bytes(), job_bytes)
        rows = min(band_bytes // (tiling.written * lead.dtype.itemsize), budget.scaled(MOST_BAND_ROWS))
        return self._grown(unit, tiling, min(rows, MOST_SPARSE_BAND_ROWS) if piece.coverage else rows, budget)

    def cut_computed(self, band: Shape | None = None) -> Cut:
        """Plans for logits from a head, where long bands matter most. `band` fixes their shape."""
        piece, lead, demands = self.piece, self.sources[0], self.demands
        multipliers = [each.multiplier for each in piece.providers if each.multiplier]
        wishes = [each.band_rows(self.footprint.shown_twice) for each in multipliers]
        least_rows, best_rows = [prod(band)] * 2 if band else map(min, zip(*wishes, strict=True))
        # Bands hold whole chunks of every input if they can, and else decode some chunks more than once.
        units = [self._unit([*inputs, piece.wide]) for inputs in (self.sources, self.stored, [])]
        units = [band] if band else units if prod(units[0]) <= best_rows else units[1:]
        # Use the scored model's width, so that each tile of its gradient is one product.
        width = read = multipliers[0].width
        if any(source.chunks for source in self.stored):
            step = tile_width(piece.shape, self.axis, self.stored)
            read = min(piece.logits.classes, max(1, width // step) * step)

        def cost(rows: int, unit: Shape, tiling: Tiling) -> int:
            return self._cost(grown(unit, self.frame, rows, lead.fortran), unit, tiling)

        tilings = [tiling for _, tiling in self._candidates(width, read)]
        costs = [(cost(least_rows, *choice), choice) for choice in product(units, tilings)]
        shared = demands.shared_bytes + sum(each.shared_bytes for each in piece.providers)
        memory, least = demands.budget.memory - shared, min(needed for needed, _ in costs)
        # On a GPU's own arrays one thread does all.
        threads = 1 if lead.on_device else min(demands.budget.threads, max(1, memory // least))
        budget = Budget(memory, threads)
        unit, tiling = next(choice for needed, choice in costs if needed <= max(least, budget.share))
        # Make the bands equal, and their number a multiple of the threads.
        job_rows = max(1, demands.rows)
        bands = threads * -(-job_rows // (threads * best_rows))
        rows = least_rows * -(-job_rows // (bands * least_rows))
        while rows > least_rows and cost(rows, unit, tiling) > budget.share:
            rows -= least_rows
        cut = self._grown(unit, tiling, rows, budget)
        return cut._replace(memory=cut.memory + shared // threads)

    def _grown(self, unit: Shape, tiling: Tiling, rows: int, budget: Budget) -> Cut:
        """Returns a cut with bands of up to `rows`. Spare memory holds tiles that are needed twice."""
        cost = partial(self._cost, unit=unit, tiling=tiling)
        band = plan.grown_to_fit(unit, self.frame, rows, cost, budget, self.sources[0].fortran)
        memory, held = cost(band), {}
        for each in self.piece.providers if self.footprint.shown_twice else ():
            held[each.role], size = each.holding(prod(band), tiling, max(0, budget.share - memory))
            memory += size
        return Cut(self._block(band, unit), band, tiling._replace(held=held), memory, self._file_starts())

    def _cost(self, band: Shape, unit: Shape, tiling: Tiling) -> int:
        return self.footprint.of(prod(band), prod(self._block(band, unit)), tiling)

    def _over_rows(self, tensor: TensorInfo, step: Shape) -> Shape:
        """Converts a step in the tensor to one over rows: 1 on the class axis and on broadcast axes."""
        step = tuple(1 if size == 1 else length for size, length in zip(tensor.shape, step, strict=True))
        return (*step[: self.axis], 1, *step[self.axis + (len(step) == len(self.frame)) :])

    def _unit(self, tensors: Sequence[TensorInfo | None]) -> Shape:
        """The fewest rows that make whole chunks of all these."""
        return plan.common_unit(self.frame, [self._over_rows(t, t.chunks) for t in tensors if t and t.chunks])

    def _block(self, band: Shape, unit: Shape) -> Shape:
        if self.settled_block:
            return self.settled_block
        units = [statistic.block_unit(self.number) for statistic in self.demands.statistics]
        written = plan.common_unit(self.frame, [self._unit([*self.narrow_sinks, self.piece.wide]), *units])
        aligned = plan.common_unit(self.frame, [unit, written])
        return plan.rounded_up(band, aligned if prod(aligned) <= MOST_BLOCK_ROWS else written, self.frame)

    def _candidates(self, width: int, read: int) -> list[tuple[Shape, Tiling]]:
        """Units, best first, each with the classes of the wide output to write at a time."""
        classes, sink = self.piece.logits.classes, self.piece.wide
        # A long write of per-row results is not worth more rows than a band would have anyway.
        most_rows = self._preferred_bytes() // (classes * self.sources[0].dtype.itemsize)
        chunk = sink.chunks[self.axis] if sink and sink.chunks else 1
        boxes, written = [], []
        for adjacent_bytes in plan.adjacent_sizes(self.wide_tensors):
            wanted = [(tensor, adjacent_bytes) for tensor in self.wide_tensors]
            wanted += [(t, min(adjacent_bytes, most_rows * t.dtype.itemsize)) for t in self.narrow_sinks]
            each = [self._over_rows(tensor, plan.adjacent_box(tensor, size)) for tensor, size in wanted]
            boxes.append(tuple(map(max, zip(*each, strict=True))))
            least, step = plan.adjacent_box(sink, adjacent_bytes)[self.axis] if sink else 1, lcm(width, chunk)
            written.append(min(classes, -(-least // step) * step))
        coarsest = max(self.sources, key=lambda source: prod(source.chunks or ()))
        units = plan.candidate_units(
            self.frame, self._unit([coarsest]), self._unit(self.sources), self._unit([sink]), boxes
        )
        written += [written[-1], min(classes, -(-width // chunk) * chunk)]
        if self.piece.logits.goes_back:
            written = [width] * len(units)
        return [(unit, Tiling(width, read, each)) for unit, each in zip(units, written, strict=True)]

    def _preferred_bytes(self) -> int:
        """How many bytes of logits a band should hold."""
        sink, usual = self.piece.wide, self.demands.backend.block_bytes
        if any(tensor.remote for tensor in self.wide_tensors):
            return usual * 2  # many requests in flight
        if any(source.chunks for source in self.sources):
            return usual // 2  # decoded chunks stay in the cache
        copied = any(t.fortran for t in self.wide_tensors) or (sink and (sink.flat or sink.chunks))
        # What is only mapped need not fit a cache.
        return usual if copied or self.piece.is_strided else usual * 4

    def _file_starts(self) -> list[int]:
        """Where a pattern's files begin, if they are large enough to be mapped and bands may end there."""
        piece, first, starts = self.piece, self.piece.pairing.start, set[int]()
        for each in self.stored if piece.axis and not (piece.wide and piece.wide.chunks) else ():
            if isinstance(each, Joined) and each.flat and each.nbytes >= len(each.parts) * 4 * LEAST_MAPPED:
                own = each.starts
                starts.update(own[bisect_right(own, first) : bisect_left(own, first + self.frame[0])])
        return sorted(start - first for start in starts)
