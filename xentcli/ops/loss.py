"""Cross-entropy with sparse or dense labels, and its gradient."""

from typing import Any

from xentcli.dtypes import Array
from xentcli.engine.job import Passes, Summary
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.opening import Inputs, open_inputs, open_logits, require_top_k, row_math
from xentcli.ops.inputs.pairing import LABELLING
from xentcli.ops.rows.piece import Piece
from xentcli.ops.scores.cross_entropy import labelled_pieces, read_class_weights
from xentcli.ops.scores.shared import main_pass, passes_before_scoring, score_statistics
from xentcli.ops.statistics.checks import LabelDistributions, logit_checks
from xentcli.ops.statistics.errors import StandardErrors, UnweightedErrors
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.totals import Accuracy, BadRows, MeanLoss, TopKAccuracy
from xentcli.options.rows import LossOptions

# Maps each key that --fail-if may name to the option that it needs, or to None.
FAIL_IF_KEYS = {
    **dict.fromkeys(("rows", "classes", "nonfinite", "ignored", *MeanLoss.keys, *Accuracy.keys)),
    "loss_stderr": None,
    **dict.fromkeys(TopKAccuracy.keys, "top_k"),
    # Spelled out, since their statistics are imported only when they are wanted.
    **dict.fromkeys(("recall_mean", "dice_mean", "iou_mean"), "per_class"),
    **dict.fromkeys(("ece", "brier", "entropy_mean"), "calibration"),
    "foreground_dice": "per_file",
    "temperature": "fit_temperature",
}
# The classes that --worst shows for a row: each key in the summary, and the column that holds it.
WORST_COLUMNS = {"predicted": "predicted", "label": "label"}
WHY_INFINITE = "the label has probability 0, so its loss is infinite; check the labels, or ignore such rows"


def plan(options: LossOptions, context: Context) -> Plan:
    inputs = open_inputs(options, context, "logits", *LABELLING)
    # A piece is the rows that share their output files: all the rows, or those of one file of a pattern.
    # Pieces have the same classes and kind of labels, so the first stands for all.
    pieces = labelled_pieces(options, inputs.pairings, open_logits(options, context, inputs, "logits"))
    require_top_k(options.top_k, pieces[0].logits)
    class_weights = read_class_weights(options, context, pieces[0].logits)
    math = row_math(options, context, pieces[0], smoothing=options.label_smoothing, z_loss=options.z_loss)
    if class_weights is not None:
        math = math._replace(class_weights=class_weights.astype(math.real))
    main = main_pass(options, context, pieces, math, _statistics(options, inputs, pieces[0], class_weights))

    def passes() -> Passes[Summary]:
        main.math = yield from passes_before_scoring(options, main, context, class_weights)
        if not options.fit_temperature:
            return (yield from main.run_and_report(context))
        from xentcli.ops.passes.temperature import fit_temperature

        temperature = yield from fit_temperature(main)
        main.math = main.math._replace(temperature=temperature)
        return (yield from main.run_and_report(context)) | {"temperature": temperature}

    return main, passes()


def _statistics(
    options: LossOptions, inputs: Inputs, piece: Piece, class_weights: Array | None
) -> list[Statistic[Any]]:
    """Lists the statistics in the summary's order. Rare ones are imported late, to keep start-up short."""
    names, dense = inputs.names("logits"), piece.target.kind == "dense"
    weighted = options.sample_weights is not None
    statistics = [*logit_checks(options, [piece.logits], names), BadRows(names, WHY_INFINITE)]
    statistics += [LabelDistributions(inputs.names("labels"))] if dense and not options.as_given else []
    per_file: list[Statistic[Any]] = [MeanLoss(weighted, class_weights), *([] if dense else [Accuracy()])]
    per_file += [TopKAccuracy(options.top_k)] if options.top_k else []
    if options.calibration or options.per_class:
        from xentcli.ops.statistics.classifier import Calibration, PerClass

        per_file += [Calibration()] if options.calibration else []
        if options.per_class:
            per_file.append(PerClass(piece.logits.classes, weighted, class_weights, options.ignore_index))
    errors_type = UnweightedErrors if dense and class_weights is not None else StandardErrors
    statistics += [*per_file, errors_type("loss_stderr")]
    statistics += score_statistics(options, inputs, per_file, "loss", WORST_COLUMNS)
    if "confusion" in options.write:
        from xentcli.ops.statistics.classifier import Confusion

        statistics.append(Confusion())
    if options.plot is not None:
        from xentcli.ops.statistics.plot import Plot
        from xentcli.ops.statistics.spread import ValueSpread

        statistics += [ValueSpread(), Plot(options.plot, names["logits"], "loss")]
    return statistics
