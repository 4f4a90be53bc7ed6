"""Labels, masks and weights: their shape rules, and a band of them as a backend takes it.

A band's box has every axis of the logits, with `(0, 1)` on the class axis.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from xentcli.dtypes import FLOAT64, Array, dtype_name, is_float, is_real, to_host, widen
from xentcli.engine.work import Workspace
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Box, Shape, extent, replaced, without
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Source

ONE_HOT_ELEMENTS = 1 << 15


def is_per_row(shape: Shape, logits: Shape, axis: int) -> bool:
    return shape in (without(logits, axis), replaced(logits, axis, 1))


def is_dense(shape: Shape, logits: Shape, axis: int) -> bool:
    if len(shape) != len(logits) or shape[axis] != logits[axis]:
        return False
    return all(size in (1, full) for size, full in zip(shape, logits, strict=True))


def mismatch(source: Source, lead: Source, shape: Shape, axis: int, may_be_dense: bool) -> BadInputError:
    rows = without(shape, axis)
    fitting = [
        other
        for other in range(len(shape))
        if is_per_row(source.shape, shape, other) or (may_be_dense and is_dense(source.shape, shape, other))
    ]
    remedy = f"--axis {fitting[0]} would fit" if fitting else "check that they belong together"
    if rows and source.shape == replaced(rows, len(rows) - 1, rows[-1] + 1) and not fitting:
        remedy = "give as many labels as positions, and use --shift"
    expected = f"{rows}" + (f", or {shape} for dense labels" if may_be_dense else "")
    return BadInputError(
        f"{source.name} has shape {source.shape}, but {lead.name} of shape {shape} with classes on "
        f"axis {axis} needs {expected}; {remedy}"
    )


def require_real(source: Source) -> None:
    if not is_real(source.dtype):
        raise BadInputError(
            f"{source.name} has dtype {dtype_name(source.dtype)}; save it as integers or floats"
        )


def place_of(source: Source, position: list[int]) -> tuple[str, list[int]]:
    """The file that holds a position, and the position within it."""
    if isinstance(source, Joined):
        part, start = source.locate(position[0])
        return part.name, [position[0] - start, *position[1:]]
    return source.name, position


class Band(NamedTuple):
    labels: Array | None = None
    weights: Array | None = None

    def live(self) -> Array | None:
        """On the host, which rows count; None if all do."""
        live = None if self.labels is None else to_host(self.labels) >= 0
        if self.weights is not None:
            live = (to_host(self.weights) != 0) & (True if live is None else live)
        return live

    @np.errstate(all="ignore")
    def weight_sum(self, class_weights: Array | None) -> float:
        """With sparse labels."""
        live: Array = self.live()
        weights = np.ones(1) if self.weights is None else to_host(self.weights)[live]
        if class_weights is not None:
            return float((weights * class_weights[to_host(self.labels)[live]]).sum())
        return float(np.count_nonzero(live) if self.weights is None else weights.sum())


class RowInputs(NamedTuple):
    # Of the logits.
    shape: Shape
    axis: int
    # Sparse, or one-hot where only sparse labels make sense.
    labels: Source | None = None
    mask: Source | None = None
    sample_weights: Source | None = None
    ignore_index: int = -100
    shift: bool = False

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.labels, self.mask, self.sample_weights) if source is not None]

    def _fitted(self, source: Source, box: Box) -> Box:
        return box if len(source.shape) == len(box) else without(box, self.axis)

    def _read(self, source: Source, role: str, box: Box, own: Box, space: Workspace) -> Array:
        values = to_host(space.read(source, self._fitted(source, box), role, self._fitted(source, own)))
        return (widen(values, FLOAT64) if is_float(source.dtype) else values).reshape(extent(box))

    def _refuse(self, source: Source, box: Box, bad: Array, values: Array, problem: str) -> BadInputError:
        first = int(bad.argmax())
        sparse = is_per_row(source.shape, self.shape, self.axis)
        fitted = self._fitted(source, box) if sparse else without(box, self.axis)
        offsets = np.unravel_index(first, extent(fitted))
        name, position = place_of(
            source, [int(a + start) for a, (start, _) in zip(offsets, fitted, strict=True)]
        )
        value = values.reshape(-1)[first].item()
        return BadInputError(f"{name}: {problem.format(value=value, position=position)}")

    def _from_one_hot(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        classes, labels, ones = self.shape[self.axis], np.zeros(extent(box), np.int64), np.zeros(extent(box))
        width = max(1, ONE_HOT_ELEMENTS // prod(extent(box)))
        for start in range(0, classes, width):
            span = (start, min(classes, start + width))
            tile = space.read(
                source, replaced(box, self.axis, span), "labels", replaced(own, self.axis, span)
            )
            tile = widen(to_host(tile), FLOAT64)
            ones += np.where(tile == 1, 1, 2 * (tile != 0)).sum(self.axis, keepdims=True)
            labels += np.where(
                tile.any(self.axis, keepdims=True), start + tile.argmax(self.axis, keepdims=True), 0
            )
        if (ones != 1).any():
            raise self._refuse(
                source, box, ones != 1, ones, "row {position} is not one-hot; give class numbers"
            )
        return labels

    def _labels(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        """int64, negative where ignored."""
        if not is_per_row(source.shape, self.shape, self.axis):
            return self._from_one_hot(source, box, own, space)
        stored, classes = self._read(source, "labels", box, own, space), self.shape[self.axis]
        if stored.dtype.kind == "b":
            stored = stored.view(np.uint8)
        if stored.dtype.kind != "f" and not 0 <= self.ignore_index < classes:
            labels = stored.astype(np.int64, copy=False)
            # One pass: a negative label is huge as an unsigned number.
            if labels.view(np.uint64).max() < classes:
                return labels
        ignored = stored == self.ignore_index
        valid = (stored >= 0) & (stored < classes)
        if stored.dtype.kind == "f":
            valid &= stored == np.floor(stored)
        if not (valid | ignored).all():
            problem = (
                f"label {{value}} at {{position}} is not a class from 0 to {classes - 1}; "
                "correct it, or skip such rows with --ignore-index"
            )
            raise self._refuse(source, box, ~(valid | ignored), stored, problem)
        with np.errstate(invalid="ignore"):
            labels = stored.astype(np.int64)
        labels[ignored] = -1
        return labels

    def _weights(self, source: Source, box: Box, own: Box, space: Workspace) -> Array:
        weights = self._read(source, "sample_weights", box, own, space).astype(FLOAT64, copy=False)
        usable = np.isfinite(weights)
        if not usable.all():
            raise self._refuse(
                source, box, ~usable, weights, "weight {value} at {position} is not finite; correct it"
            )
        return weights

    def read(self, own: Box, space: Workspace) -> Band:
        if not self.sources and not self.shift:
            return Band()
        box, along = own, len(own) - (2 if self.axis == len(own) - 1 else 1)
        if self.shift:
            box = replaced(own, along, (own[along][0], min(own[along][1] + 1, self.shape[along])))
        labels = self._labels(self.labels, box, own, space) if self.labels else None
        weights = self._weights(self.sample_weights, box, own, space) if self.sample_weights else None
        mask = self._read(self.mask, "mask", box, own, space) != 0 if self.mask else None

        def following(values: Any, last: Any) -> Array:
            """Each position's successor."""
            moved, before = np.full(extent(own), last, values.dtype), (slice(None),) * along
            moved[(*before, slice(values.shape[along] - 1))] = np.asarray(values[(*before, slice(1, None))])
            return moved

        if self.shift:
            if mask is None and labels is None:
                mask = np.ones(extent(box), bool)
            labels = None if labels is None else following(labels, -1)
            weights = None if weights is None else following(weights, 0)
            if mask is not None:
                mask = following(mask, False) & np.asarray(mask[tuple(map(slice, extent(own)))])
        if mask is not None:
            mask = np.asarray(mask)
            weights = mask.astype(FLOAT64) if weights is None else np.asarray(weights) * mask
        return Band(*(None if values is None else values.reshape(-1) for values in (labels, weights)))


def read_dense(
    source: Source, box: Box, role: str, count: bool, space: Workspace, slot: str | None = None
) -> Array:
    """A box of dense labels or a candidate; axes that broadcast keep their length of 1."""
    stored = tuple((0, 1) if size == 1 else span for size, span in zip(source.shape, box, strict=True))
    first = count and all(a == b for (a, _), (b, _) in zip(stored, box, strict=True))
    return space.read(source, stored, role, stored if first else None, slot)
