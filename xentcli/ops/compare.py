"""The divergence of candidates' rows from a reference's, and its gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from xentcli.backends.schema import DIVERGENCES
from xentcli.dtypes import dtype_name
from xentcli.engine.job import Passes, Summary
from xentcli.errors import BadInputError
from xentcli.ops.context import Context, Plan
from xentcli.ops.inputs.opening import Inputs, open_inputs, open_logits, row_math
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.piece import Piece, Target
from xentcli.ops.scores.shared import main_pass, open_labelling, passes_before_scoring, score_statistics
from xentcli.ops.scores.top_k import TopKReference
from xentcli.ops.statistics.checks import SortedRows, logit_checks
from xentcli.ops.statistics.divergence import (
    RATIO_ERROR,
    CandidatePerplexity,
    CoveredMass,
    DivergenceErrors,
    DivergenceQuantiles,
    LabelDrift,
    MeanDivergence,
)
from xentcli.ops.statistics.statistic import Statistic
from xentcli.ops.statistics.totals import BadRows
from xentcli.options.rows import CompareOptions
from xentcli.stores.boxes import replaced, without

FAIL_IF_KEYS = {
    **dict.fromkeys(("rows", "classes", "nonfinite", "ignored", "difference", "difference_stderr")),
    **dict.fromkeys(
        name
        for key, *_ in DIVERGENCES.values()
        for each in (MeanDivergence(key), DivergenceQuantiles(key), DivergenceErrors(key, has_ratio=False))
        for name in each.keys
    ),
    **dict.fromkeys((*LabelDrift.keys, RATIO_ERROR), "labels"),
    **dict.fromkeys(CoveredMass.keys, "reference_indices"),
}


def plan(options: CompareOptions, context: Context) -> Plan:
    roles = (*options.models, "reference_indices", "labels", "mask", "label_mask")
    inputs = open_inputs(options, context, *roles)
    # For each pairing, the logits of every candidate.
    scored = list(zip(*(open_logits(options, context, inputs, r) for r in options.candidates), strict=True))
    targets = _targets(options, context, inputs, [candidates[0] for candidates in scored])
    pieces = [_piece(options, *each) for each in zip(inputs.pairings, scored, targets, strict=True)]
    providers = pieces[0].providers
    if not context.heads and (other := next((p for p in providers if p.dtype != providers[-1].dtype), None)):
        both = " and ".join(
            f"{inputs.parts[p.role].name} is {dtype_name(p.dtype)}" for p in (providers[-1], other)
        )
        label = DIVERGENCES[options.divergence].label
        context.warn(f"{both}, so rounding is part of the {label}; store both in one dtype to leave it out")

    math = row_math(options, context, pieces[0], divergence=options.divergence, beta=options.beta)
    main = main_pass(options, context, pieces, math, _statistics(options, inputs, pieces[0]))

    def passes() -> Passes[Summary]:
        main.math = yield from passes_before_scoring(options, main, context)
        return (yield from main.run_and_report(context))

    return main, passes()


def _statistics(options: CompareOptions, inputs: Inputs, piece: Piece) -> list[Statistic[Any]]:
    reference, names = inputs.parts["reference"].name, list(inputs.names(*options.candidates).values())
    own = DIVERGENCES[options.divergence]
    statistics, *others = (_statistics_of(candidate, options, inputs, piece) for candidate in piece.scored)
    if others:
        from xentcli.ops.statistics.candidates import Candidates, Differences

        statistics = [Candidates(names, [statistics, *others]), Differences(f"{own.key}_mean", len(names))]
    if options.plot is not None:
        from xentcli.ops.statistics.plot import Plot, RankingPlot

        title = f"{f'{len(names)} candidates' if others else names[0]} against {reference}"
        plot = partial(RankingPlot, key=own.key) if others else Plot
        statistics.append(plot(options.plot, title, f"{own.label} divergence", own.unit))
    return statistics


def _statistics_of(
    candidate: Provider, options: CompareOptions, inputs: Inputs, piece: Piece
) -> list[Statistic[Any]]:
    reference, names = piece.target.provider, inputs.names("reference", candidate.role)
    logits = [candidate] if reference is None else [reference, candidate]
    own = DIVERGENCES[options.divergence]
    checks = logit_checks(options, logits, names)
    if not options.as_given:
        checks.append(SortedRows(options.without_head(inputs.names(*(each.role for each in logits)))))
    per_file: list[Statistic[Any]] = [MeanDivergence(own.key)]
    if reference is None:
        per_file.append(CoveredMass(names["reference"], is_normalised=options.tail == "renormalise"))
    if options.labels is not None:
        per_file.append(CandidatePerplexity() if reference is None else LabelDrift())
    errors = DivergenceErrors(own.key, has_ratio=reference is not None and options.labels is not None)
    worst_columns = {"reference_top": "reference_predicted", "candidate_top": "predicted"}
    on_request = score_statistics(options, inputs, per_file, own.key, worst_columns)
    sides = (names[candidate.role] if piece.scored[1:] else "the candidate", "the reference")
    lacking, other = sides[::-1] if own.chain == "q" else sides
    why = f"{lacking} gives probability 0 to a class that {other} does not, so the {own.label} is infinite"
    return [*checks, BadRows(names, why), *per_file, errors, DivergenceQuantiles(own.key), *on_request]


def _targets(
    options: CompareOptions, context: Context, inputs: Inputs, candidates: list[Provider]
) -> list[Target]:
    if options.reference_indices is not None:
        return [
            TopKReference(each.sources["reference"], each.sources["reference_indices"], candidate, options)
            for each, candidate in zip(inputs.pairings, candidates, strict=True)
        ]
    return [Target("reference", each) for each in open_logits(options, context, inputs, "reference")]


def _require_same_shape(options: CompareOptions, reference: Provider, candidate: Provider) -> None:
    if reference.shape == candidate.shape:
        return
    axis = reference.axis
    one, other = (replaced(each.shape, axis, each.padded_classes) for each in (reference, candidate))
    differing = [at for at, sizes in enumerate(zip(one, other, strict=False)) if sizes[0] != sizes[1]]
    if len(one) == len(other) and without(one, axis) == without(other, axis):
        remedy = f"if one vocabulary is padded, add --classes {min(reference.classes, candidate.classes)}"
        if reference.role == "reference" and reference.classes * 2 <= candidate.classes:
            remedy += "; if the reference is a top k, give its classes with --reference-indices"
        narrow = min(reference, candidate, key=lambda each: each.classes)
        if narrow.classes * 2 <= max(one[axis], other[axis]) and not options.head_option(narrow.role):
            flag = f"--{narrow.role.partition('[')[0]}-head"
            remedy += f"; if {narrow.source.name} holds hidden states, give its model with {flag}"
    elif len(one) == len(other) and len(differing) == 1 and options.classes:
        remedy = f"--axis {differing[0]} would fit"
    else:
        remedy = "compare logits of the same rows"
    first, second = (
        each.source.name + (" times its head" if options.head_option(each.role) else "")
        for each in (reference, candidate)
    )
    raise BadInputError(f"{first} has shape {one} but {second} has {other}; {remedy}")


def _piece(
    options: CompareOptions, pairing: Pairing, candidates: Sequence[Provider], target: Target
) -> Piece:
    for candidate in candidates:
        _require_same_shape(options, target.provider or candidates[0], candidate)
    return Piece(pairing, candidates, target, open_labelling(options, pairing, candidates[0], target))
