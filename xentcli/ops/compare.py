"""The KL divergence of a candidate's rows from a reference's."""

from math import sqrt

from xentcli.dtypes import dtype_name
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger
from xentcli.errors import BadInputError
from xentcli.ops.loss import perplexity
from xentcli.ops.rows.inputs import is_per_row, mismatch, require_real
from xentcli.ops.rows.job import ROW_NUMBERS, RowJob, Wiring
from xentcli.ops.rows.pairing import Pairing
from xentcli.ops.statistics.band import Statistics
from xentcli.ops.statistics.tally import Tally
from xentcli.ops.wording import finite
from xentcli.stores.boxes import Shape, without
from xentcli.stores.protocol import Source


class CompareJob(RowJob):
    roles = ("reference", "candidate", "labels", "mask")
    logit_roles = 2

    def class_count(self, lead: Source) -> int:
        stored, wanted = lead.shape[self.axis], self.options.classes
        if wanted and wanted > stored:
            raise BadInputError(
                f"--classes is {wanted}, but {lead.name} has {stored} on axis {self.axis}; lower it"
            )
        return wanted or stored

    def statistics(self) -> Statistics:
        return Statistics(spread=True, worst=self.options.worst or 0)

    def build(self) -> None:
        super().build()
        if len({parts.sources[0].dtype for parts in self.logits}) > 1:
            both = " and ".join(
                f"{parts.name} is {dtype_name(parts.sources[0].dtype)}" for parts in self.logits
            )
            self.warn(f"{both}, so rounding is part of the KL; store both in one dtype to leave it out")

    def _check_candidate(self, reference: Source, candidate: Source) -> None:
        one, other = reference.shape, candidate.shape
        differing = [axis for axis, sizes in enumerate(zip(one, other, strict=False)) if sizes[0] != sizes[1]]
        if len(one) == len(other) and without(one, self.axis) == without(other, self.axis):
            if self.class_count(candidate) == self.classes:
                return
            remedy = f"if one vocabulary is padded, add --classes {min(one[self.axis], other[self.axis])}"
        elif len(one) == len(other) and len(differing) == 1 and self.options.classes:
            remedy = f"--axis {differing[0]} would fit"
        else:
            remedy = "compare logits of the same rows"
        raise BadInputError(f"{reference.name} has shape {one} but {candidate.name} has {other}; {remedy}")

    def wire(self, pairing: Pairing, shape: Shape) -> Wiring:
        wide = {role: pairing.sources[role] for role in self.roles[:2]}
        self._check_candidate(*wide.values())
        if (labels := pairing.sources.get("labels")) is not None:
            require_real(labels)
            if labels.shape != shape and not is_per_row(labels.shape, shape, self.axis):
                raise mismatch(labels, wide["reference"], shape, self.axis, may_be_dense=False)
        return Wiring(wide, labels, value_sink=self.sink(pairing, "output", self.value_dtype, None))

    def facts(self, ledger: Ledger) -> Summary:
        tally: Tally = ledger.partial
        totals, spread = tally.totals, tally.spread
        summary = super().facts(ledger) | {"ignored": int(totals.ignored)} | dict.fromkeys(KL_KEYS)
        live = self.rows - int(totals.ignored)
        if spread is not None:
            summary |= {
                "kl_mean": finite(totals.value_sum / live),
                "kl_stderr": finite(sqrt(spread.squares / (live - 1) / live)) if live > 1 else None,
                "kl_median": finite(spread.quantile(0.5)),
                "kl_p99": finite(spread.quantile(0.99)),
                "kl_max": finite(spread.peak),
                "top1_agreement": totals.matches / live,
            }
        elif self.rows:
            self.warn("every row is ignored, so there is no mean; check the labels and mask")
        if self.options.labels is not None:
            summary["reference_perplexity"] = perplexity(totals.reference_nll_sum, live)
            summary["candidate_perplexity"] = perplexity(totals.nll_sum, live)
        summary["worst"] = [
            entry | {"reference_top": reference, "candidate_top": candidate}
            for entry, _, _, reference, candidate in self.worst_rows(tally, "kl")
        ]
        self.draw(tally, "KL divergence")
        return summary


KL_KEYS = ("kl_mean", "kl_stderr", "kl_median", "kl_p99", "kl_max", "top1_agreement")

plan = CompareJob
NUMBERS = dict.fromkeys((*ROW_NUMBERS, "ignored", *KL_KEYS)) | dict.fromkeys(
    ("reference_perplexity", "candidate_perplexity"), "labels"
)
