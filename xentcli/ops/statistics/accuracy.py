"""How well sparse labels are predicted: perplexity, accuracy and top-k accuracy. None is weighted."""

from typing import Any

import numpy as np

from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.simple_values import Sum
from xentcli.ops.wording import finite
from xentcli.placement import at_hand, count_true


@np.errstate(over="ignore")
def perplexity(nll_sum: float, rows: int) -> float | None:
    return finite(np.exp(nll_sum / rows)) if rows else None


class Accuracy(Statistic[Sum]):
    keys = ("perplexity", "accuracy")

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        totals, rows = findings.totals, findings.live_rows
        accuracy = totals.matches / rows if rows else None
        return {"perplexity": perplexity(totals.nll_sum, rows), "accuracy": accuracy}


class TopKAccuracy(Statistic[Sum]):
    name = "top_k_accuracy"
    keys = ("top_k_accuracy",)
    columns = ("rank",)

    def __init__(self, k: int) -> None:
        self.k = k

    def of(self, band: Band) -> Sum:
        # As an unsigned number, the -1 of an ignored or non-finite row is past any K.
        return Sum(count_true(at_hand(band.columns["rank"]).view(np.uint32) < self.k))

    def from_json(self, stored: Any) -> Sum:
        return Sum(stored)

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        rows = findings.live_rows
        return {"top_k_accuracy": value.value / rows if value is not None and rows else None}
