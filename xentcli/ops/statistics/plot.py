"""--plot: what is gathered for the picture, beside the spread of the rows' values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.picture import Picture
from xentcli.ops.statistics.spread import ValueSpread, add_by_key
from xentcli.stores.boxes import without

# In longer sequences, neighbouring positions are averaged together.
MOST_POSITIONS = 2048
SPATIAL_NAMES = {"x", "y", "z", "width", "height", "depth", "lat", "lon", "latitude", "longitude"}


class Positions(NamedTuple):
    # Lines of (position, sum, count).
    table: Array

    def plus(self, other: "Positions") -> "Positions":
        return Positions(add_by_key(self.table, other.table))

    def to_json(self) -> Any:
        return self.table.tolist()


class Plot(Statistic[Positions]):
    """It must follow a `ValueSpread` among a job's statistics."""

    name = "positions"
    columns = ("value",)

    def __init__(self, path: str, title: str, quantity: str) -> None:
        self.picture, self.title, self.quantity = Picture(path), title, quantity
        # How many positions are averaged together; 0 if the rows are no sequences.
        self.step = 0

    def plan_outputs(self, operands: Sequence[Operands], context: Context) -> None:
        context.stage(self.picture.name, self.picture)
        if _are_sequences(operands[0]):
            longest = max(without(each.pairing.part.shape, each.logits.axis)[-1] for each in operands)
            self.labelling = operands[0].labelling
            if (starts := self.labelling.document_starts) is not None:
                longest = int(np.diff(starts, append=self.labelling.shape[0]).max())
            self.step = -(-longest // MOST_POSITIONS)

    @np.errstate(all="ignore")
    def of(self, band: Band) -> Positions | None:
        if not self.step:
            return None
        rows = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
        positions = self.labelling.positions(band.input_box)
        steps = positions[rows % len(positions)] // self.step
        counts, sums = np.bincount(steps), np.bincount(steps, band.live_column("value"))
        present = np.flatnonzero(counts)
        return Positions(np.column_stack([present, sums[present], counts[present]])) if len(rows) else None

    def from_json(self, stored: Any) -> Positions:
        return Positions(np.array(stored))

    def report(self, value: Positions | None, findings: Findings) -> Summary:
        by_position = None
        if value is not None and self.step:
            steps, sums, counts = value.table.T
            by_position = steps * self.step, sums / counts
        spread, bins = findings.values[ValueSpread.name], findings.summary.get("calibration")
        self.picture.draw(self.title, self.quantity, spread, by_position, bins)
        return {}


def _are_sequences(operands: Operands) -> bool:
    """True of a batch of sequences; false of an image or a volume, as far as shape and names tell."""
    logits = operands.logits
    if operands.labelling.shift:
        return True
    names = {name.lower() for name in logits.source.dimension_names or () if name}
    return len(logits.shape) == 3 and logits.axis > 0 and not names & SPATIAL_NAMES
