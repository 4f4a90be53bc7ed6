"""Sparse labels, sample weights and masks: which rows count, and against which class."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT64, Array, is_float, widen
from xentcli.engine.work import Workspace
from xentcli.errors import BadInputError, doubt_error
from xentcli.ops.inputs.shapes import NO_SIGMOID, is_per_row, place_of
from xentcli.stores.boxes import Box, Shape, extent, replaced, without
from xentcli.stores.protocol import Source

ONE_HOT_ELEMENTS = 1 << 15


class Labelling(NamedTuple):
    """The inputs with one value for each row. A box here has (0, 1) on the class axis."""

    # The shape and class axis of the logits.
    shape: Shape
    axis: int
    ignore_index: int = -100
    shift: bool = False
    as_given: bool = False
    # The logits could be hidden states that were given without their head.
    may_be_hidden: bool = False
    # If the rows are `(positions, classes)` files joined end to end, the row at which each begins.
    document_starts: Array | None = None
    # Class numbers, or one-hot rows that stand for them.
    labels: Source | None = None
    mask: Source | None = None
    label_mask: Source | None = None
    sample_weights: Source | None = None

    @property
    def sources(self) -> list[Source]:
        return list(filter(None, (self.labels, self.mask, self.label_mask, self.sample_weights)))

    @property
    def position_axis(self) -> int:
        """The last axis of the row shape, along which a sequence lies."""
        return len(self.shape) - (2 if self.axis == len(self.shape) - 1 else 1)

    @property
    def passes_labels_on(self) -> bool:
        """Whether the labels go to the kernels unchecked, as integers do: the kernels count the bad ones."""
        if self.labels is None or self.shift:
            return False
        return self.labels.dtype.kind in "biu" and is_per_row(self.labels.shape, self.shape, self.axis)

    def positions(self, box: Box) -> Array:
        """For each index of the box's position axis, returns its position within its sequence."""
        places, starts = np.arange(*box[self.position_axis]), self.document_starts
        return places if starts is None else places - starts[starts.searchsorted(places, "right") - 1]

    def check_labels(self, box: Box, space: Workspace) -> None:
        """Raises for the first label that `read` passed on, and that is neither a class nor ignored."""
        if self.labels is not None and self.passes_labels_on:
            self.checked_labels(self.labels, box, box, space)

    def with_next(self, box: Box) -> Box:
        """The box with one more position, unless it has the last."""
        along = self.position_axis
        return replaced(box, along, (box[along][0], min(box[along][1] + 1, self.shape[along])))

    def read(self, own: Box, space: Workspace) -> tuple[Array | None, Array | None]:
        """Reads the box's labels and weights, flattened as `Band` holds them."""
        box = self.with_next(own) if self.shift else own

        def scored(values: Any, at_end: Any) -> Array:
            """Flattens the values. Under --shift each row gets the next position's, or `at_end`."""
            if not self.shift:
                return values.reshape(-1)
            moved, before = np.full(extent(own), at_end, values.dtype), (slice(None),) * self.position_axis
            moved[(*before, slice(values.shape[len(before)] - 1))] = values[(*before, slice(1, None))]
            if self.document_starts is not None:
                moved[np.flatnonzero(self.positions(box)[1:] == 0)] = at_end
            return moved.reshape(-1)

        labels = weights = None
        if self.labels and self.passes_labels_on:
            labels = space.read(self.labels, fitted := self._fitted(self.labels, box), "labels", fitted)
            labels = (labels.view(np.uint8) if labels.dtype.kind == "b" else labels).reshape(-1)
        elif self.labels:
            labels = scored(self.checked_labels(self.labels, box, own, space), -1)
        if self.sample_weights:
            weights = scored(self._weights(self.sample_weights, box, own, space), 0)
        kept = []
        if self.mask:
            mask = self.mask_values(self.mask, "mask", box, own, space)
            here = mask[tuple(map(slice, extent(own)))].reshape(-1)
            kept.append(continues(here, scored(mask, 0)) if self.shift else here != 0)
        elif self.shift and labels is None:
            # With no labels to mark it, the last position is ignored through its weight.
            kept.append(scored(np.ones(extent(box), bool), False))
        if self.label_mask:
            kept.append(scored(self.mask_values(self.label_mask, "label_mask", box, own, space) != 0, False))
        for counts in kept:
            weights = counts.astype(FLOAT64) if weights is None else weights * counts
        return labels, weights

    def mask_values(self, source: Source, role: str, box: Box, counted: Box, space: Workspace) -> Array:
        mask = self.values(source, role, box, counted, space)
        if not self.as_given and mask.dtype.kind not in "bu" and not (usual := mask >= 0).all():
            problem = (
                "{value} at {position} is not 0, so its row would count. An additive mask has 0 where a row "
                "counts: save mask == 0 in its place"
            )
            raise doubt_error(str(self._refuse(source, box, ~to_host(usual), mask, problem)))
        return mask

    def values(self, source: Source, role: str, box: Box, counted: Box, space: Workspace) -> Array:
        """Reads values in the shape of the box, whether or not the source has the class axis."""
        values = space.read(source, self._fitted(source, box), role, self._fitted(source, counted))
        values = to_host(values) if self.shift else values
        return (widen(values, FLOAT64) if is_float(source.dtype) else values).reshape(extent(box))

    def _fitted(self, source: Source, box: Box) -> Box:
        return box if len(source.shape) == len(box) else without(box, self.axis)

    def _refuse(self, source: Source, box: Box, bad: Array, values: Array, problem: str) -> BadInputError:
        has_axis = source.shape == replaced(self.shape, self.axis, 1)
        return refusal(source, box if has_axis else without(box, self.axis), bad, values, problem)

    def checked_labels(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        """Reads and checks labels. Returns them as int64, with -1 where they are ignored."""
        if not is_per_row(source.shape, self.shape, self.axis):
            return self._from_one_hot(source, box, own, space)
        stored, classes = to_host(self.values(source, "labels", box, own, space)), self.shape[self.axis]
        if stored.dtype.kind == "b":
            stored = stored.view(np.uint8)
        if stored.dtype.kind != "f" and not 0 <= self.ignore_index < classes:
            labels = stored.astype(np.int64, copy=False)
            # One comparison checks both bounds, since a negative label is huge as an unsigned number.
            if labels.view(np.uint64).max() < classes:
                return labels
        ignored = stored == self.ignore_index
        valid = (stored >= 0) & (stored < classes)
        if stored.dtype.kind == "f":
            valid &= stored == np.floor(stored)
        if not (valid | ignored).all():
            remedy = NO_SIGMOID if classes == 1 else "correct it, or skip such rows with --ignore-index"
            if self.may_be_hidden and (stored[~ignored] > classes).any():
                remedy += "; if the input holds hidden states, give the model with --head"
            problem = f"label {{value}} at {{position}} is not a class from 0 to {classes - 1}; {remedy}"
            raise self._refuse(source, box, ~(valid | ignored), stored, problem)
        with np.errstate(invalid="ignore"):
            labels = stored.astype(np.int64)
        labels[ignored] = -1
        return labels

    def _from_one_hot(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        classes, labels, ones = self.shape[self.axis], np.zeros(extent(box), np.int64), np.zeros(extent(box))
        axis, width = self.axis, max(1, ONE_HOT_ELEMENTS // prod(extent(box)))
        for start in range(0, classes, width):
            class_range = (start, min(classes, start + width))
            read, counted = (replaced(each, axis, class_range) for each in (box, own))
            tile = widen(to_host(space.read(source, read, "labels", counted)), FLOAT64)
            # Any value but 0 and 1 counts twice, which spoils its row.
            ones += np.where(tile == 1, 1, 2 * (tile != 0)).sum(axis, keepdims=True)
            labels += np.where(tile.any(axis, keepdims=True), start + tile.argmax(axis, keepdims=True), 0)
        if (ones > 1).any():
            problem = "row {position} is not one-hot; give class numbers"
            raise self._refuse(source, box, ones > 1, ones, problem)
        # A row of zeros is padding, as it is among dense labels.
        return np.where(ones == 0, -1, labels)

    def _weights(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        weights = self.values(source, "sample_weights", box, own, space).astype(FLOAT64, copy=False)
        if not (usable := np.isfinite(weights)).all():
            problem = "weight {value} at {position} is not finite; correct it"
            raise self._refuse(source, box, ~usable, weights, problem)
        return weights


def continues(mask: Array, following: Array) -> Array:
    """True where a position and the next lie in one sequence. An integer mask numbers packed sequences."""
    return (mask != 0) & ((following != 0) if mask.dtype.kind == "f" else (following == mask))


def refusal(source: Source, box: Box, bad: Array, values: Array, problem: str) -> BadInputError:
    """Builds an error about a box's first bad value. `problem` is a template with {value} and {position}."""
    first = int(bad.argmax())
    offsets = np.unravel_index(first, extent(box))
    name, position = place_of(source, [int(a + start) for a, (start, _) in zip(offsets, box, strict=True)])
    return BadInputError(
        f"{name}: {problem.format(value=to_host(values).reshape(-1)[first].item(), position=position)}"
    )
