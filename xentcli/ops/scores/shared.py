"""What loss and compare share, since both give each row a score."""

from collections.abc import Mapping
from typing import Any

from xentcli.dtypes import Array
from xentcli.engine.job import Passes
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.inputs.labels import Labelling
from xentcli.ops.inputs.opening import Inputs
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.inputs.shapes import is_per_row, mismatch, require_real
from xentcli.ops.logits.provider import Provider, Stored
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.worst import WorstRows
from xentcli.options.rows import ScoreOptions
from xentcli.stores.protocol import Source


def open_labelling(
    options: ScoreOptions, pairing: Pairing, logits: Provider, labels: Source | None
) -> Labelling:
    """`labels` are the sparse ones, if any, and are checked already."""
    shape, axis, name = logits.shape, logits.axis, logits.source.name
    per_row = [pairing.sources.get(role) for role in ("mask", "label_mask", "sample_weights")]
    for source in filter(None, per_row):
        require_real(source)
        if not is_per_row(source.shape, shape, axis):
            raise mismatch(source, name, shape, axis, may_be_dense=False)
    if options.shift and len(shape) < 2:
        raise BadInputError(f"{name} is a single row, so --shift has no positions to move along")
    mask, label_mask, weights = per_row
    may_be_hidden = isinstance(logits, Stored) and axis == len(shape) - 1 and not options.from_probs
    return Labelling(
        shape, axis, labels, mask, label_mask, weights, options.ignore_index, options.shift, may_be_hidden,
        pairing.document_starts, options.as_given,
    )  # fmt: skip


def score_statistics(
    options: ScoreOptions, inputs: Inputs, means: list[Statistic[Any]], key: str, classes: Mapping[str, str]
) -> list[Statistic[Any]]:
    """`means` are those that --per-file repeats. `key` and `classes` are for `WorstRows`."""
    names_files = next(iter(inputs.parts.values())).stems is not None
    statistics: list[Statistic[Any]] = [WorstRows(options.worst, key, classes, names_files)]
    if options.per_file:
        from xentcli.ops.statistics.per_file import PerFile

        statistics.append(PerFile(means))
    if options.sums_sequences:
        from xentcli.ops.statistics.sequences import Sequences

        statistics.append(Sequences(options.outputs()))
    return statistics


def main_pass(options: ScoreOptions, *arguments: Any) -> RowPass:
    """A `RowPass` of those arguments, which also sums the head's gradients if they are wanted."""
    if not options.head_gradients:
        return RowPass(*arguments)
    from xentcli.ops.passes.head_gradient import HeadGradientPass

    return HeadGradientPass(*arguments)


def passes_before_scoring(
    options: ScoreOptions, rows: RowPass, context: Context, class_weights: Array | None = None
) -> Passes[None]:
    """Each is imported only if it is wanted, which keeps start-up short."""
    labelling, has_top_k = rows.pieces[0].labelling, bool(rows.math.listed)
    are_sequences = options.shift or 1 < labelling.axis == len(labelling.shape) - 1
    if not options.as_given and ((options.shift and labelling.mask) or (has_top_k and are_sequences)):
        from xentcli.ops.passes.alignment import check_alignment

        yield from check_alignment(rows.pieces, context)
    if options.reduction == "mean" and (options.backprop is not None or options.head_gradients):
        from xentcli.ops.passes.total_weight import TotalWeight

        total = yield TotalWeight(rows, class_weights)
        rows.math = rows.math._replace(gradient_scale=1 / total if total else 0.0)
