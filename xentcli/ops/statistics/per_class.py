"""Precision, recall, Dice, IoU and the mean loss of each class."""

import numpy as np

from xentcli.backends.exact_sums import Key
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.statistic import Findings
from xentcli.ops.statistics.keyed_sums import ALWAYS_DENSE_KEYS, LINE_BYTES, KeyedSums, Summing, SumsByName
from xentcli.ops.wording import finite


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

    def of(self, band: Band) -> SumsByName:
        # An ignored row's `match` and `predicted` are -1, which leaves it out.
        label_and_match = [Key(band.labels, self.classes), Key(band.columns["match"], 2)]
        sums = SumsByName(
            loss=KeyedSums.of(band, label_and_match, band.columns["value"]),
            predicted=KeyedSums.of(band, [Key(band.columns["predicted"], self.classes)]),
        )
        if self.has_sample_weights:
            sums["weight"] = KeyedSums.of(band, label_and_match, band.weights)
        return sums

    @np.errstate(all="ignore")
    def report(self, value: SumsByName | None, findings: Findings) -> Summary:
        if value is None:
            return dict.fromkeys(self.keys) | {"per_class": []}
        by_label = {
            name: sums.rekeyed(lambda key: key // 2) for name, sums in value.items() if name != "predicted"
        }
        classes = np.union1d(by_label["loss"].whole().keys, value["predicted"].whole().keys)
        rows, loss = by_label["loss"].at(classes)
        matches, predicted = value["loss"].at(2 * classes + 1)[0], value["predicted"].at(classes)[0]
        weight = by_label["weight"].at(classes)[1] if self.has_sample_weights else rows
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
        table = {key: each.tolist() for key, each in counts.items()}
        table |= {key: list(map(finite, each.tolist())) for key, each in ratios.items()}
        means = {key: _mean_where_defined(ratios[key.removesuffix("_mean")]) for key in self.keys}
        entries = [dict(zip(table, line, strict=True)) for line in zip(*table.values(), strict=True)]
        return means | {"per_class": entries}


def _mean_where_defined(values: Array) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None
