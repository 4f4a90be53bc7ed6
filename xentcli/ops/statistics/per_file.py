"""The job's means and shares again, for each file of a pattern."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from copy import copy
from itertools import compress, pairwise
from math import prod
from typing import Any

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.dtypes import FLOAT64
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.statistic import Findings, Statistic, Statistics, Tally
from xentcli.stores.boxes import replaced
from xentcli.stores.patterns import Joined

# The kernels' totals cover a whole band, so a file's totals are summed from these columns instead.
TOTALS = {
    "value": "value_sum",
    "nll": "nll_sum",
    "reference_nll": "reference_nll_sum",
    "dense_weight": "dense_weight_sum",
}


class PerFile(Statistic[dict[str, Tally]]):
    """Repeats some statistics for each file. Its value maps each file's number to a tally."""

    name = "files"

    def __init__(self, per_file: Sequence[Statistic[Any]]) -> None:
        self.inner = Statistics(per_file)
        self.row_bytes = sum(statistic.row_bytes for statistic in per_file)

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        kind, has_labels = pieces[0].target.kind, pieces[0].labelling.labels is not None
        exists = True, has_labels, has_labels and kind == "reference", kind == "dense"
        self.summed = list(compress(TOTALS, exists))
        self.columns = (
            "match",
            *self.summed,
            *(name for each in self.inner.named for name in each.columns),
        )
        # Each file's name and rows. For each piece, its first file's number and where its files begin.
        self.files: list[tuple[str, int]] = []
        self.starts: list[tuple[int, list[int]]] = []
        for piece in pieces:
            whole = piece.pairing.part
            parts, starts = (whole.parts, whole.starts) if isinstance(whole, Joined) else ([whole], [0])
            if len(parts) > 1 and not piece.axis:
                raise BadInputError(
                    f"each file of {whole.name} holds some classes of every row, so it has no figures of its "
                    "own; drop --per-file"
                )
            self.starts.append((len(self.files), starts[: len(parts)]))
            self.files += [(part.name, prod(replaced(part.shape, piece.axis, 1))) for part in parts]

    def of(self, band: Band) -> dict[str, Tally]:
        (first_file, starts), (top, bottom) = self.starts[band.piece], band.box[0]
        inner_starts = starts[bisect_right(starts, top) : bisect_left(starts, bottom)]
        edges, step = sorted({top, *inner_starts, bottom}), band.rows // (bottom - top)
        return {
            str(first_file + bisect_right(starts, start) - 1): self._tally(
                band.some_rows(slice((start - top) * step, (stop - top) * step))
            )
            for start, stop in pairwise(edges)
        }

    @np.errstate(all="ignore")
    def _tally(self, band: Band) -> Tally:
        # An ignored row's `match` is -1, and its floats are 0.
        match = band.column("match")
        sums = {TOTALS[name]: float(band.column(name).sum(dtype=FLOAT64)) for name in self.summed}
        # `ignored` is negative until `report` adds the file's rows, since --missing skip visits only some.
        band.totals = Totals(matches=int((match > 0).sum()), ignored=-int((match >= 0).sum()), **sums)
        return self.inner.of(band)

    def report(self, value: dict[str, Tally] | None, findings: Findings) -> Summary:
        # Warnings and doubts are for the whole job. A file in which no row counts just has no means.
        quiet = copy(findings.context)
        quiet.options, quiet.warnings = quiet.options.replace(strict=False, as_given=True), []
        entries, has_dice = [], "per_class" in findings.summary
        for number, (name, rows) in enumerate(self.files):
            tally = (value or {}).get(str(number), {"totals": Totals()})
            totals = tally["totals"].plus(Totals(ignored=rows))
            own = self.inner.report(Findings(findings.pieces, findings.math, rows, totals, tally, {}, quiet))
            entry: Summary = {"file": name, "rows": rows, "ignored": int(totals.ignored)}
            entry |= {key: own[key] for each in self.inner.reporting for key in each.keys}
            if has_dice:
                entry["dice"] = [None] * findings.math.classes
                for each in own["per_class"]:
                    entry["dice"][each["class"]] = each["dice"]
            entries.append(entry)
        return {"files": entries} | ({"foreground_dice": _foreground_dice(entries)} if has_dice else {})


def _foreground_dice(files: list[Summary]) -> float | None:
    """Averages each class's Dice over the files where it is defined, then over all classes except 0."""
    by_class = list(zip(*(each["dice"] for each in files), strict=True))[1:]
    defined = ([dice for dice in of_files if dice is not None] for of_files in by_class)
    means = [sum(each) / len(each) for each in defined if each]
    return sum(means) / len(means) if means else None
