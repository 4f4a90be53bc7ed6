"""Taking one band's tiles through the kernels."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

from xentcli.backends.protocol import Rows, Tile, Totals, second_passes
from xentcli.dtypes import Array
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.ops.rows.piece import GRADIENT, Piece
from xentcli.ops.rows.providers import Tiles, Tiling, output_tiles
from xentcli.ops.rows.statistic import Statistic


def run_kernels(
    piece: Piece,
    band: Band,
    tiling: Tiling,
    rows: Rows,
    top_values: Array | None,
    statistics: Sequence[Statistic[Any]],
) -> Totals:
    """Fills the arrays of `rows`, and `top_values` if it is given, and writes the wide output."""
    opened: dict[str, Tiles] = {}
    try:
        for provider in piece.providers:
            opened[provider.role] = provider.open(band, tiling)
        totals = _run_passes(piece, band, tiling, opened, rows, top_values, statistics)
    finally:
        for tiles in opened.values():
            tiles.close()
    rounding = opened[piece.logits.role].totals
    return totals if rounding is None else totals.plus(rounding)


def _run_passes(
    piece: Piece,
    band: Band,
    tiling: Tiling,
    opened: dict[str, Tiles],
    rows: Rows,
    top_values: Array | None,
    statistics: Sequence[Statistic[Any]],
) -> Totals:
    backend, math = band.backend, band.math
    all_spans = spans((0, math.classes), tiling.width)

    def tile(span: Span, first_time: bool, output: Array | None = None) -> Tile:
        arrays = {role: tiles.get(span, first_time) for role, tiles in opened.items()}
        for statistic in statistics if first_time else ():
            statistic.see(band, arrays)
        other = piece.target.provider and arrays[piece.target.provider.role]
        return Tile(span[0], arrays[piece.logits.role], other, output)

    sink = piece.wide_sink
    viewers = [statistic.see_gradient for statistic in statistics if statistic.sees_gradient]
    outputs: Iterator[tuple[Span, Array | None]]
    if viewers or piece.wide_content == GRADIENT:
        outputs = opened[piece.logits.role].gradient_tiles(sink, viewers)
    elif sink is None:
        outputs = ((span, None) for span in all_spans)
    else:
        outputs = output_tiles(band, tiling, sink)
        if piece.coverage and math.log:
            outputs = piece.coverage.blanking(band, outputs, -inf)

    if len(all_spans) == 1 and rows.top_logits is None and not any(each.sees_state for each in statistics):
        # Whole rows: the kernel does every step while a row is in the cache.
        (totals,) = [backend.whole(math, rows, tile(span, True, output)) for span, output in outputs]
        return totals

    state = backend.tiled(math, rows)
    for span in all_spans:
        state.reduce(tile(span, True))
    for statistic in statistics:
        statistic.see_state(band, state)
    if top_values is not None:
        state.emit(Tile(0, rows.top_logits, output=top_values))
    if second_passes(math, rows.columns, sink is not None or bool(viewers)):
        for span, output in outputs:
            state.emit(tile(span, False, output))
    return state.finish()
