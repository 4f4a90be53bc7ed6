"""Taking one band's tiles through the kernels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from xentcli.backends.protocol import Tile, Totals, compares_again, needs_emit
from xentcli.dtypes import Array
from xentcli.ops.logits.provider import Tiles, Tiling
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Statistics

if TYPE_CHECKING:
    from xentcli.backends.products.protocol import Span


def score_band(piece: Piece, band: Band, tiling: Tiling, statistics: Statistics) -> None:
    """Gives the band and its rivals their columns and totals, and writes the wide output."""
    opened: dict[str, Tiles] = {}
    statistics.prepare(band)
    try:
        for provider in piece.providers:
            opened[provider.role] = provider.open(band, tiling)
        found = _call_kernels(piece, band, spans((0, band.math.classes), tiling.width), opened, statistics)
    finally:
        for tiles in opened.values():
            tiles.close()
    for view, logits, totals in zip(band.scored, piece.scored, found, strict=True):
        rounding = opened[logits.role].totals
        view.totals = totals if rounding is None else totals.plus(rounding)


def _call_kernels(
    piece: Piece, band: Band, class_ranges: list["Span"], opened: Mapping[str, Tiles], statistics: Statistics
) -> list[Totals]:
    backend, math = band.backend, band.math
    viewers = [each.see_gradient for each in statistics.named if each.sees_gradient]
    outputs = opened[piece.logits.role].outputs(piece.wide, viewers, class_ranges)

    def tiles(class_range: "Span", first_time: bool, output: Array | None = None) -> list[Tile]:
        """Returns a tile for each scored input. They share the target's array, which is loaded once."""
        arrays = {role: own.get(class_range) for role, own in opened.items()}
        if first_time:
            statistics.see(band, arrays)
        other = piece.target.provider and arrays[piece.target.provider.role]
        return [Tile(class_range[0], arrays[logits.role], other, output) for logits in piece.scored]

    if len(class_ranges) == 1 and not [each for each in statistics.named if each.sees_state]:
        # Whole rows: the kernel does every step while a row is in the cache.
        return [
            backend.whole(math, view, tile)
            for class_range, output in outputs
            for view, tile in zip(band.scored, tiles(class_range, True, output), strict=True)
        ]

    states = [backend.tiled(math, view) for view in band.scored]
    for class_range in class_ranges:
        for state, tile in zip(states, tiles(class_range, True), strict=True):
            state.reduce(tile)
    for class_range in class_ranges if compares_again(math) else ():
        for state, tile in zip(states, tiles(class_range, False), strict=True):
            state.compare(tile)
    for statistic in statistics.named:
        statistic.see_state(band, states[0])
    if needs_emit(band.columns, bool(piece.wide or viewers)):
        for class_range, output in outputs:
            for state, tile in zip(states, tiles(class_range, False, output), strict=True):
                state.emit(tile)
    return [state.finish() for state in states]
