"""A classifier's figures that only some jobs ask for."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import INT32, INT64, Array
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band, spans
from xentcli.ops.rows.outputs import whole_job_sink
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.keyed_sums import ALWAYS_DENSE_KEYS, LINE_BYTES, KeyedSums, Summing
from xentcli.ops.statistics.statistic import Findings
from xentcli.ops.wording import finite

BINS = 15
# A stored probability such as 0.6 may have been rounded up to float32, just past the edge of its bin.
STORED_ROUNDING = 2e-7
MAX_CONFUSION_CLASSES = 4096
ENTRIES_AT_ONCE = 1 << 18


class Calibration(Summing):
    """Whether a classifier is right as often as its confidence says."""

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


class PerClass(Summing):
    """Precision, recall, Dice, IoU and the mean loss of each class."""

    name = "per_class"
    keys = ("recall_mean", "dice_mean", "iou_mean")
    columns = ("value", "predicted", "match")

    def __init__(
        self, classes: int, has_sample_weights: bool, class_weights: Array | None, ignored: int
    ) -> None:
        self.ignored = ignored
        self.classes, self.has_sample_weights, self.class_weights = classes, has_sample_weights, class_weights
        # With many classes, each row of a band may have a line of its own.
        self.row_bytes = 0 if 2 * classes <= ALWAYS_DENSE_KEYS else LINE_BYTES

    def of(self, band: Band) -> dict[str, KeyedSums]:
        # An ignored row's `match` and `predicted` are -1, which leaves it out.
        label_and_match = [Key(band.labels, self.classes), Key(band.columns["match"], 2)]
        sums = {
            "loss": KeyedSums.of(band, label_and_match, band.columns["value"]),
            "predicted": KeyedSums.of(band, [Key(band.columns["predicted"], self.classes)]),
        }
        if self.has_sample_weights:
            sums["weight"] = KeyedSums.of(band, label_and_match, band.weights)
        return sums

    @np.errstate(all="ignore")
    def report(self, value: dict[str, KeyedSums] | None, findings: Findings) -> Summary:
        if value is None:
            return dict.fromkeys(self.keys) | {"per_class": []}
        class_indices = np.union1d(value["loss"].occurring() // 2, value["predicted"].occurring())
        missed, matched = 2 * class_indices, 2 * class_indices + 1
        rows, loss = value["loss"].at(missed, matched)
        matches, predicted = value["loss"].at(matched)[0], value["predicted"].at(class_indices)[0]
        weight = value["weight"].at(missed, matched)[1] if self.has_sample_weights else rows
        weight = weight if self.class_weights is None else weight * self.class_weights[class_indices]
        counts = {"class": class_indices, "rows": rows, "predicted": predicted, "matches": matches}
        # Each is NaN, and so null, where it is not defined.
        ratios = {
            "loss_mean": loss / weight,
            "precision": matches / predicted,
            "recall": matches / rows,
            "dice": 2 * matches / (rows + predicted),
            "iou": matches / (rows + predicted - matches),
        }
        # The ignored label may be a class that is predicted, but no prediction of it can be right.
        for each in ratios.values():
            each[class_indices == self.ignored] = np.nan
        means = {key: _mean_where_defined(ratios[key.removesuffix("_mean")]) for key in self.keys}
        return means | {"per_class": _records(counts | ratios)}


def _mean_where_defined(values: Array) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def _records(columns: Mapping[str, Array]) -> list[dict[str, Any]]:
    """Turns a table of perhaps 100,000s of lines into a dict for each, with None for non-finite values.

    The dicts are the attributes of objects of one class, which share one table of keys, and equal numbers
    are one object. That takes a third of the memory of plain dicts.
    """
    entry_type, records, lines = type("Entry", (), {}), [], []
    for column in columns.values():
        distinct, places = np.unique(column, return_inverse=True)
        lines.append(
            np.array([value if isfinite(value) else None for value in distinct.tolist()], object)[places]
        )
    for line in zip(*lines, strict=True):
        entry = entry_type()
        for key, value in zip(columns, line, strict=True):
            setattr(entry, key, value)
        records.append(vars(entry))
    return records


class Confusion(Summing):
    """The confusion matrix: how often each label was predicted as each class."""

    name = "confusion"
    columns = ("predicted",)

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        logits, place = pieces[0].logits, context.results[self.name]
        if logits.classes > MAX_CONFUSION_CLASSES:
            raise BadInputError(
                f"{logits.source.name} has {logits.classes:,} classes, past the limit of "
                f"{MAX_CONFUSION_CLASSES} for a confusion matrix; use --per-class, or --write predicted=OUT"
            )
        if isinstance(place, str) and "*" in place:
            raise UsageError(f"{place} is a pattern, but one confusion matrix covers all files; drop the *")
        shape = (logits.classes, logits.classes)
        chunks = (min(logits.classes, ENTRIES_AT_ONCE // logits.classes), logits.classes)
        self.sink = whole_job_sink(self.name, shape, INT64, ("label", "predicted"), chunks, context)

    def of(self, band: Band) -> dict[str, KeyedSums]:
        # The predicted class of an ignored or non-finite row is -1, which leaves it out.
        keys = [Key(each, band.math.classes) for each in (band.labels, band.columns["predicted"])]
        return {"pairs": KeyedSums.of(band, keys)}

    def write_outputs(self, value: dict[str, KeyedSums] | None, findings: Findings) -> None:
        classes = findings.math.classes
        for start, stop in spans((0, classes), (self.sink.chunks or [ENTRIES_AT_ONCE // classes])[0]):
            keys = np.arange(start * classes, stop * classes)
            counts = (value["pairs"].lines(keys) if value else 0 * keys).reshape(-1, classes)
            findings.context.space.write(self.sink, ((start, stop), (0, classes)), counts)
