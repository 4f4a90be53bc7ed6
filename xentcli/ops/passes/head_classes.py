"""The gradient of a large head, by a pass whose blocks are classes, as in cut-cross-entropy.

The main pass leaves what it knows of each row, from which any tile of the logits' gradient can be made again.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.backends.products.protocol import BandProducts
from xentcli.backends.protocol import RowMath, Tile, TiledRows, Totals
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array
from xentcli.engine import plan
from xentcli.engine.plan import Budget, Grid, Grids
from xentcli.engine.scratch import Scratch
from xentcli.engine.work import Pass, Workspace
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.provider import ProjectedTiles, projection_of
from xentcli.ops.logits.provider import Tiles, Tiling
from xentcli.ops.passes.gradient_outputs import HeadOutputs
from xentcli.ops.passes.head_sums import HeadGradient, zero_sums
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, index, overlap

# float32 sums are begun anew after so many rows, since each addition may cost 6e-8 of the sum. Those sums
# are added in float32 too, unless there are more than the second.
STRETCH_ROWS, MOST_NARROW_STRETCHES = 1 << 16, 512
# A bound on what the kernels keep of a row.
STATE_BYTES = 256


class TileSums:
    """The gradient of one tile of classes, to which runs are added in order."""

    def __init__(self, summing: "ClassPass", span: Span) -> None:
        self.summing, self.span, self.runs = summing, span, 0
        self.stretch: HeadGradient | None = None
        self.earlier = HeadGradient(None, None)

    def add(self, products: BandProducts) -> None:
        summing = self.summing
        if self.runs and self.runs % summing.runs_in_stretch == 0:
            self.earlier, self.stretch = self.total(), None
        if self.stretch is None:
            self.stretch = zero_sums(summing.projection, self.span, summing.outputs.wanted, summing.backend)
        products.add_head_gradient(self.span, *self.stretch)
        self.runs += 1

    @np.errstate(all="ignore")
    def total(self) -> HeadGradient:
        """On the host, once a run has been added."""
        assert self.stretch is not None
        sums = [
            None if each is None else np.asarray(to_host(each), self.summing.dtype) for each in self.stretch
        ]
        pairs = zip(sums, self.earlier, strict=True)
        return HeadGradient(*(own if before is None else own + before for own, before in pairs))


class RowStates(Statistic[list[tuple[Box, Array]]]):
    """Leaves what the kernels know of a block's rows in a scratch array of the block's shape."""

    name = "row states"
    sees_state = True

    def __init__(self, math: RowMath) -> None:
        self.row_bytes = self.block_row_bytes = 3 * (STATE_BYTES + math.listed * FLOAT64.itemsize)

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        self.scratch = Scratch(context.stagings)

    @staticmethod
    def key(piece: int, block: Box) -> str:
        return "-".join(map(str, ("rows", piece, *(start for start, _ in block))))

    def see_state(self, band: Band, state: TiledRows) -> None:
        fields = state.kept()
        band.notes[self.name] = rows = np.empty(
            band.rows, [(name, a.dtype, a.shape[1:]) for name, a in fields.items()]
        )
        for name, values in fields.items():
            rows[name] = values

    def of(self, band: Band) -> list[tuple[Box, Array]]:
        return [(band.box, band.notes[self.name])]

    def after_block(
        self, value: list[tuple[Box, Array]] | None, piece: int, block: Box, space: Workspace
    ) -> None:
        if value:
            states = np.zeros(extent(block), value[0][1].dtype)
            for box, rows in value:
                states[index(box, block)] = rows.reshape(extent(box))
            self.scratch.write(self.key(piece, block), states, space)


class _Written(NamedTuple):
    # The bias's gradient, for the classes so far.
    bias: Array
    rounding: Totals


def _other_tiles(piece: Piece, opened: list[Tiles], tiles: list[Span]) -> Iterator[Array | None]:
    """Of dense labels or a reference. Stored ones are read at once, so that no chunk is decoded twice."""
    if (provider := piece.target.provider) is None or provider.tile_width or len(tiles) == 1:
        return (opened[0].get(tile, True) if opened else None for tile in tiles)
    first, values = tiles[0][0], opened[0].get((tiles[0][0], tiles[-1][1]), True)
    return (values[:, start - first : stop - first].copy() for start, stop in tiles)


class ClassPass(Pass):
    name = "the head's gradient"

    def __init__(self, rows: RowPass, outputs: HeadOutputs, states: RowStates) -> None:
        self.pieces, self.backend, self.outputs, self.states = rows.pieces, rows.backend, outputs, states
        self.projection = projection_of(rows.pieces[0].logits)
        self.follow(rows, None)
        multiplier = self.projection.multiplier
        self.tiles = spans((0, self.math.classes), multiplier.width)
        self.run_shapes = [grown((1,) * len(p.frame), p.frame, multiplier.summed_rows) for p in self.pieces]
        self.runs = Grids(map(Grid, [piece.frame for piece in self.pieces], self.run_shapes))
        self.runs_in_stretch = max(1, STRETCH_ROWS // multiplier.summed_rows)
        stretches = -(-self.runs.size // self.runs_in_stretch)
        self.dtype = FLOAT64 if stretches > MOST_NARROW_STRETCHES else multiplier.dtype
        # Of the sums of one class.
        itemsize = multiplier.dtype.itemsize + self.dtype.itemsize * (stretches > 1)
        self.class_bytes = (outputs.class_elements + 1) * itemsize
        self.input_bytes, self.progress_rows = rows.input_bytes, rows.rows

        self._use_tiles(1)

    def follow(self, rows: RowPass, summed: dict[Span, TileSums] | None) -> None:
        """Takes over the main pass's constants, its blocks, and any sums that it has made."""
        self.math, self.row_blocks, self.summed = rows.math, rows.cut, summed

    def widen_blocks(self, budget: Budget) -> None:
        """Each block reads the inputs anew, so where that is costly it takes as many tiles as fit."""
        if any(each.source.remote or each.source.chunks for each in self.pieces[0].providers):
            tiles = len(self.tiles) // (budget.threads * plan.BLOCKS_PER_THREAD)
            self._use_tiles(max(1, tiles))
            while tiles > 1 and self.block_memory > budget.share:
                self._use_tiles(tiles := tiles * 3 // 4)

    def _use_tiles(self, count: int) -> None:
        self._use(-(-count * self.projection.multiplier.width // self.outputs.unit) * self.outputs.unit)

    def _memory(self, classes: int) -> int:
        """Of a block of so many classes."""
        width, sink = self.projection.multiplier.width, self.outputs.weight
        # A block that starts within a tile computes all of it. One tile more is added up and rounded.
        cost = (classes + width * (1 + 2 * bool(classes % width))) * self.class_bytes
        cost += plan.box_bytes(sink, classes * self.outputs.features) if sink else 0

        def of_run(piece: Piece, run: Shape, block: Shape) -> int:
            rows, sources = prod(run), (*piece.labelling.sources, *piece.target.sources)
            cost = self.backend.scratch_bytes(self.math, rows, width, True)
            for each in piece.providers:
                # A stored input is read for the whole block, and each tile copied from that.
                cost += (
                    each.band_bytes(rows, width if each.tile_width else classes + 3 * width)
                    + each.shared_bytes
                )
            cost += sum(source.overhead for source in sources) + rows * piece.target.row_bytes
            return cost + (rows + prod(block)) * self.states.row_bytes

        return cost + max(map(of_run, self.pieces, self.run_shapes, self.row_blocks))

    def _use(self, classes: int) -> None:
        classes = min(classes, self.outputs.classes)
        self.grids, self.block_memory = (
            Grids([Grid((self.outputs.classes,), (classes,))]),
            self._memory(classes),
        )

    def recut(self, cut: list[Shape]) -> bool:
        self._use(cut[0][0])
        return True

    def merge(self, earlier: _Written, later: _Written) -> _Written:
        return _Written(np.concatenate([earlier.bias, later.bias]), earlier.rounding.plus(later.rounding))

    def compute(self, number: int, space: Workspace) -> _Written:
        (span,) = self.grids.locate(number)[1]
        own = [tile for tile in self.tiles if tile[0] < span[1] and span[0] < tile[1]]
        summed = self.summed or {tile: TileSums(self, tile) for tile in own}
        if own and not self.summed:
            self._sum(summed, space)
        totals = [(tile, summed[tile].total()) for tile in own if summed[tile].runs]
        bias, rounding = np.zeros(span[1] - span[0] if self.outputs.bias else 0), Totals()
        for tile, total in totals if self.outputs.bias else ():
            common = overlap((tile,), (span,))
            bias[index(common, (span,))] = np.asarray(total.bias)[index(common, (tile,))]
        if self.outputs.weight:
            rounding = self.outputs.write_weight(
                span, [(tile, total.weight) for tile, total in totals], space
            )
        return _Written(bias, rounding)

    def _sum(self, summed: Mapping[Span, TileSums], space: Workspace) -> None:
        width, stored = self.projection.multiplier.width, dict[str, Array]()
        for which, run in map(self.runs.locate, range(self.runs.size)):
            piece = self.pieces[which]
            if piece.coverage and piece.coverage.skips(run):
                continue
            band, rows = piece.read_band(which, run, self.math, self.backend, space)
            if band.live is not None and not band.live.any():
                continue
            with ExitStack() as stack:
                opened = [
                    stack.enter_context(closing(p.open(band, Tiling(width, width)))) for p in piece.providers
                ]
                assert isinstance(opened[0], ProjectedTiles)
                products, state = opened[0].products, self.backend.tiled(band.math, rows)
                state.restore(self._states(which, run, stored))
                others = _other_tiles(piece, opened[1:], list(summed))
                for (tile, sums), other in zip(summed.items(), others, strict=True):
                    logits, output = opened[0].get(tile, True), band.folded(products.gradient_buffer(tile))
                    state.emit(Tile(tile[0], logits, other, output))
                    sums.add(products)
            space.absent.clear()

    def _states(self, which: int, run: Box, stored: dict[str, Array]) -> dict[str, Array]:
        """Of the run's rows. `stored` has the scratch arrays that the run before it needed."""
        coverage, before, states = self.pieces[which].coverage, stored.copy(), None
        stored.clear()
        for block in cells(run, self.row_blocks[which]):
            part, key = overlap(block, run), RowStates.key(which, block)
            if not (coverage and coverage.skips(part)):
                stored[key] = before[key] if key in before else self.states.scratch.read(key)
                states = np.zeros(extent(run), stored[key].dtype) if states is None else states
                states[index(part, run)] = stored[key][index(part, block)]
        assert states is not None and states.dtype.names
        return {name: states.reshape(-1)[name] for name in states.dtype.names}
