"""What is learnt from a band beside its totals: the spread, the worst rows, the mean by position."""

from typing import NamedTuple

import numpy as np

from xentcli.backends.protocol import RowMath, Rows, Tile
from xentcli.dtypes import FLOAT64, Array, to_host, widen
from xentcli.ops.rows.inputs import Band
from xentcli.ops.statistics.tally import Spread, Tally, Worst, highest
from xentcli.stores.boxes import Box, Shape, extent, without

SAMPLED_ROWS, SAMPLED_CLASSES = 64, 32


class Statistics(NamedTuple):
    spread: bool = False
    worst: int = 0
    # Positions that are averaged together; 0 for no mean by position.
    position_step: int = 0
    # In float64, for the sum of weights.
    class_weights: Array | None = None

    @property
    def wanted(self) -> bool:
        return self.spread or self.worst > 0

    @np.errstate(all="ignore")
    def of(self, rows: Rows, inputs: Band, piece: int, box: Box, shape: Shape, axis: int) -> Tally:
        if not self.wanted:
            return Tally()
        box, shape = without(box, axis), without(shape, axis)
        values, live = to_host(rows.columns["value"]), inputs.live()
        numbers = np.arange(len(values)) if live is None else np.flatnonzero(live)
        if not len(numbers):
            return Tally()
        values = values if len(numbers) == len(values) else values[numbers]
        tally = Tally(spread=Spread.of(values) if self.spread else None)
        if self.position_step:
            steps = (numbers % extent(box)[-1] + box[-1][0]) // self.position_step
            counts, sums = np.bincount(steps), np.bincount(steps, values)
            present = np.flatnonzero(counts)
            tally = tally._replace(positions=np.column_stack([present, sums[present], counts[present]]))
        if self.worst:
            picked = highest(values, self.worst)
            chosen = numbers[picked]
            flat = np.zeros(len(chosen), np.int64)
            offsets = np.unravel_index(chosen, extent(box)) if box else ()
            for offset, (start, _), size in zip(offsets, box, shape, strict=True):
                flat = flat * size + start + offset
            predicted, reference = rows.columns["predicted"], rows.columns.get("reference_predicted")
            classes = [
                np.full(len(chosen), -1) if c is None else to_host(c)[chosen]
                for c in ((predicted, rows.labels) if reference is None else (reference, predicted))
            ]
            table = np.column_stack([values[picked], np.full(len(chosen), piece), flat, *classes])
            tally = tally._replace(worst=Worst(self.worst, table.astype(FLOAT64)).ranked())
        return tally


class ProbabilityCheck:
    """Whether the first rows lie in [0, 1] and sum to 1, as logits hardly ever do."""

    def __init__(self, math: RowMath) -> None:
        # For each input: the rows' sums, or None once it is cleared.
        self.sums: list[Array | None] = [0.0] * (2 if math.target == "reference" else 1)
        self.fractional = [False, False]

    def add(self, tile: Tile) -> None:
        arrays = (tile.other, tile.logits)[-len(self.sums) :]
        for which, (sums, array) in enumerate(zip(self.sums, arrays, strict=True)):
            if sums is None or array is None:
                continue
            inner = min(array.shape[2], SAMPLED_ROWS)
            sample = array[
                : max(1, min(SAMPLED_ROWS // inner, (1 << 20) // (array.shape[1] * inner))), :, :inner
            ]
            # A glance settles it for real logits.
            for part in (sample[:, :SAMPLED_CLASSES], sample):
                values = widen(np.ascontiguousarray(to_host(part)), FLOAT64)
                if not ((values >= 0) & (values <= 1)).all():
                    self.sums[which] = None
                    break
            else:
                rows = min(len(values), len(sums)) if np.ndim(sums) else len(values)
                self.sums[which] = (sums[:rows] if np.ndim(sums) else sums) + values[:rows].sum(axis=1)
                self.fractional[which] |= bool(((values > 0) & (values < 1)).any())

    def verdict(self) -> int:
        """A bit for each input that looks so. Rows of zeros are taken for padding."""
        return sum(
            1 << which
            for which, sums in enumerate(self.sums)
            if sums is not None and self.fractional[which] and ((np.abs(sums - 1) < 1e-2) | (sums == 0)).all()
        )
