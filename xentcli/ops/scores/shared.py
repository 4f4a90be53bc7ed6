"""What loss and compare share, since both give each row a score."""

from typing import Any

from xentcli.backends.protocol import RowMath
from xentcli.dtypes import Array
from xentcli.engine.job import Passes
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.inputs.labels import Labelling
from xentcli.ops.inputs.opening import Inputs, value_dtype
from xentcli.ops.inputs.pairing import LABELLING, Pairing
from xentcli.ops.inputs.shapes import is_per_row, mismatch, require_real
from xentcli.ops.logits.provider import Provider, Stored
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.outputs import WIDE, RowOutput, column_outputs
from xentcli.ops.rows.piece import Piece, Target
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.worst import WorstRows
from xentcli.options.rows import ScoreOptions


def open_labelling(options: ScoreOptions, pairing: Pairing, logits: Provider, target: Target) -> Labelling:
    shape, axis, name = logits.shape, logits.axis, logits.source.name
    sources = {role: pairing.sources[role] for role in LABELLING if role in pairing.sources}
    if target.kind == "dense":
        del sources["labels"]
    for role, source in sources.items():
        require_real(source)
        # Labels in the logits' shape are one-hot.
        if not is_per_row(source.shape, shape, axis) and (role, source.shape) != ("labels", shape):
            may_be_dense = (role, target.kind) == ("labels", "sparse")
            raise mismatch(source, name, shape, axis, may_be_dense)
    if options.shift and len(shape) < 2:
        raise BadInputError(f"{name} is a single row, so --shift has no positions to move along")
    may_be_hidden = isinstance(logits, Stored) and axis == len(shape) - 1 and not options.from_probs
    settings = options.ignore_index, options.shift, options.as_given, may_be_hidden, pairing.document_starts
    return Labelling(shape, axis, *settings, *map(sources.get, LABELLING))


def score_statistics(
    options: ScoreOptions, inputs: Inputs, per_file: list[Statistic[Any]], key: str, columns: dict[str, str]
) -> list[Statistic[Any]]:
    """--per-file repeats `per_file` for each file. `key` and `columns` are passed to `WorstRows`."""
    names_files = next(iter(inputs.parts.values())).stems is not None
    statistics: list[Statistic[Any]] = [WorstRows(options.worst, key, columns, names_files)]
    if options.per_file:
        from xentcli.ops.statistics.per_file import PerFile

        statistics.append(PerFile(per_file))
    if options.sums_sequences:
        from xentcli.ops.statistics.sequences import Sequences

        statistics.append(Sequences(options.outputs()))
    return statistics


def main_pass(
    options: ScoreOptions,
    context: Context,
    pieces: list[Piece],
    math: RowMath,
    statistics: list[Statistic[Any]],
) -> RowPass:
    logits, dtype = pieces[0].logits, value_dtype(context, *pieces[0].models)
    outputs = column_outputs(options.write, dtype) | {
        "output": RowOutput("value", dtype),
        "backprop": RowOutput(WIDE, context.output_dtype(logits.dtype), logits.read_width),
    }
    if not options.head_gradients:
        return RowPass(context, pieces, math, outputs, statistics)
    from xentcli.ops.passes.head_gradient import HeadGradientPass

    return HeadGradientPass(context, pieces, math, outputs, statistics)


def passes_before_scoring(
    options: ScoreOptions, main: RowPass, context: Context, class_weights: Array | None = None
) -> Passes[RowMath]:
    """Checks the alignment and sums the weights, if needed. Returns `main.math` with the gradient scale."""
    piece = main.pieces[0]
    are_sequences = options.shift or 1 < piece.axis == len(piece.shape) - 1
    if not options.as_given and (
        (options.shift and piece.labelling.mask) or (main.math.listed and are_sequences)
    ):
        from xentcli.ops.passes.alignment import check_alignment

        yield from check_alignment(main.pieces, context)
    if options.reduction == "mean" and (piece.wide or piece.logits.goes_back):
        from xentcli.ops.passes.total_weight import TotalWeight

        total = yield TotalWeight(main, class_weights)
        return main.math._replace(gradient_scale=1 / total if total else 0.0)
    return main.math
