"""The figures of a comparison: the divergence's mean and quantiles, agreement and perplexities."""

from math import sqrt

import numpy as np

from xentcli.dtypes import FLOAT64
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.errors import Scatters, StandardErrors
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing
from xentcli.ops.statistics.spread import Spread, ValueSpread
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.statistics.totals import perplexity
from xentcli.ops.wording import finite

PERPLEXITIES = ("reference_perplexity", "candidate_perplexity")
RATIO_ERROR = "perplexity_ratio_stderr"
QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}


class MeanDivergence(Statistic[None]):
    def __init__(self, key: str) -> None:
        """`key`, such as "kl", is the prefix of the divergence's summary keys."""
        self.keys = (f"{key}_mean", "top1_agreement")

    def report(self, value: None, findings: Findings) -> Summary:
        rows, totals = findings.live_rows, findings.totals
        if rows:
            return dict(zip(self.keys, (finite(totals.value_sum / rows), totals.matches / rows), strict=True))
        if findings.rows:
            findings.context.warn("every row is ignored, so there is no mean; check the labels and mask")
        return dict.fromkeys(self.keys)


class DivergenceQuantiles(ValueSpread):
    def __init__(self, key: str) -> None:
        self.keys = tuple(f"{key}_{name}" for name in (*QUANTILES, "max"))

    def report(self, value: Spread | None, findings: Findings) -> Summary:
        if value is None:
            return dict.fromkeys(self.keys)
        figures = (*map(value.quantile, QUANTILES.values()), value.peak)
        return dict(zip(self.keys, map(finite, figures), strict=True))


class DivergenceErrors(StandardErrors):
    def __init__(self, key: str, has_ratio: bool) -> None:
        """With `has_ratio` it must report after `LabelDrift`."""
        super().__init__(f"{key}_stderr", "top1_agreement_stderr", *[RATIO_ERROR] * has_ratio)

    def report(self, value: Scatters | None, findings: Findings) -> Summary:
        errors = super().report(value, findings)
        if errors.get(RATIO_ERROR) is not None:
            # So far it is the error of the ratio's logarithm.
            ratio = findings.summary["perplexity_ratio"]
            errors[RATIO_ERROR] = ratio and finite(ratio * errors[RATIO_ERROR])
        return errors


class CoveredMass(Summing):
    """The mean probability that a reference's top k holds."""

    name = "covered_mass"
    keys = ("covered_mass",)

    def __init__(self, reference: str, is_normalised: bool) -> None:
        """`is_normalised` says that each row is divided by its sum, so that an offset does no harm."""
        self.reference, self.is_normalised = reference, is_normalised

    def of(self, band: Band) -> dict[str, KeyedSums]:
        return {"mass": KeyedSums.of(band, (), band.notes["covered_mass"])}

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
    keys = (*PERPLEXITIES, "perplexity_ratio", "delta_p_mean", "delta_p_rms")
    columns = ("nll", "reference_nll", "delta_p")

    @np.errstate(all="ignore")
    def of(self, band: Band) -> dict[str, KeyedSums]:
        # An ignored row's columns are 0, so it adds nothing.
        nll, reference_nll, delta_p = (band.columns[name] for name in self.columns)
        gaps, delta_p = nll.astype(FLOAT64) - reference_nll, delta_p.astype(FLOAT64)
        terms = {"gap": gaps, "delta_p": delta_p, "delta_p^2": delta_p * delta_p}
        return {name: KeyedSums.of(band, (), each) for name, each in terms.items()}

    def report(self, value: dict[str, KeyedSums] | None, findings: Findings) -> Summary:
        rows, totals = findings.live_rows, findings.totals
        if value is None or not rows:
            return dict.fromkeys(self.keys)
        mean = {name: sums.total() / rows for name, sums in value.items()}
        return {
            "reference_perplexity": perplexity(totals.reference_nll_sum, rows),
            "candidate_perplexity": perplexity(totals.nll_sum, rows),
            "perplexity_ratio": perplexity(mean["gap"], 1),
            "delta_p_mean": finite(mean["delta_p"]),
            "delta_p_rms": finite(sqrt(mean["delta_p^2"])),
        }


class CandidatePerplexity(Statistic[None]):
    """The only figure about labels when the reference is a top k, which may not list the label."""

    keys = ("candidate_perplexity",)

    def report(self, value: None, findings: Findings) -> Summary:
        own = perplexity(findings.totals.nll_sum, findings.live_rows)
        return dict.fromkeys((*LabelDrift.keys, RATIO_ERROR)) | {"candidate_perplexity": own}
