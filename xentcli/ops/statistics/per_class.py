"""Precision, recall, Dice, IoU and the mean loss of each class."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.statistics.keyed_sums import ALWAYS_DENSE_KEYS, LINE_BYTES, KeyedSums, Summing
from xentcli.ops.statistics.statistic import Findings


class PerClass(Summing):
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
        classes = np.union1d(value["loss"].occurring() // 2, value["predicted"].occurring())
        missed, matched = 2 * classes, 2 * classes + 1
        rows, loss = value["loss"].at(missed, matched)
        matches, predicted = value["loss"].at(matched)[0], value["predicted"].at(classes)[0]
        weight = value["weight"].at(missed, matched)[1] if self.has_sample_weights else rows
        weight = weight if self.class_weights is None else weight * self.class_weights[classes]
        counts = {"class": classes, "rows": rows, "predicted": predicted, "matches": matches}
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
            each[classes == self.ignored] = np.nan
        means = {key: _mean_where_defined(ratios[key.removesuffix("_mean")]) for key in self.keys}
        return means | {"per_class": _records(counts | ratios)}


def _mean_where_defined(values: Array) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def _records(columns: Mapping[str, Array]) -> list[dict[str, Any]]:
    """A dict for each line of a table that may have hundreds of thousands, with null for what is not finite.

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
