"""The outputs of a head's gradient, and a large head's pass over its classes, as in cut-cross-entropy.

The main pass saves each row's state, from which any tile of the logits' gradient can be recomputed.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from math import lcm, prod

import numpy as np

from xentcli.backends.products.protocol import BandProducts, Span
from xentcli.backends.protocol import Tile, TiledRows, Totals
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT16, FLOAT64, Array, narrow, widen
from xentcli.engine.plan import BLOCKS_PER_THREAD, Grid, Grids, box_bytes
from xentcli.engine.scratch import SavedArrays
from xentcli.engine.work import Pass, Workspace
from xentcli.errors import UsageError
from xentcli.ops.context import Context
from xentcli.ops.logits.heads.provider import Projection, projection_of
from xentcli.ops.logits.provider import Tiling
from xentcli.ops.passes.head_sums import HeadGradient, zero_sums
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.memory import Footprint
from xentcli.ops.rows.outputs import whole_job_sink
from xentcli.ops.statistics.statistic import Statistic
from xentcli.stores.boxes import Box, Shape, cells, extent, grown, index, overlap, replaced, whole
from xentcli.stores.protocol import Sink

# A float32 sum restarts after a *stretch* of this many rows, since each addition may cost 6e-8 of it.
# The stretches are added in float32 too, or in float64 if there are more than this many.
STRETCH_ROWS, MOST_NARROW_STRETCHES = 1 << 16, 512
# A bound on what the kernels keep of a row.
STATE_BYTES = 256


class HeadOutputs:
    """The sinks of the gradients with respect to the matrix and the bias. Classes beyond --classes get 0."""

    def __init__(self, projection: Projection, context: Context) -> None:
        head, width = projection.shared.head, projection.multiplier.width
        self.classes, self.factors = head.classes, (1.0, projection.bias_factor)
        self.dtype = context.output_dtype(projection.factors.real)
        # Turns `(class, feature)` into the order in which the matrix is stored.
        self.order = order = slice(None, None, -1 if head.transposed else 1)

        def opened(name: str, shape: Shape, chunks: Shape) -> Sink | None:
            if (place := context.results[name]) is None:
                return None
            if isinstance(place, str) and "*" in place:
                raise UsageError(
                    f"{place} is a pattern, but a head has one gradient for all files; drop the *"
                )
            axes = ("class", "feature")[: len(shape)]
            return whole_job_sink(name, shape[order], self.dtype, axes[order], chunks[order], context)

        # A chunk divides a tile of the products, so that no two blocks need compute one tile.
        most = max(1, context.chunk_bytes // (head.features * self.dtype.itemsize))
        chunk = max(each for each in range(1, min(most, width) + 1) if width % each == 0)
        weight = opened("head_backprop", (head.classes, head.features), (chunk, head.features))
        chunk = weight.chunks[order][0] if weight and weight.chunks else width
        self.sinks = weight, opened("head_bias_backprop", (head.classes,), (chunk,))
        self.wanted = weight is not None, self.sinks[1] is not None
        self.class_elements = head.features if weight else 1
        # The classes that must be written together.
        self.unit = lcm(*(sink.chunks[order][0] for sink in self.sinks if sink and sink.chunks))

    def write(self, class_range: Span, parts: Mapping[Span, HeadGradient], space: Workspace) -> Totals:
        """Writes those classes from the sums in `parts`. Returns counts of what rounding lost."""
        counts, within = Totals(), (class_range,)
        for which, (sink, factor) in enumerate(zip(self.sinks, self.factors, strict=True)):
            if sink is None:
                continue
            box = replaced(whole(sink.shape)[self.order], 0, class_range)[self.order]
            output = Sink.buffer(sink, box, space, "head gradient")
            by_class = output.transpose(range(output.ndim)[self.order])
            output[...] = np.zeros((), self.dtype)
            for own, sums in parts.items():
                if extent(common := overlap((own,), within))[0] > 0:
                    values = np.asarray(sums[which])[index(common, (own,))]
                    values = values if factor == 1 else values * factor
                    by_class[index(common, within)] = rounded = narrow(values, self.dtype)
                    counts = counts.plus(_rounding(values, rounded))
            space.write(sink, box, output)
        return counts


def _rounding(values: Array, rounded: Array) -> Totals:
    """Counts the values that rounding made infinite, or in float16 made 0."""
    if rounded.dtype == values.dtype:
        return Totals()
    kept, counted = widen(rounded, values.dtype), (values != 0) & (rounded.dtype == FLOAT16)
    return Totals(
        overflowed=int((np.isfinite(values) & np.isinf(kept)).sum()),
        nonzero=int(counted.sum()),
        rounded_away=int((counted & (kept == 0)).sum()),
    )


class TileSums:
    """The gradient of one tile of classes, to which slabs are added in order."""

    def __init__(self, summing: "ClassPass") -> None:
        self.summing, self.slabs = summing, 0
        self.stretch = self.earlier = HeadGradient(None, None)

    def add(self, class_range: Span, products: BandProducts) -> None:
        summing, classes = self.summing, class_range[1] - class_range[0]
        if self.slabs % summing.slabs_in_stretch == 0:
            self.earlier = self.total()
            self.stretch = zero_sums(summing.projection, classes, summing.outputs.wanted, summing.backend)
        products.add_head_gradient(class_range, *self.stretch)
        self.slabs += 1

    @np.errstate(all="ignore")
    def total(self) -> HeadGradient:
        """Returns the sum of all slabs so far, on the host."""
        sums = [
            None if each is None else np.asarray(to_host(each), self.summing.dtype) for each in self.stretch
        ]
        pairs = zip(sums, self.earlier, strict=True)
        return HeadGradient(*(own if before is None else own + before for own, before in pairs))


class RowStates(Statistic[list[tuple[Box, Array]]]):
    """Saves the kernels' state of a block's rows, as one array for each block."""

    name = "row states"
    sees_state = True

    def __init__(self, listed: int, scratch: SavedArrays) -> None:
        self.scratch = scratch
        self.row_bytes = self.block_row_bytes = 3 * (STATE_BYTES + listed * FLOAT64.itemsize)

    def see_state(self, band: Band, state: TiledRows) -> None:
        fields = state.kept()
        states = np.empty(band.rows, [(name, a.dtype, a.shape[1:]) for name, a in fields.items()])
        for name, values in fields.items():
            states[name] = values
        band.notes[self.name] = states.reshape(extent(band.box))

    def of(self, band: Band) -> list[tuple[Box, Array]]:
        return [(band.box, band.notes[self.name])]

    def after_block(
        self, value: list[tuple[Box, Array]] | None, piece: int, block: Box, space: Workspace
    ) -> None:
        if value:
            self.scratch.write(_key(piece, block), _assembled(block, value), space)


def _key(piece: int, block: Box) -> str:
    return "-".join(map(str, ("rows", piece, *(start for start, _ in block))))


def _assembled(box: Box, parts: list[tuple[Box, Array]]) -> Array:
    """The states of the rows in the box, from those of boxes that overlap it."""
    states = np.zeros(extent(box), parts[0][1].dtype)
    for own, values in parts:
        states[index(overlap(own, box), box)] = values[index(overlap(own, box), own)]
    return states


class ClassPass(Pass):
    """Each block sums some classes' gradient over all slabs, writes it, and returns what rounding lost."""

    name = "the head's gradient"
    # The sums of all tiles, if the main pass has made them. Then this pass only writes.
    summed: Mapping[Span, TileSums] = {}

    def __init__(self, main: RowPass, outputs: HeadOutputs, states: RowStates) -> None:
        self.main, self.outputs, self.states = main.without_outputs("", [states]), outputs, states
        self.projection, self.backend = projection_of(main.pieces[0].logits), main.backend
        multiplier, frames = self.projection.multiplier, [piece.frame for piece in main.pieces]
        self.width, self.tiles = multiplier.width, spans((0, main.math.classes), multiplier.width)
        self.slab_shapes = [grown((1,) * len(frame), frame, multiplier.summed_rows) for frame in frames]
        self.slabs = Grids(map(Grid, frames, self.slab_shapes))
        self.slabs_in_stretch = max(1, STRETCH_ROWS // multiplier.summed_rows)
        stretches = -(-self.slabs.size // self.slabs_in_stretch)
        self.dtype = FLOAT64 if stretches > MOST_NARROW_STRETCHES else multiplier.dtype
        # The bytes that the sums of one class take.
        itemsize = multiplier.dtype.itemsize + self.dtype.itemsize * (stretches > 1)
        self.class_bytes = (outputs.class_elements + 1) * itemsize
        self.input_bytes, self.progress_rows = main.input_bytes, main.rows
        self.use_block_shapes([(self.width,)])

    def widen_blocks(self) -> None:
        """Each block reads the inputs anew, so where that is costly it takes as many tiles as fit."""
        if any(each.source.remote or each.source.chunks for each in self.main.pieces[0].providers):
            budget = self.main.demands.budget
            tiles = max(1, len(self.tiles) // (budget.threads * BLOCKS_PER_THREAD))
            self.use_block_shapes([(tiles * self.width,)])
            while tiles > 1 and self.block_memory > budget.share:
                tiles = tiles * 3 // 4
                self.use_block_shapes([(tiles * self.width,)])

    def use_block_shapes(self, shapes: list[Shape]) -> bool:
        outputs, main = self.outputs, self.main
        classes = min(-(-shapes[0][0] // outputs.unit) * outputs.unit, outputs.classes)
        # A stored input is read once for the whole block, so that no chunk is decoded for each tile.
        self.tiling = Tiling(self.width, classes, self.width)
        self.grids = Grids([Grid((outputs.classes,), (classes,))])
        # A block that starts within a tile computes all of it. One tile more is added up and rounded.
        size = (classes + self.width * (1 + 2 * bool(classes % self.width))) * self.class_bytes
        size += box_bytes(outputs.sinks[0], classes * outputs.class_elements) if outputs.sinks[0] else 0
        size += sum(each.shared_bytes for each in main.pieces[0].providers)
        self.block_memory = size + max(
            Footprint(main.demands, piece).of(prod(slab), prod(block), self.tiling)
            for piece, slab, block in zip(main.pieces, self.slab_shapes, main.block_shapes, strict=True)
        )
        return True

    def compute(self, number: int, space: Workspace) -> Totals:
        (class_range,) = self.grids.locate(number)[1]
        tiles = [tile for tile in self.tiles if tile[0] < class_range[1] and class_range[0] < tile[1]]
        summed = self.summed or self._sum(tiles, space)
        parts = {tile: summed[tile].total() for tile in tiles if summed[tile].slabs}
        return self.outputs.write(class_range, parts, space)

    def _sum(self, tiles: list[Span], space: Workspace) -> dict[Span, TileSums]:
        main, summed = self.main, {tile: TileSums(self) for tile in tiles}
        # The scratch arrays of the latest slab, of which the next may need some too.
        stored: dict[str, Array] = {}
        for which, slab in map(self.slabs.locate, range(self.slabs.size if tiles else 0)):
            piece = main.pieces[which]
            blocks = {
                _key(which, block): overlap(block, whole(piece.frame))
                for block in cells(slab, main.cuts[which].block)
                if not (piece.coverage and piece.coverage.skips(overlap(block, slab)))
            }
            if not blocks:
                continue
            band = piece.read_band(which, slab, main.math, main.backend, space)
            if band.live is not None and not band.live.any():
                continue
            stored = {key: stored[key] if key in stored else self.states.scratch.read(key) for key in blocks}
            states = _assembled(slab, [(block, stored[key]) for key, block in blocks.items()]).reshape(-1)
            with ExitStack() as stack:
                opened = [stack.enter_context(closing(p.open(band, self.tiling))) for p in piece.providers]
                state = main.backend.tiled(band.math, band)
                state.restore({name: states[name] for name in states.dtype.names or ()})
                viewers = [lambda _, tile, products: summed[tile].add(tile, products)]
                for tile, output in opened[0].outputs(None, viewers, tiles):
                    other = opened[1].get(tile) if opened[1:] else None
                    state.emit(Tile(tile[0], opened[0].get(tile), other, output))
            space.absent.clear()
        return summed
