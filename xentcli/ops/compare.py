"""The KL divergence of a candidate's rows from a reference's, and its gradient."""

from typing import Any

from xentcli.dtypes import dtype_name
from xentcli.engine.job import Passes, Summary
from xentcli.errors import BadInputError
from xentcli.ops.context import Context, Plan
from xentcli.ops.rows.opening import Inputs, open_inputs, open_logits, row_math, value_dtype
from xentcli.ops.rows.outputs import RowOutput, column_outputs
from xentcli.ops.rows.pairing import Pairing
from xentcli.ops.rows.piece import GRADIENT, Piece
from xentcli.ops.rows.providers import Provider
from xentcli.ops.rows.shapes import is_per_row, mismatch, require_real
from xentcli.ops.rows.statistic import Statistic
from xentcli.ops.rows.targets import Reference, Target
from xentcli.ops.rows.top_k_reference import TopKReference
from xentcli.ops.scoring import main_pass, open_labelling, passes_before_scoring, score_statistics
from xentcli.ops.statistics.checks import SortedRows, logit_checks
from xentcli.ops.statistics.divergence import CandidatePerplexity, CoveredMass, Divergence, LabelDrift
from xentcli.ops.statistics.totals import Faults
from xentcli.options.rows import CompareOptions
from xentcli.stores.boxes import Shape, replaced, without

NUMBERS = {
    **dict.fromkeys(("rows", "classes", "nonfinite", "ignored", *Divergence.keys)),
    **dict.fromkeys(LabelDrift.keys, "labels"),
    **dict.fromkeys(CoveredMass.keys, "reference_indices"),
}
WHY_INFINITE = (
    "the candidate gives probability 0 to a class that the reference does not, so the KL is infinite"
)


def plan(options: CompareOptions, context: Context) -> Plan:
    roles = ("reference", "candidate", "reference_indices", "labels", "mask", "label_mask")
    inputs = open_inputs(options, context, *roles)
    candidates = open_logits(options, context, inputs, "candidate")
    targets = _targets(options, context, inputs, candidates)
    pieces = [_piece(options, *each) for each in zip(inputs.pairings, candidates, targets, strict=True)]
    candidate, providers = candidates[0], pieces[0].providers
    if not context.heads and len({provider.dtype for provider in providers}) > 1:
        both = " and ".join(f"{inputs.parts[p.role].name} is {dtype_name(p.dtype)}" for p in providers[::-1])
        context.warn(f"{both}, so rounding is part of the KL; store both in one dtype to leave it out")

    math = row_math(options, context, pieces[0])._replace(ignore_index=options.ignore_index)
    outputs = column_outputs(options.write, value_dtype(context, *providers)) | {
        "output": RowOutput("value", value_dtype(context, *providers)),
        "backprop": RowOutput(GRADIENT, context.output_dtype(candidate.dtype), candidate.read_width),
    }
    rows = main_pass(options)(context, pieces, math, outputs, _statistics(options, inputs, providers))

    def passes() -> Passes[Summary]:
        yield from passes_before_scoring(options, rows, context)
        return (yield from rows.reported(context))

    return rows, passes()


def _statistics(options: CompareOptions, inputs: Inputs, logits: list[Provider]) -> list[Statistic[Any]]:
    is_top_k, names = options.reference_indices is not None, inputs.names("reference", "candidate")
    statistics = logit_checks(options, logits[::-1], names)
    if not options.as_given:
        statistics.append(SortedRows(options.without_head(inputs.names(*(p.role for p in logits[::-1])))))
    statistics += [Faults(names, WHY_INFINITE), Divergence()]
    if is_top_k:
        statistics.append(CoveredMass(names["reference"], is_normalised=options.tail == "renormalise"))
    if options.labels is not None:
        statistics.append(CandidatePerplexity() if is_top_k else LabelDrift())
    title = " against ".join(inputs.names("candidate", "reference").values())
    tops = {"reference_top": "reference_predicted", "candidate_top": "predicted"}
    return statistics + score_statistics(options, inputs, "kl", "KL divergence", title, tops)


def _targets(
    options: CompareOptions, context: Context, inputs: Inputs, candidates: list[Provider]
) -> list[Target]:
    if options.reference_indices is not None:
        return [
            TopKReference(each.sources["reference"], each.sources["reference_indices"], candidate, options)
            for each, candidate in zip(inputs.pairings, candidates, strict=True)
        ]
    references = open_logits(options, context, inputs, "reference")
    for reference, candidate in zip(references, candidates, strict=True):
        _require_same_shape(options, reference, candidate)
    return [Reference(reference) for reference in references]


def _require_same_shape(options: CompareOptions, reference: Provider, candidate: Provider) -> None:
    if reference.shape == candidate.shape:
        return
    axis, one, other = reference.axis, _padded_shape(reference), _padded_shape(candidate)
    differing = [at for at, sizes in enumerate(zip(one, other, strict=False)) if sizes[0] != sizes[1]]
    if len(one) == len(other) and without(one, axis) == without(other, axis):
        remedy = f"if one vocabulary is padded, add --classes {min(reference.classes, candidate.classes)}"
        if reference.classes * 2 <= candidate.classes:
            remedy += "; if the reference is a top k, give its classes with --reference-indices"
        narrow = min(reference, candidate, key=lambda each: each.classes)
        if narrow.classes * 2 <= max(one[axis], other[axis]) and not options.head_option(narrow.role):
            remedy += (
                f"; if {narrow.source.name} holds hidden states, give its model with --{narrow.role}-head"
            )
    elif len(one) == len(other) and len(differing) == 1 and options.classes:
        remedy = f"--axis {differing[0]} would fit"
    else:
        remedy = "compare logits of the same rows"
    first, second = (
        each.source.name + (" times its head" if options.head_option(each.role) else "")
        for each in (reference, candidate)
    )
    raise BadInputError(f"{first} has shape {one} but {second} has {other}; {remedy}")


def _padded_shape(logits: Provider) -> Shape:
    return replaced(logits.shape, logits.axis, logits.padded_classes)


def _piece(options: CompareOptions, pairing: Pairing, candidate: Provider, target: Target) -> Piece:
    shape, axis = candidate.shape, candidate.axis
    if (labels := pairing.sources.get("labels")) is not None:
        require_real(labels)
        if labels.shape != shape and not is_per_row(labels.shape, shape, axis):
            raise mismatch(labels, candidate.source.name, shape, axis, may_be_dense=False)
    return Piece(pairing, candidate, target, open_labelling(options, pairing, candidate, labels))
