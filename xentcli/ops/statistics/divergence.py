"""The figures of a comparison: the KL's mean and quantiles, and how often the argmaxes agree."""

from math import sqrt

from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing, SumsByName
from xentcli.ops.statistics.spread import Spread, ValueSpread
from xentcli.ops.wording import finite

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

    def of(self, band: Band) -> SumsByName:
        return SumsByName(mass=KeyedSums.of(band, (), band.columns["covered_mass"]))

    def report(self, value: SumsByName | None, findings: Findings) -> Summary:
        rows = findings.live_rows
        mass = finite(value["mass"].total() / rows) if value and rows else None
        # The likeliest class alone has at least 1 / classes.
        if mass is not None and mass < 0.5 / findings.math.classes and not self.is_normalised:
            findings.context.doubt(
                f"the rows of {self.reference} hold a probability of {mass:.2g} on average, too little for "
                "a top k; if they are logits, save log-probabilities, or add --tail renormalise"
            )
        return {"covered_mass": mass}
