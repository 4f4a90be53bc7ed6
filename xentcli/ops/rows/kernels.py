"""Taking one band's tiles through the kernels."""

from collections.abc import Iterator, Sequence
from math import inf

from xentcli.backends.protocol import Rows, Tile, Totals, compares_again, second_passes
from xentcli.dtypes import Array
from xentcli.ops.logits.provider import Tiles, Tiling, output_tiles
from xentcli.ops.rows.band import Band, Span, spans
from xentcli.ops.rows.piece import GRADIENT, Piece
from xentcli.ops.statistics.statistic import Statistics


def run_kernels(
    piece: Piece,
    band: Band,
    tiling: Tiling,
    each_rows: Sequence[Rows],
    top_values: Array | None,
    statistics: Statistics,
) -> None:
    """For each scored input, fills its `Rows` and gives its band the results. Also writes the wide output."""
    opened: dict[str, Tiles] = {}
    statistics.prepare(band)
    for view, rows in zip(band.scored, each_rows, strict=True):
        view.columns |= rows.columns
        rows.segment_ends, rows.segment_table = view.segment_ends, view.segment_table
    try:
        for provider in piece.providers:
            opened[provider.role] = provider.open(band, tiling)
        found = _run_passes(piece, band, tiling, opened, each_rows, top_values, statistics)
    finally:
        for tiles in opened.values():
            tiles.close()
    for view, logits, totals in zip(band.scored, piece.scored, found, strict=True):
        rounding = opened[logits.role].totals
        view.totals = totals if rounding is None else totals.plus(rounding)


def _run_passes(
    piece: Piece,
    band: Band,
    tiling: Tiling,
    opened: dict[str, Tiles],
    each_rows: Sequence[Rows],
    top_values: Array | None,
    statistics: Statistics,
) -> list[Totals]:
    backend, math, first = band.backend, band.math, each_rows[0]
    all_spans = spans((0, math.classes), tiling.width)

    def tiles(span: Span, first_time: bool, output: Array | None = None) -> list[Tile]:
        """One for each scored input. They share the target's array, which is read or multiplied once."""
        arrays = {role: own.get(span, first_time) for role, own in opened.items()}
        if first_time:
            statistics.see(band, arrays)
        other = piece.target.provider and arrays[piece.target.provider.role]
        return [Tile(span[0], arrays[logits.role], other, output) for logits in piece.scored]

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

    if len(all_spans) == 1 and first.top_logits is None and not any(each.sees_state for each in statistics):
        # Whole rows: the kernel does every step while a row is in the cache.
        return [
            backend.whole(math, rows, tile)
            for span, output in outputs
            for rows, tile in zip(each_rows, tiles(span, True, output), strict=True)
        ]

    states = [backend.tiled(math, rows) for rows in each_rows]
    for span in all_spans:
        for state, tile in zip(states, tiles(span, True), strict=True):
            state.reduce(tile)
    for span in all_spans if compares_again(math) else ():
        for state, tile in zip(states, tiles(span, False), strict=True):
            state.compare(tile)
    for statistic in statistics:
        statistic.see_state(band, states[0])
    if top_values is not None:
        states[0].emit(Tile(0, first.top_logits, output=top_values))
    if second_passes(math, first.columns, sink is not None or bool(viewers)):
        for span, output in outputs:
            for state, tile in zip(states, tiles(span, False, output), strict=True):
                state.emit(tile)
    return [state.finish() for state in states]
