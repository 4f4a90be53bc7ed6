"""Whether a classifier is right as often as its confidence says."""

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import INT32
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.keyed_sums import KeyedSums, Summing
from xentcli.ops.statistics.statistic import Findings
from xentcli.ops.wording import finite

BINS = 15
# A stored probability such as 0.6 may have been rounded up to float32, just past the edge of its bin.
STORED_ROUNDING = 2e-7


class Calibration(Summing):
    name = "calibration"
    keys = ("ece", "brier", "entropy_mean")
    columns = ("confidence", "match", "brier", "entropy")

    @np.errstate(invalid="ignore")
    def of(self, band: Band) -> dict[str, KeyedSums]:
        confidence = band.columns["confidence"]
        # In the confidence's own precision, so that a rounded 1/5 stays in the bin that 1/5 closes.
        # An ignored row's 0, and a NaN, fall in no bin.
        factor = confidence.dtype.type(BINS * (1 - STORED_ROUNDING * band.math.from_probs))
        bins = np.ceil(np.fmax(confidence * factor, 0)).astype(INT32) - 1
        return {
            "confidence": KeyedSums.of(band, [Key(bins, BINS), Key(band.columns["match"], 2)], confidence),
            "brier": KeyedSums.of(band, (), band.columns["brier"]),
            "entropy": KeyedSums.of(band, (), band.columns["entropy"]),
        }

    def report(self, value: dict[str, KeyedSums] | None, findings: Findings) -> Summary:
        live = findings.live_rows
        if value is None or not live:
            empty = {"confidence": None, "accuracy": None, "rows": 0}
            return dict.fromkeys(self.keys) | {"calibration": [dict(empty) for _ in range(BINS)]}
        counts, sums = (each.reshape(BINS, 2) for each in value["confidence"].at(np.arange(2 * BINS)))
        rows, matches, confidence = counts.sum(axis=1), counts[:, 1], sums.sum(axis=1)
        return {
            # A non-finite row is in no bin, and must not go unnoticed.
            "ece": float(np.abs(matches - confidence).sum() / live) if rows.sum() == live else None,
            "brier": finite(value["brier"].total() / live),
            "entropy_mean": finite(value["entropy"].total() / live),
            "calibration": [
                {"confidence": total / n if n else None, "accuracy": right / n if n else None, "rows": n}
                for total, right, n in zip(confidence.tolist(), matches.tolist(), rows.tolist(), strict=True)
            ],
        }
