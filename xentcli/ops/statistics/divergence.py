"""The figures of a comparison: the KL's mean and quantiles, agreement, and both models' perplexities."""

from math import sqrt

import numpy as np

from xentcli.dtypes import FLOAT64
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing
from xentcli.ops.statistics.spread import Spread, ValueSpread
from xentcli.ops.statistics.totals import perplexity
from xentcli.ops.wording import finite

PERPLEXITIES = ("reference_perplexity", "candidate_perplexity")
QUANTILES = {"kl_median": 0.5, "kl_p90": 0.9, "kl_p99": 0.99, "kl_p999": 0.999}


class Divergence(ValueSpread):
    keys = ("kl_mean", "kl_stderr", *QUANTILES, "kl_max", "top1_agreement", "top1_agreement_stderr")

    def report(self, value: Spread | None, findings: Findings) -> Summary:
        rows, totals = findings.live_rows, findings.totals
        if value is None:
            if findings.rows:
                findings.context.warn("every row is ignored, so there is no mean; check the labels and mask")
            return dict.fromkeys(self.keys)
        agreement = totals.matches / rows
        return {
            "kl_mean": finite(totals.value_sum / rows),
            "kl_stderr": finite(sqrt(value.squares / (rows - 1) / rows)) if rows > 1 else None,
            **{key: finite(value.quantile(share)) for key, share in QUANTILES.items()},
            "kl_max": finite(value.peak),
            "top1_agreement": agreement,
            "top1_agreement_stderr": sqrt(agreement * (1 - agreement) / (rows - 1)) if rows > 1 else None,
        }


class CoveredMass(Summing):
    """The mean probability that a reference's top k holds."""

    name = "covered_mass"
    keys = ("covered_mass",)

    def __init__(self, reference: str, is_normalised: bool) -> None:
        """`is_normalised` says that each row is taken over its sum, so that an offset does no harm."""
        self.reference, self.is_normalised = reference, is_normalised

    def of(self, band: Band) -> dict[str, KeyedSums]:
        return {"mass": KeyedSums.of(band, (), band.columns["covered_mass"])}

    def report(self, value: dict[str, KeyedSums] | None, findings: Findings) -> Summary:
        rows = findings.live_rows
        mass = finite(value["mass"].total() / rows) if value and rows else None
        # The likeliest class alone has at least 1 / classes.
        if mass is not None and mass < 0.5 / findings.math.classes and not self.is_normalised:
            findings.context.doubt(
                f"the rows of {self.reference} hold a probability of {mass:.2g} on average, too little for "
                "a top k; if they are logits, save log-probabilities, or add --tail renormalise"
            )
        return {"covered_mass": mass}


class LabelDrift(Summing):
    """How much better or worse than the reference the candidate predicts the labels."""

    name = "label_drift"
    keys = (*PERPLEXITIES, "perplexity_ratio", "perplexity_ratio_stderr", "delta_p_mean", "delta_p_rms")
    columns = ("nll", "reference_nll", "delta_p")

    @np.errstate(all="ignore")
    def of(self, band: Band) -> dict[str, KeyedSums]:
        # An ignored row's columns are 0, so it adds nothing.
        nll, reference_nll, delta_p = (band.columns[name] for name in self.columns)
        gaps, delta_p = nll.astype(FLOAT64) - reference_nll, delta_p.astype(FLOAT64)
        terms = {"gap": gaps, "gap^2": gaps * gaps, "delta_p": delta_p, "delta_p^2": delta_p * delta_p}
        return {name: KeyedSums.of(band, (), each) for name, each in terms.items()}

    def report(self, value: dict[str, KeyedSums] | None, findings: Findings) -> Summary:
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


class CandidatePerplexity(Statistic[None]):
    """All that can be said where the reference is a top k, which may not list the label."""

    def report(self, value: None, findings: Findings) -> Summary:
        own = perplexity(findings.totals.nll_sum, findings.live_rows)
        return dict.fromkeys(LabelDrift.keys) | {"candidate_perplexity": own}
