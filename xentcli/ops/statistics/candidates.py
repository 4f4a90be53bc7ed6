"""Several candidates against one reference: the figures of each, and how far each lies behind the best."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.dtypes import FLOAT64, Array
from xentcli.engine.job import Summary
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.errors import Scatter, Scatters, StandardErrors
from xentcli.ops.statistics.statistic import Findings, Statistic, Statistics, Tally
from xentcli.stores.boxes import Box


class Candidates(Statistic[list[Tally]]):
    """Each candidate has the statistics of a lone comparison, and a tally of its own."""

    name = "candidates"

    def __init__(self, names: Sequence[str], statistics: Sequence[Sequence[Statistic[Any]]]) -> None:
        self.names, self.each = names, [Statistics(own) for own in statistics]

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        everyone = [statistic for own in self.each for statistic in own.reporting]
        for statistic in everyone:
            statistic.plan_outputs(pieces, context)
        self.columns = tuple({name: None for statistic in everyone for name in statistic.columns})
        self.row_bytes = sum(statistic.row_bytes for statistic in everyone)
        self.row_bytes += len(self.each) * len(self.columns) * FLOAT64.itemsize

    def prepare(self, band: Band) -> None:
        for own, view in zip(self.each, band.scored, strict=True):
            own.prepare(view)

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        for own, view in zip(self.each, band.scored, strict=True):
            own.see(view, tiles)

    def of(self, band: Band) -> list[Tally]:
        return [own.of(view) for own, view in zip(self.each, band.scored, strict=True)]

    def merge(self, earlier: list[Tally], later: list[Tally]) -> list[Tally]:
        return list(map(Statistics.merge, self.each, earlier, later))

    def after_block(
        self, value: list[Tally] | None, piece: int, block: Box, space: Workspace
    ) -> list[Tally] | None:
        for own, tally in zip(self.each, value or (), strict=False):
            own.after_block(tally, piece, block, space)
        return value

    def report(self, value: list[Tally] | None, findings: Findings) -> Summary:
        entries, ignored = [], findings.totals.ignored
        tallies = value or [{"totals": Totals()}] * len(self.each)
        for name, own, tally in zip(self.names, self.each, tallies, strict=True):
            # Only the job's count has the rows that --missing skip never visits.
            totals, summary = tally["totals"]._replace(ignored=ignored), {"name": name} | findings.summary
            entries.append(own.report(findings._replace(totals=totals, tally=tally, summary=summary)))
        shared = {key: entries[0][key] for key in ("ignored", "stderr_unit")}
        return shared | {"nonfinite": sum(each["nonfinite"] for each in entries), "candidates": entries}


class Differences(StandardErrors):
    """Standard errors of the differences between all pairs of candidates, as the best is known only later.

    Scatter number i holds every candidate's divergence minus that of candidate i.
    """

    name = "differences"
    columns = ("value",)

    def __init__(self, mean_key: str, candidates: int) -> None:
        super().__init__("difference_stderr")
        self.mean_key, self.row_bytes = mean_key, 5 * candidates * FLOAT64.itemsize

    def prepare(self, band: Band) -> None:
        """Does nothing, since each candidate's own `StandardErrors` has asked for the sums."""

    def scatters_of_rows(self, band: Band) -> dict[str, Scatter]:
        values = [view.live_column("value") for view in band.scored]
        return self.scatters_of(np.array([np.ones(band.live_rows), *values], FLOAT64))

    def table_of(self, band: Band) -> Array:
        return np.array([band.segment_table[0], *(view.segment_table[1] for view in band.scored)])

    @np.errstate(all="ignore")
    def scatters_of(self, table: Array) -> dict[str, Scatter]:
        return {str(at): Scatter.of(table[0], table[1:] - sums) for at, sums in enumerate(table[1:])}

    def report(self, value: Scatters | None, findings: Findings) -> Summary:
        entries = [
            entry | {"difference": None, "difference_stderr": None}
            for entry in findings.summary["candidates"]
        ]
        means = {at: mean for at, entry in enumerate(entries) if (mean := entry[self.mean_key]) is not None}
        if means:
            best = min(means, key=means.__getitem__)
            paired = self.finished(value)[1][str(best)]
            for at, mean in means.items():
                error = paired._replace(mean=paired.mean[at], squares=paired.squares[at]).standard_error()
                entries[at] |= {"difference": mean - means[best], "difference_stderr": error}
        return {"candidates": entries}
