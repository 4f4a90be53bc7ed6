"""Cross-entropy with sparse or dense labels, and its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xentcli.dtypes import FLOAT64, Array, to_host, widen
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger, Work, Workspace
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.rows.inputs import is_dense, is_per_row, mismatch, read_dense, require_real
from xentcli.ops.rows.job import ROW_NUMBERS, RowJob, Wiring
from xentcli.ops.rows.pairing import Pairing
from xentcli.ops.rows.total_weight import TotalWeight
from xentcli.ops.rows.work import Piece
from xentcli.ops.statistics.band import Statistics
from xentcli.ops.statistics.tally import Tally
from xentcli.ops.wording import counted, finite
from xentcli.stores.boxes import Shape, replaced, whole
from xentcli.stores.inputs import open_parts


def perplexity(nll_sum: float, rows: int) -> float | None:
    with np.errstate(over="ignore"):
        return finite(float(np.exp(nll_sum / rows))) if rows else None


class LossJob(RowJob):
    roles = ("logits", "labels", "mask", "sample_weights")
    dense: bool | None = None

    def _read_class_weights(self) -> Array:
        source = open_parts(self.options.class_weights, "class_weights").joined()
        self.reads([source])
        require_real(source)
        if source.shape != (self.classes,):
            raise BadInputError(
                f"{source.name} has shape {source.shape}, but there are {self.classes} classes on axis "
                f"{self.axis}; give one weight for each"
            )
        box = whole(source.shape)
        weights = widen(to_host(self.space.read(source, box, "class_weights", box)), FLOAT64).copy()
        if not np.isfinite(weights).all():
            raise BadInputError(
                f"{source.name}: weight {np.isfinite(weights).argmin()} is not finite; correct it"
            )
        return weights

    def constants(self) -> dict[str, Any]:
        o = self.options
        self.space = Workspace(lambda size: np.empty(size, np.uint8))
        self.class_weights = None if o.class_weights is None else self._read_class_weights()
        class_weights = None if self.class_weights is None else self.class_weights.astype(self.real)
        return {"smoothing": o.label_smoothing, "z_loss": o.z_loss, "class_weights": class_weights}

    def statistics(self) -> Statistics:
        return Statistics(worst=self.options.worst or 0, class_weights=self.class_weights)

    def wire(self, pairing: Pairing, shape: Shape) -> Wiring:
        o, logits, labels = self.options, pairing.sources["logits"], pairing.sources["labels"]
        require_real(labels)
        dense = is_dense(labels.shape, shape, self.axis)
        if not (dense or is_per_row(labels.shape, shape, self.axis)) or self.dense not in (None, dense):
            raise mismatch(labels, logits, shape, self.axis, may_be_dense=self.dense is not False)
        self.dense = dense
        if dense and o.shift:
            raise BadInputError(f"{labels.name} holds dense labels, but --shift needs class numbers")
        if dense and any(condition.key in ("perplexity", "accuracy") for condition in o.fail_if):
            raise UsageError(f"{labels.name} holds dense labels, so --fail-if has no perplexity or accuracy")
        return Wiring(
            {"logits": logits} | ({"labels": labels} if dense else {}),
            None if dense else labels,
            value_sink=self.sink(pairing, "output", self.value_dtype, None),
            wide_sink=self.sink(pairing, "backprop", self.output_dtype(logits.dtype), self.classes),
        )

    def prepare(self, run: Callable[[Work], Any], ledger: Ledger) -> None:
        if self.options.reduction == "mean" and self.options.backprop is not None:
            total = run(TotalWeight(self.context, self.work, self.class_weights)).weight_sum
            scale = 1 / total if total else 0.0
            self.work.pieces = [
                p._replace(math=p.math._replace(gradient_scale=scale)) for p in self.work.pieces
            ]

    def _likeliest_label(self, piece: Piece, position: list[int]) -> int:
        box = replaced(tuple((i, i + 1) for i in position), self.axis, (0, self.classes))
        return int(
            widen(
                to_host(read_dense(piece.wide["labels"], box, "labels", False, self.space)), FLOAT64
            ).argmax()
        )

    def facts(self, ledger: Ledger) -> Summary:
        ledger.counts += self.space.counts
        tally: Tally = ledger.partial
        totals, o = tally.totals, self.options
        summary, live = super().facts(ledger), self.rows - int(totals.ignored)
        weighted = o.sample_weights is not None or o.class_weights is not None
        weight = float(totals.dense_weight_sum if self.dense else tally.weight_sum if weighted else live)
        if totals.unnormalised:
            name = self.inputs["labels"].name
            self.warn(
                f"{name} has {counted(totals.unnormalised, 'row')} whose sum is not 1; "
                "check the labels and --axis"
            )
        if not weight and self.rows:
            self.warn("the rows' weights sum to 0, so there is no mean; check the labels, mask and weights")
        if o.reduction == "mean" and totals.rounded_away * 2 > totals.nonzero:
            self.warn(
                f"{totals.rounded_away / totals.nonzero:.0%} of the mean's gradient rounds to 0 in float16; "
                "use --dtype float32 or bfloat16, or --reduction sum"
            )
        summary |= {
            "ignored": int(totals.ignored),
            "loss_sum": finite(totals.value_sum),
            "weight_sum": finite(weight),
        }
        summary["loss_mean"] = finite(totals.value_sum / weight) if weight else None
        if not self.dense:
            summary["perplexity"] = perplexity(totals.nll_sum, live)
            summary["accuracy"] = totals.matches / live if live else None
        summary["worst"] = [
            entry
            | {
                "label": self._likeliest_label(piece, position) if self.dense else label,
                "predicted": predicted,
            }
            for entry, piece, position, predicted, label in self.worst_rows(tally, "loss")
        ]
        self.draw(tally, "loss")
        return summary


plan = LossJob
NUMBERS = dict.fromkeys(
    (*ROW_NUMBERS, "ignored", "loss_sum", "weight_sum", "loss_mean", "perplexity", "accuracy")
)
