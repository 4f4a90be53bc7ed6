"""Figures and warnings that come from the totals which the kernels always keep."""

from collections.abc import Mapping
from math import inf

import numpy as np

from xentcli.backends.protocol import RowMath, Totals
from xentcli.device_array import on_device, to_host
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.wording import counted, finite


class BadRows(Statistic[None]):
    """Warns of rows that are not finite, and of values that the output's dtype cannot hold."""

    def __init__(self, logits: Mapping[str, str], why_infinite: str = "") -> None:
        """`logits` maps each role with logits or log-probabilities to the name of its input."""
        self.logits, self.why_infinite = logits, why_infinite

    def report(self, value: None, findings: Findings) -> Summary:
        totals, warn = findings.totals, findings.context.warn
        if totals.nonfinite:
            # One NaN would have made the sum NaN, so these rows' logits are sound.
            is_infinite = self.why_infinite and totals.value_sum == inf
            read = [*self.logits.values(), *findings.context.heads.values()]
            cause = self.why_infinite if is_infinite else f"look for NaN or infinities in {' or '.join(read)}"
            warn(f"{counted(totals.nonfinite, 'row')} gave a non-finite result; {cause}")
        warn_of_rounding(totals, findings.math, findings.context)
        ignored = {} if findings.math.target == "none" else {"ignored": int(totals.ignored)}
        return {"nonfinite": int(totals.nonfinite), **ignored}


def warn_of_rounding(totals: Totals, math: RowMath, context: Context) -> None:
    if math.gradient_scale != 1 and totals.rounded_away * 2 > totals.nonzero:
        context.warn(
            f"{totals.rounded_away / totals.nonzero:.0%} of the mean's gradient rounds to 0 in float16; "
            "use --dtype float32 or bfloat16, or --reduction sum"
        )
    if totals.overflowed:
        values = counted(totals.overflowed, "finite value")
        context.warn(f"{values} overflowed the output's dtype; use a wider --dtype")


@np.errstate(all="ignore")
def weight_of(band: Band, class_weights: Array | None) -> float:
    """The sum of the band's weights, where the labels are not dense."""
    counts = band.counting()
    if counts is None:
        return float(band.rows)
    if class_weights is None and band.weights is None:
        return float(np.count_nonzero(counts))
    if class_weights is None and on_device(counts):
        from xentcli.backends.exact_sums import Key, rounded_sums

        return float(rounded_sums(band.backend.sum_by_key([Key(counts, 2)], band.weights))[1])
    live = to_host(counts)
    weights = np.ones(1) if band.weights is None else to_host(band.weights)[live]
    return float(
        (weights if class_weights is None else weights * class_weights[band.column("label")[live]]).sum()
    )


class MeanLoss(Statistic[float]):
    name = "weight_sum"
    keys = ("loss_sum", "weight_sum", "loss_mean")

    def __init__(self, has_sample_weights: bool, class_weights: Array | None) -> None:
        self.is_weighted, self.class_weights = has_sample_weights or class_weights is not None, class_weights

    def of(self, band: Band) -> float | None:
        # The kernels count the rows, and sum the weights of dense labels.
        wanted = self.is_weighted and band.math.target == "sparse"
        return weight_of(band, self.class_weights) if wanted else None

    def report(self, value: float | None, findings: Findings) -> Summary:
        totals = findings.totals
        if findings.math.target == "dense":
            weight = totals.dense_weight_sum
        else:
            weight = value if self.is_weighted and value is not None else findings.live_rows
        if not weight and findings.rows:
            findings.context.warn(
                "the rows' weights sum to 0, so there is no mean; check the labels, mask and weights"
            )
        mean = finite(totals.value_sum / weight) if weight else None
        return {"loss_sum": finite(totals.value_sum), "weight_sum": finite(weight), "loss_mean": mean}


@np.errstate(over="ignore")
def perplexity(nll_sum: float, rows: int) -> float | None:
    return finite(np.exp(nll_sum / rows)) if rows else None


class Accuracy(Statistic[None]):
    """How well sparse labels are predicted. Neither figure is weighted."""

    keys = ("perplexity", "accuracy")

    def report(self, value: None, findings: Findings) -> Summary:
        totals, rows = findings.totals, findings.live_rows
        accuracy = totals.matches / rows if rows else None
        return {"perplexity": perplexity(totals.nll_sum, rows), "accuracy": accuracy}


class TopKAccuracy(Statistic[int]):
    name = "top_k_accuracy"
    keys = ("top_k_accuracy",)
    columns = ("rank",)

    def __init__(self, k: int) -> None:
        self.k = k

    def of(self, band: Band) -> int:
        # As an unsigned number, the -1 of an ignored or non-finite row is past any K.
        return int(np.count_nonzero(band.columns["rank"].view(np.uint32) < self.k))

    def report(self, value: int | None, findings: Findings) -> Summary:
        rows = findings.live_rows
        return {"top_k_accuracy": value / rows if value is not None and rows else None}
