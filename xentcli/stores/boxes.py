"""Boxes: one `(start, stop)` for each axis of a tensor."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, TypeAlias, TypeVar

from xentcli.errors import BadInputError

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
T = TypeVar("T")

MAX_RANK = 32
MAX_ELEMENTS = 1 << 53


def checked_shape(shape: Any, name: str) -> Shape:
    """Validates a shape from a file's header."""
    if not isinstance(shape, (list, tuple)) or set(map(type, shape)) - {int} or min(shape, default=0) < 0:
        raise BadInputError(f"{name}: its header has no valid shape; the file is damaged, so save it again")
    if len(shape) > MAX_RANK:
        raise BadInputError(f"{name} has rank {len(shape)}, past the limit of {MAX_RANK}; reshape it")
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise BadInputError(f"{name} claims over 2^53 elements, the limit; its header is probably damaged")
    return tuple(shape)


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def index(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """Selects the box from a tensor, or from an array that holds `within`. Rank 0 stays an array."""
    return (*[slice(*span) for span in (box if within is None else relative(box, within))], ...)


def relative(box: Box, within: Box) -> Box:
    return tuple([(a - origin, b - origin) for (a, b), (origin, _) in zip(box, within, strict=True)])


def overlap(first: Box, second: Box) -> Box:
    return tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])


def cells(box: Box, step: Shape) -> Iterator[Box]:
    """Yields the cells that the box touches, unclipped, in a grid that starts at the origin."""
    spans = [[(i, i + n) for i in range(a - a % n, b, n)] for (a, b), n in zip(box, step, strict=True)]
    return product(*spans)


def replaced(values: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def without(values: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return values[:axis] + values[axis + 1 :]


def moved(box: Box, offset: int) -> Box:
    """The box moved along axis 0."""
    return ((box[0][0] + offset, box[0][1] + offset), *box[1:]) if offset else box


def grown(unit: Shape, shape: Shape, elements: int, fortran: bool = False) -> Shape:
    """The largest multiple of `unit` of up to that many elements, filling the fastest axes first."""
    step = list(unit)
    for axis in range(len(shape)) if fortran else reversed(range(len(shape))):
        size = max(1, shape[axis])
        step[axis] = min(size, step[axis] * max(1, elements // prod(step)))
        if step[axis] < size:
            break
    return tuple(step)


def boxes_of(shape: Shape, elements: int) -> Iterator[Box]:
    """Boxes of up to that many elements that cover a tensor."""
    step = grown((1,) * len(shape), shape, elements)
    return (overlap(cell, whole(shape)) for cell in cells(whole(shape), step))
