"""Warnings of what the kernels have counted."""

from collections.abc import Mapping
from math import inf

from xentcli.engine.job import Summary
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.simple_values import Sum
from xentcli.ops.wording import counted, overflow_warning


class Faults(Statistic[Sum]):
    def __init__(self, logits: Mapping[str, str], why_infinite: str = "") -> None:
        """`logits` has the name of each input of logits or log-probabilities, by role."""
        self.logits, self.why_infinite = logits, why_infinite

    def report(self, value: Sum | None, findings: Findings) -> Summary:
        totals, warn = findings.totals, findings.context.warn
        read = {**self.logits, **findings.context.heads}
        if totals.nonfinite:
            # One NaN would have made the sum NaN, so these rows' logits are sound.
            is_infinite = self.why_infinite and totals.value_sum == inf
            search = f"look for NaN or infinities in {' or '.join(read.values())}"
            cause = self.why_infinite if is_infinite else search
            warn(f"{counted(totals.nonfinite, 'row')} gave a non-finite result; {cause}")
        if findings.math.gradient_scale != 1 and totals.rounded_away * 2 > totals.nonzero:
            warn(
                f"{totals.rounded_away / totals.nonzero:.0%} of the mean's gradient rounds to 0 in float16; "
                "use --dtype float32 or bfloat16, or --reduction sum"
            )
        if totals.overflowed:
            warn(overflow_warning(totals.overflowed))
        return {"nonfinite": int(totals.nonfinite)}


class IgnoredRows(Statistic[Sum]):
    def report(self, value: Sum | None, findings: Findings) -> Summary:
        return {"ignored": int(findings.totals.ignored)}
