"""A reference that lists only each row's K likeliest classes, with their log-probabilities."""

import numpy as np

from xentcli.backends.schema import NO_CLASS
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, INT32, Array, dtype_name, widen
from xentcli.engine.work import Workspace
from xentcli.errors import BadInputError, doubt_error
from xentcli.ops.inputs.labels import refusal
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Target
from xentcli.options.rows import CompareOptions
from xentcli.stores.boxes import Box, without
from xentcli.stores.protocol import Source

# Servers and trainers pad with these classes, or with any class and a log-probability at most this.
PADDING, IGNORED, PADDING_VALUE = -1, -100, -9999
# Rounding may lift a log-probability a little past 0, and a total a little past 1.
LARGEST_VALUE, LARGEST_TOTAL = 1e-3, 1.01
# For each listed class: the stored value and index, and their sorted and widened copies.
BYTES_PER_ENTRY = 96
HOW_TO_SAVE = "save log-probabilities, as xent softmax --top-k K --log does"


class TopKReference(Target):
    def __init__(self, values: Source, indices: Source, candidate: Provider, options: CompareOptions) -> None:
        super().__init__("top_k")
        if indices.dtype.kind not in "iu":
            raise BadInputError(
                f"{indices.name} has dtype {dtype_name(indices.dtype)}, but --reference-indices holds "
                "classes; save it as integers, or check the order of the arguments"
            )
        if indices.shape != values.shape:
            raise BadInputError(
                f"{values.name} has shape {values.shape} but {indices.name} has {indices.shape}; "
                "give one class for each value"
            )
        axis, name = candidate.axis, candidate.source.name
        same_rank = len(values.shape) == len(candidate.shape)
        if not same_rank or without(values.shape, axis) != without(candidate.shape, axis):
            raise BadInputError(
                f"{values.name} has shape {values.shape} but {name} has {candidate.source.shape}; "
                "compare the same rows"
            )
        if not values.shape[axis]:
            raise BadInputError(f"{values.name} lists no classes on axis {axis}; save at least the top 1")
        self.values, self.indices, self.renormalise = values, indices, options.tail == "renormalise"
        self.as_given = options.as_given
        self.sources, self.listed = (values, indices), values.shape[axis]
        self.row_bytes = self.listed * BYTES_PER_ENTRY

    @np.errstate(all="ignore")
    def read(self, band: Band) -> None:
        """Gives the band its listed classes, ignores rows that list none, and notes "covered_mass"."""
        classes, logs = self._read_checked(band)
        classes, logs = self._in_order_of_class(classes, logs, band)
        has_entries = classes[:, 0] != NO_CLASS
        if not has_entries.all():
            band.ignore(~has_entries)
        if band.live is not None:
            logs[~band.live] = -np.inf
        probabilities = np.exp(logs)
        covered = band.notes["covered_mass"] = probabilities.sum(axis=1)
        if (covered > LARGEST_TOTAL).any():
            problem = f"the probabilities of row {{position}} sum to {{value:.4g}}, past 1; {HOW_TO_SAVE}"
            box = without(band.input_box, band.axis)
            raise refusal(self.values, box, covered > LARGEST_TOTAL, covered, problem)
        band.listed_classes = classes.astype(INT32)
        band.reference_top = band.listed_classes[np.arange(band.rows), logs.argmax(axis=1)]
        if self.renormalise:
            relative = np.exp((logs - logs.max(axis=1, keepdims=True)) / band.math.temperature)
            band.listed_probabilities = relative / relative.sum(axis=1, keepdims=True)
            band.tail = np.zeros(band.rows)
        else:
            band.listed_probabilities, band.tail = probabilities, np.maximum(0, 1 - covered)

    def entries(self, box: Box, space: Workspace) -> tuple[Array, Array, Array]:
        """Reads a box's classes and log-probabilities, and a mask of the entries that are not padding."""
        classes = to_host(space.read(self.indices, box, "reference_indices", box))
        logs = widen(to_host(space.read(self.values, box, "reference", box)), FLOAT64)
        # bfloat16 rounds the padding value up by a little.
        return classes, logs, (classes != PADDING) & (classes != IGNORED) & ~(logs <= 0.99 * PADDING_VALUE)

    def _read_checked(self, band: Band) -> tuple[Array, Array]:
        """Classes and log-probabilities, each `(rows, K)`. Padding has `NO_CLASS`."""
        box, count = band.classes_box((0, self.listed)), band.math.classes
        classes, logs, is_listed = self.entries(box, band.space)
        outside = is_listed & ((classes >= count) | (classes < 0))
        if outside.any():
            problem = (
                f"index {{value}} at {{position}} is not one of the {count} classes of the candidate; "
                f"check that both models have one vocabulary, and pad with {PADDING}"
            )
            raise refusal(self.indices, box, outside, classes, problem)
        positive = band.folded((logs > LARGEST_VALUE) & is_listed)
        if band.live is not None:
            positive &= band.folded(band.live)
        if positive.any():
            problem = f"{{value:.4g}} at {{position}} is above 0, so it is no log-probability; {HOW_TO_SAVE}"
            raise refusal(self.values, box, positive, logs, problem)
        classes = np.where(is_listed, classes.astype(np.int64), NO_CLASS)
        classes, logs = (band.folded(a).transpose(0, 2, 1).reshape(band.rows, -1) for a in (classes, logs))
        return classes, logs

    def _in_order_of_class(self, classes: Array, logs: Array, band: Band) -> tuple[Array, Array]:
        """Sorts each row by class. Padding and repeats go to the end, with a probability of 0."""
        classes, logs = _sorted(classes, logs)
        repeated = (classes[:, 1:] == classes[:, :-1]) & (classes[:, 1:] != NO_CLASS)
        if repeated.any():
            # A server may list the sampled token once more, with the same value. Other repeats are padding.
            is_odd = (repeated & (abs(logs[:, 1:] - logs[:, :-1]) > LARGEST_VALUE)).any(axis=1)
            is_odd |= (repeated[:, 1:] & repeated[:, :-1]).any(axis=1)
            is_odd &= True if band.live is None else band.live
            if is_odd.any() and not self.as_given:
                problem = f"row {{position}} repeats a class, as if that were padding; pad with {PADDING}"
                raise doubt_error(
                    str(refusal(self.indices, without(band.input_box, band.axis), is_odd, is_odd, problem))
                )
            classes[:, 1:][repeated] = NO_CLASS
            classes, logs = _sorted(classes, logs)
        logs[classes == NO_CLASS] = -np.inf
        return classes, logs


def _sorted(classes: Array, logs: Array) -> tuple[Array, Array]:
    order = np.argsort(classes, axis=1, kind="stable")
    return np.take_along_axis(classes, order, 1), np.take_along_axis(logs, order, 1)
