"""Cross-entropy with sparse or dense labels, and its gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xentcli.backends.schema import COLUMNS
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.engine.job import Passes, Summary
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.opening import Inputs, open_inputs, open_logits, require_top_k, row_math, value_dtype
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.inputs.shapes import is_dense, is_per_row, mismatch, require_real
from xentcli.ops.logits.provider import Provider, Stored
from xentcli.ops.rows.outputs import WIDE, RowOutput, column_outputs
from xentcli.ops.rows.piece import Piece, Target
from xentcli.ops.scores.shared import main_pass, open_labelling, passes_before_scoring, score_statistics
from xentcli.ops.statistics.checks import LabelDistributions, logit_checks
from xentcli.ops.statistics.errors import StandardErrors, UnweightedErrors
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.totals import Accuracy, Faults, MeanLoss, TopKAccuracy
from xentcli.options.rows import LossOptions
from xentcli.stores.boxes import replaced
from xentcli.stores.inputs import open_parts

# The keys that --fail-if may name, each with the option without which it is not reported.
NUMBERS = {
    **dict.fromkeys(("rows", "classes", "nonfinite", "ignored", *MeanLoss.keys, *Accuracy.keys)),
    "loss_stderr": None,
    **dict.fromkeys(TopKAccuracy.keys, "top_k"),
    # Spelled out, since their statistics are imported only when they are wanted.
    **dict.fromkeys(("recall_mean", "dice_mean", "iou_mean"), "per_class"),
    **dict.fromkeys(("ece", "brier", "entropy_mean"), "calibration"),
    "foreground_dice": "per_file",
    "temperature": "fit_temperature",
}
WHY_INFINITE = "the label has probability 0, so its loss is infinite; check the labels, or ignore such rows"


def plan(options: LossOptions, context: Context) -> Plan:
    inputs = open_inputs(options, context, "logits", "labels", "mask", "label_mask", "sample_weights")
    all_logits = open_logits(options, context, inputs, "logits")
    logits, dense = all_logits[0], takes_dense_labels(options, inputs.pairings[0], all_logits[0])
    pieces = [labelled_piece(options, *each, dense) for each in zip(inputs.pairings, all_logits, strict=True)]
    require_top_k(options.top_k, logits)
    class_weights = read_class_weights(options, context, logits)

    math = row_math(options, context, pieces[0])
    math = math._replace(
        ignore_index=options.ignore_index,
        smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        class_weights=None if class_weights is None else class_weights.astype(math.real),
    )
    outputs = column_outputs(options.write, value_dtype(context, logits)) | {
        "output": RowOutput("value", value_dtype(context, logits)),
        "backprop": RowOutput(WIDE, context.output_dtype(logits.dtype), logits.read_width),
    }
    statistics = _statistics(options, inputs, logits, dense, class_weights)
    rows = main_pass(options, context, pieces, math, outputs, statistics)

    def passes() -> Passes[Summary]:
        yield from passes_before_scoring(options, rows, context, class_weights)
        if not options.fit_temperature:
            return (yield from rows.reported(context))
        from xentcli.ops.passes.temperature import fit_temperature

        temperature = yield from fit_temperature(rows)
        rows.math = rows.math._replace(temperature=temperature)
        return (yield from rows.reported(context)) | {"temperature": temperature}

    return rows, passes()


def _statistics(
    options: LossOptions, inputs: Inputs, logits: Provider, dense: bool, class_weights: Array | None
) -> list[Statistic[Any]]:
    weighted = options.sample_weights is not None
    names = inputs.names("logits")
    statistics = [*logit_checks(options, [logits], names), Faults(names, WHY_INFINITE)]
    statistics += [LabelDistributions(inputs.names("labels"))] if dense and not options.as_given else []
    means: list[Statistic[Any]] = [MeanLoss(weighted, class_weights), *([] if dense else [Accuracy()])]
    means += _means_on_request(options, logits.classes, class_weights)
    errors = (UnweightedErrors if dense and class_weights is not None else StandardErrors)("loss_stderr")
    listed = {"predicted": "predicted", "label": "label"}
    statistics += [*means, errors, *score_statistics(options, inputs, means, "loss", listed)]
    return [*statistics, *_outputs_on_request(options, names["logits"])]


def _means_on_request(
    options: LossOptions, classes: int, class_weights: Array | None
) -> Iterator[Statistic[Any]]:
    """Each is imported only if it is wanted, which keeps start-up short."""
    if options.top_k:
        yield TopKAccuracy(options.top_k)
    if options.calibration:
        from xentcli.ops.statistics.classifier import Calibration

        yield Calibration()
    if options.per_class:
        from xentcli.ops.statistics.classifier import PerClass

        yield PerClass(classes, options.sample_weights is not None, class_weights, options.ignore_index)


def _outputs_on_request(options: LossOptions, title: str) -> Iterator[Statistic[Any]]:
    if "confusion" in options.write:
        from xentcli.ops.statistics.classifier import Confusion

        yield Confusion()
    if options.plot is not None:
        from xentcli.ops.statistics.plot import Plot
        from xentcli.ops.statistics.spread import ValueSpread

        yield from (ValueSpread(), Plot(options.plot, title, "loss"))


def takes_dense_labels(options: LossOptions, pairing: Pairing, logits: Provider) -> bool:
    """Labels in the logits' shape are dense, unless the job needs classes: then they must be one-hot."""
    labels = pairing.sources["labels"]
    if not any(is_dense(labels.shape, shape, logits.axis) for shape in _dense_shapes(logits)):
        return False
    if options.shift:
        raise BadInputError(f"{labels.name} holds dense labels, but --shift needs class numbers")
    written = [name for name in options.write if name not in COLUMNS or "dense" not in COLUMNS[name].writable]
    if (
        options.top_k
        or options.per_class
        or options.calibration
        or set(written) - {"sequence_sum", "sequence_rows"}
    ):
        return False
    if any(condition.key in Accuracy.keys for condition in options.fail_if):
        raise UsageError(f"{labels.name} holds dense labels, so --fail-if has no perplexity or accuracy")
    return True


def _dense_shapes(logits: Provider) -> list[tuple[int, ...]]:
    """Under --classes, dense labels and class weights may be padded just as the logits are."""
    return [logits.shape, replaced(logits.shape, logits.axis, logits.padded_classes)]


def labelled_piece(options: LossOptions, pairing: Pairing, logits: Provider, dense: bool) -> Piece:
    labels, shape, axis = pairing.sources["labels"], logits.shape, logits.axis
    require_real(labels)
    if dense and any(is_dense(labels.shape, each, axis) for each in _dense_shapes(logits)):
        target = Target("dense", Stored("labels", labels, shape, axis))
        return Piece(pairing, [logits], target, open_labelling(options, pairing, logits, None))
    if dense or not (is_per_row(labels.shape, shape, axis) or labels.shape == shape):
        raise mismatch(labels, logits.source.name, shape, axis, may_be_dense=True)
    return Piece(pairing, [logits], Target("sparse"), open_labelling(options, pairing, logits, labels))


def read_class_weights(options: LossOptions, context: Context, logits: Provider) -> Array | None:
    """In float64."""
    if options.class_weights is None:
        return None
    source = open_parts(options.class_weights, "class_weights").unpacked().joined()
    context.reads([source])
    require_real(source)
    if source.shape not in ((logits.classes,), (logits.padded_classes,)):
        raise BadInputError(
            f"{source.name} has shape {source.shape}, but there are {logits.classes} classes on axis "
            f"{logits.axis}; give one weight for each"
        )
    weights = widen(
        to_host(context.read_now(source, ((0, logits.classes),), "class_weights")), FLOAT64
    ).copy()
    if not np.isfinite(weights).all():
        raise BadInputError(
            f"{source.name}: weight {np.isfinite(weights).argmin()} is not finite; correct it"
        )
    return weights
