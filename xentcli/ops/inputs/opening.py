"""Opening a row job's inputs, and checking that they belong together."""

import re
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xentcli.backends.protocol import RowMath, least_real
from xentcli.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_name, is_float
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.inputs.pairing import LABELLING, Pairing, pair, pair_rows, unlike_names
from xentcli.ops.inputs.shapes import NO_SIGMOID
from xentcli.ops.logits.provider import Provider, Stored
from xentcli.ops.rows.piece import Piece
from xentcli.options.rows import HEAD_GRADIENTS, MAX_CLASSES, RowOptions, ScoreOptions
from xentcli.stores.axes import axis_named, named_class_axis, unlike_axes, unlike_parts
from xentcli.stores.boxes import replaced
from xentcli.stores.inputs import Parts, open_parts
from xentcli.stores.protocol import Source

if TYPE_CHECKING:
    from xentcli.ops.logits.heads.provider import SharedHead

# Outputs that describe all rows together, and so stay one file when the inputs are patterns.
WHOLE_JOB_OUTPUTS = ("plot", "confusion", *HEAD_GRADIENTS)
NAMED_HIDDEN = r"(.*/)?(last_)?hidden(_states?)?[\d_*-]*(\.\w+)?"


class Inputs(NamedTuple):
    # Keyed by role. The first is the leading input: outputs follow its layout, and its files name the rows.
    parts: dict[str, Parts]
    pairings: list[Pairing]
    # The class axis, counted from 0.
    axis: int
    # The heads opened so far, keyed by option and by whether they are transposed.
    heads: dict[tuple[str, bool], "SharedHead"]

    def names(self, *roles: str) -> dict[str, str]:
        return {role: self.parts[role].name for role in roles}


def open_inputs(options: RowOptions, context: Context, *roles: str) -> Inputs:
    """Opens the inputs that were given for these roles, and pairs them row by row."""
    given = options.input_tensors()
    # What to read where a file marks a value as missing. For other roles it is NaN.
    ignored = options.ignore_index if isinstance(options, ScoreOptions) else None
    missing = {"labels": ignored, "mask": 0, "label_mask": 0, "reference_indices": -1}
    parts = {
        role: open_parts(given[role], role).unpacked(missing.get(role)) for role in roles if role in given
    }
    context.reads([source for each in parts.values() for source in each.sources])
    lead = next(iter(parts.values()))
    axis = _class_axis(lead.sources[0], options)
    context.layout = context.layout._replace(ome=options.ome)
    if not options.is_given("axis") and axis != len(lead.sources[0].shape) - 1:
        # The file named its class axis. Record it, so that `--resume` tells this job from --axis -1.
        context.options = context.options.replace(axis=axis)
    outputs = {name: place for name, place in options.outputs().items() if name not in WHOLE_JOB_OUTPUTS}
    if any(each.stems is not None for each in parts.values()):
        inputs = _of_patterns(parts, outputs, axis, options, context)
    else:
        inputs = Inputs(parts, pair(parts, outputs), axis, {})
    # Pairings that only differ in their outputs share their sources.
    for first, *others in dict.fromkeys(tuple(pairing.sources.values()) for pairing in inputs.pairings):
        for message in filter(None, [unlike_axes(first, other, inputs.axis) for other in others]):
            context.doubt(message)
    return inputs


def _of_patterns(
    parts: dict[str, Parts], outputs: dict[str, Any], axis: int, options: RowOptions, context: Context
) -> Inputs:
    parts, pairings, axis = pair_rows(parts, outputs, axis)
    lead = next(iter(parts.values()))
    rank = len(lead.sources[0].shape)
    if axis == 1 and rank == 2 and isinstance(options, ScoreOptions):
        starts = _document_starts(parts, options, context)
        pairings = [pairing._replace(document_starts=starts) for pairing in pairings]
    if axis == 0 and len(lead.sources) > len(pairings):
        context.doubt(
            f"the {len(lead.sources)} files of {lead.name} are joined along the class axis, so each is "
            "taken for some of the classes; if each is a case, give patterns for the outputs or the labels"
        )
    for each in parts.values():
        own_axis = axis if len(each.sources[0].shape) == rank else None
        for message in filter(None, [unlike_names(lead, each), unlike_parts(each.sources, own_axis)]):
            context.doubt(message)
    return Inputs(parts, pairings, axis, {})


def _document_starts(parts: dict[str, Parts], options: ScoreOptions, context: Context) -> Array | None:
    """Where each file begins, if the logits are a pattern of `(positions, classes)` files."""
    lead = next(iter(parts.values()))
    starts = {
        role: [0, *accumulate([source.shape[0] for source in each.sources[:-1]])]
        for role, each in parts.items()
        if each.stems is not None and each.sources[0].shape
    }
    documents = None if lead.stems is None else next(iter(starts.values()))
    for role, own in starts.items() if options.shift or options.sums_sequences else ():
        # Labels may be cut in any way, but if the logits are one file, their files look like documents.
        if own != (documents or [0]) and not (documents and role in LABELLING):
            context.doubt(
                f"{parts[role].name} and {lead.name} are not cut into files alike, so it is unclear where a "
                "sequence ends; give both a file for each document, or both one file"
            )
    return None if documents is None else np.array(documents)


def _check_logits(source: Source, options: RowOptions) -> None:
    is_unsigned = source.dtype.kind == "u"
    if is_unsigned and options.from_probs:
        # Some options need the true probabilities, but integers give only their proportions.
        if options.needs_absolute_logits:
            raise BadInputError(
                f"{source.name} holds integers, which have no logits of their own; drop --softcap, --z-loss "
                "and --write logsumexp"
            )
    elif not is_float(source.dtype):
        rule = (
            "a head needs floats" if options.has_head else "logits are float16, bfloat16, float32 or float64"
        )
        may_be_probabilities = is_unsigned and not options.has_head
        remedy = "add --from-probs if it holds probabilities" if may_be_probabilities else "convert it"
        raise BadInputError(
            f"{source.name} has dtype {dtype_name(source.dtype)}, but {rule}; {remedy}, or check the order "
            "of the arguments"
        )
    if not source.shape:
        raise BadInputError(f"{source.name} is a scalar, but logits need a class axis")


def _class_axis(source: Source, options: RowOptions) -> int:
    _check_logits(source, options)
    axis, rank = options.axis, len(source.shape)
    if isinstance(axis, str):
        return axis_named(source, axis)
    if not -rank <= axis < rank:
        raise BadInputError(
            f"{source.name} has shape {source.shape}, so --axis must be from {-rank} to {rank - 1}"
        )
    if not options.is_given("axis") and (named := named_class_axis(source)) is not None:
        return named
    return axis % rank


def open_logits(options: RowOptions, context: Context, inputs: Inputs, role: str) -> list[Provider]:
    """Returns that input's logits for each pairing. All have the same number of classes."""
    axis, lead, own = inputs.axis, inputs.pairings[0].part, inputs.parts[role].sources[0]
    _check_logits(own, options)
    if len(own.shape) != len(lead.shape):
        raise BadInputError(
            f"{own.name} has shape {own.shape} but {lead.name} has {lead.shape}; give two of one rank"
        )
    sources, name = [pairing.sources[role] for pairing in inputs.pairings], inputs.parts[role].name
    if options.head_option(role):
        from xentcli.ops.logits.heads.opening import project

        providers = project(options, context, role, sources, axis, inputs.heads)
    else:
        providers = [_stored(role, source, axis, options) for source in sources]
        if "hidden" in name and re.fullmatch(NAMED_HIDDEN, name):
            context.doubt(
                f"{name} is named like hidden states; if it holds those, give the model with --head"
            )
    first = providers[0]
    for other in providers:
        if other.classes != first.classes:
            raise BadInputError(
                f"{first.source.name} has {first.classes} classes but {other.source.name} has "
                f"{other.classes}; check --axis and the pattern"
            )
    if not 0 < first.classes <= MAX_CLASSES:
        problem = f"{first.classes} classes, past the limit of 2^31 - 1," if first.classes else "no classes"
        raise BadInputError(f"{first.source.name} has {problem} on axis {axis}; check --axis")
    return providers


def _stored(role: str, source: Source, axis: int, options: RowOptions) -> Provider:
    stored = source.shape[axis]
    if options.classes and options.classes > stored:
        raise BadInputError(
            f"--classes is {options.classes}, but {source.name} has {stored} on axis {axis}; lower it"
        )
    return Stored(role, source, replaced(source.shape, axis, options.classes or stored), axis, as_stored=True)


def require_top_k(top_k: int | None, logits: Provider) -> None:
    if top_k and top_k > logits.classes:
        raise BadInputError(
            f"--top-k is {top_k}, but {logits.source.name} has {logits.classes} classes on axis "
            f"{logits.axis}; lower it"
        )


def value_dtype(context: Context, *logits: Provider) -> DType:
    """The dtype of an output with one float for each row."""
    return context.output_dtype(FLOAT64 if FLOAT64 in [each.dtype for each in logits] else FLOAT32)


def row_math(options: RowOptions, context: Context, piece: Piece, **own: Any) -> RowMath:
    """Builds the kernels' constants: those common to all row jobs, plus the command's `own`."""
    target, classes, logits = piece.target, piece.logits.classes, piece.models
    if classes == 1:
        context.doubt(
            f"{logits[0].source.name} has one class on axis {logits[0].axis}, so every probability is 1; "
            f"check --axis. If it is binary: {NO_SIGMOID}"
        )
    math = RowMath(
        target.kind,
        classes,
        FLOAT32,
        temperature=options.temperature,
        softcap=options.softcap or 0.0,
        from_probs=options.from_probs,
        ignore_index=options.ignore_index if isinstance(options, ScoreOptions) else None,
        listed=target.listed,
        **own,
    )
    dtypes = [each.dtype for each in logits]
    return math._replace(real=least_real(math, value_dtype(context, *logits), *dtypes))
