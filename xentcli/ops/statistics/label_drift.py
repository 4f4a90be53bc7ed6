"""How much better or worse than the reference the candidate predicts the labels."""

from math import sqrt

import numpy as np

from xentcli.dtypes import FLOAT64
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.accuracy import perplexity
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing, SumsByName
from xentcli.ops.statistics.simple_values import Sum
from xentcli.ops.wording import finite
from xentcli.placement import at_hand

PERPLEXITIES = ("reference_perplexity", "candidate_perplexity")


class LabelDrift(Summing):
    name = "label_drift"
    keys = (*PERPLEXITIES, "perplexity_ratio", "perplexity_ratio_stderr", "delta_p_mean", "delta_p_rms")
    columns = ("nll", "reference_nll", "delta_p")

    @np.errstate(all="ignore")
    def of(self, band: Band) -> SumsByName:
        # An ignored row's columns are 0, so it adds nothing.
        nll, reference_nll, delta_p = (at_hand(band.columns[name]) for name in self.columns)
        gaps, delta_p = nll.astype(FLOAT64) - reference_nll, delta_p.astype(FLOAT64)
        terms = {"gap": gaps, "gap^2": gaps * gaps, "delta_p": delta_p, "delta_p^2": delta_p * delta_p}
        return SumsByName({name: KeyedSums.of(band, (), each) for name, each in terms.items()})

    def report(self, value: SumsByName | None, findings: Findings) -> Summary:
        rows, totals = findings.live_rows, findings.totals
        if value is None or not rows:
            return dict.fromkeys(self.keys)
        mean = {name: sums.total() / rows for name, sums in value.items()}
        ratio, variance = perplexity(mean["gap"], 1), max(mean["gap^2"] - mean["gap"] * mean["gap"], 0)
        has_error = ratio is not None and rows > 1
        return {
            "reference_perplexity": perplexity(totals.reference_nll_sum, rows),
            "candidate_perplexity": perplexity(totals.nll_sum, rows),
            "perplexity_ratio": ratio,
            "perplexity_ratio_stderr": finite((ratio or 0) * sqrt(variance / (rows - 1)))
            if has_error
            else None,
            "delta_p_mean": finite(mean["delta_p"]),
            "delta_p_rms": finite(sqrt(mean["delta_p^2"])),
        }


class CandidatePerplexity(Statistic[Sum]):
    """All that can be said where the reference is a top k, which may not list the label."""

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        own = perplexity(findings.totals.nll_sum, findings.live_rows)
        return dict.fromkeys(LabelDrift.keys) | {"candidate_perplexity": own}
