"""What loss and compare share, since both give each row a score."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.engine.job import Passes
from xentcli.errors import BadInputError, doubt
from xentcli.ops.context import Context
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.rows.labels import Labelling
from xentcli.ops.rows.opening import Inputs
from xentcli.ops.rows.pairing import LABELLING, Pairing
from xentcli.ops.rows.providers import Provider, Stored
from xentcli.ops.rows.shapes import is_per_row, mismatch, require_real
from xentcli.ops.rows.statistic import Statistic
from xentcli.ops.statistics.worst import WorstRows
from xentcli.options.rows import ScoreOptions
from xentcli.stores.inputs import is_pattern
from xentcli.stores.patterns import Joined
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
        _document_starts(options, pairing, axis), options.as_given,
    )  # fmt: skip


def _document_starts(options: ScoreOptions, pairing: Pairing, axis: int) -> Array | None:
    """Where each file begins, if the logits are a pattern of `(positions, classes)` files."""
    lead = next(iter(pairing.sources.values()))
    if axis != 1 or len(lead.shape) != 2 or not (options.shift or options.sums_sequences):
        return None
    given = options.input_tensors()
    patterns = {role: source for role, source in pairing.sources.items() if is_pattern(given[role])}
    starts = {role: s.starts[:-1] if isinstance(s, Joined) else [0] for role, s in patterns.items()}
    of_logits = [role for role in pairing.sources if role not in LABELLING]
    documents = starts.get(of_logits[0], [0])
    # Labels may be cut in any way, but if nothing else is cut, their files look like documents.
    for role in of_logits if of_logits[0] in starts else starts:
        if starts.get(role, documents) != documents and not options.as_given:
            raise doubt(
                f"{pairing.sources[role].name} and {lead.name} are not cut into files alike, so it is "
                "unclear where a sequence ends; give both a file for each document, or both one file"
            )
    return np.array(documents) if of_logits[0] in starts else None


def score_statistics(
    options: ScoreOptions, inputs: Inputs, key: str, quantity: str, title: str, classes: Mapping[str, str]
) -> list[Statistic[Any]]:
    """`key` and `quantity` name the score in the summary and the picture; `classes` is for `WorstRows`."""
    names_files = next(iter(inputs.parts.values())).stems is not None
    statistics: list[Statistic[Any]] = [WorstRows(options.worst, key, classes, names_files)]
    if options.sums_sequences:
        from xentcli.ops.statistics.sequences import Sequences

        statistics.append(Sequences(options.outputs()))
    if options.plot is not None:
        from xentcli.ops.statistics.plot import Plot

        statistics.append(Plot(options.plot, title, quantity))
    return statistics


def main_pass(options: ScoreOptions) -> type[RowPass]:
    if not options.head_gradients:
        return RowPass
    from xentcli.ops.passes.head_gradient import HeadGradientPass

    return HeadGradientPass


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
