"""The labels and class weights of a cross-entropy, for loss and fit."""

from collections.abc import Sequence

import numpy as np

from xentcli.backends.schema import COLUMNS
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, widen
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.context import Context
from xentcli.ops.inputs.pairing import Pairing
from xentcli.ops.inputs.shapes import is_dense, mismatch, require_real
from xentcli.ops.logits.provider import Provider, Stored
from xentcli.ops.rows.piece import Piece, Target
from xentcli.ops.scores.shared import open_labelling
from xentcli.ops.statistics.totals import Accuracy
from xentcli.options.rows import LossOptions
from xentcli.stores.boxes import replaced
from xentcli.stores.inputs import open_parts
from xentcli.stores.protocol import Source

# What --write can make of dense labels.
OF_DENSE_LABELS = {"sequence_sum", "sequence_rows", *(n for n, c in COLUMNS.items() if "dense" in c.writable)}


def labelled_pieces(options: LossOptions, pairings: list[Pairing], logits: Sequence[Provider]) -> list[Piece]:
    """Makes a piece of each pairing and its provider in `logits`."""
    dense, pieces = _takes_as_dense(options, pairings[0].sources["labels"], logits[0]), []
    for pairing, own in zip(pairings, logits, strict=True):
        require_real(labels := pairing.sources["labels"])
        if dense and not _has_dense_shape(labels, own):
            raise mismatch(labels, own.source.name, own.shape, own.axis, may_be_dense=True)
        target = Target("dense", Stored("labels", labels, own.shape, own.axis)) if dense else Target("sparse")
        pieces.append(Piece(pairing, [own], target, open_labelling(options, pairing, own, target)))
    return pieces


def _takes_as_dense(options: LossOptions, labels: Source, logits: Provider) -> bool:
    """Labels in the logits' shape are dense, unless the job needs classes: then they must be one-hot."""
    if not _has_dense_shape(labels, logits):
        return False
    if options.shift:
        raise BadInputError(f"{labels.name} holds dense labels, but --shift needs class numbers")
    if options.top_k or options.per_class or options.calibration or options.write.keys() - OF_DENSE_LABELS:
        return False
    if any(condition.key in Accuracy.keys for condition in options.fail_if):
        raise UsageError(f"{labels.name} holds dense labels, so --fail-if has no perplexity or accuracy")
    return True


def _has_dense_shape(labels: Source, logits: Provider) -> bool:
    """Under --classes, dense labels and class weights may be padded just as the logits are."""
    padded = replaced(logits.shape, logits.axis, logits.padded_classes)
    return is_dense(labels.shape, logits.shape, logits.axis) or is_dense(labels.shape, padded, logits.axis)


def read_class_weights(options: LossOptions, context: Context, logits: Provider) -> Array | None:
    """Reads and checks --class-weights, as float64."""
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
    stored = to_host(context.read_now(source, ((0, logits.classes),), "class_weights"))
    if not (usable := np.isfinite(weights := widen(stored, FLOAT64).copy())).all():
        raise BadInputError(f"{source.name}: weight {usable.argmin()} is not finite; correct it")
    return weights
