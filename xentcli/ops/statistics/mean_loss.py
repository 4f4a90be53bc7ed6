"""The mean loss, and the sum of weights that it divides by."""

from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.simple_values import Sum
from xentcli.ops.wording import finite
from xentcli.placement import count_true, on_device, to_host


@np.errstate(all="ignore")
def weight_of(band: Band, class_weights: Array | None) -> float:
    """The sum of the band's weights, where the labels are not dense."""
    counts = band.counting()
    if counts is None:
        return float(band.rows)
    if class_weights is None and band.weights is None:
        return float(count_true(counts))
    if class_weights is None and on_device(counts):
        from xentcli.backends.exact_sums import Key, rounded_sums

        return float(rounded_sums(band.backend.sum_by_key([Key(counts, 2)], band.weights))[1])
    live = to_host(counts)
    weights = np.ones(1) if band.weights is None else to_host(band.weights)[live]
    return float(
        (weights if class_weights is None else weights * class_weights[band.column("label")[live]]).sum()
    )


class MeanLoss(Statistic[Sum]):
    name = "weight_sum"
    keys = ("loss_sum", "weight_sum", "loss_mean")

    def __init__(self, has_sample_weights: bool, class_weights: Array | None) -> None:
        self.is_weighted, self.class_weights = has_sample_weights or class_weights is not None, class_weights

    def of(self, band: Band) -> Sum | None:
        # The kernels count the rows, and sum the weights of dense labels.
        wanted = self.is_weighted and band.math.target == "sparse"
        return Sum(weight_of(band, self.class_weights)) if wanted else None

    def from_json(self, stored: Any) -> Sum:
        return Sum(stored)

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        totals = findings.totals
        if findings.math.target == "dense":
            weight = totals.dense_weight_sum
        else:
            weight = value.value if self.is_weighted and value is not None else findings.live_rows
        if not weight and findings.rows:
            findings.context.warn(
                "the rows' weights sum to 0, so there is no mean; check the labels, mask and weights"
            )
        mean = finite(totals.value_sum / weight) if weight else None
        return {"loss_sum": finite(totals.value_sum), "weight_sum": finite(weight), "loss_mean": mean}
