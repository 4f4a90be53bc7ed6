"""Which chunks of a tensor are stored and which are absent, in a few bytes for each."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from xentcli.dtypes import Array
from xentcli.stores.boxes import Box, Shape


def grid_span(box: Box, step: Shape) -> Box:
    """The cells that a box touches, as a box of positions in a grid that starts at the origin."""
    return tuple([(a // n, -(-b // n)) for (a, b), n in zip(box, step, strict=True)])


def first_position(box: Box, step: Shape) -> Array:
    """The grid position of the cell in which the box starts."""
    return np.array([start // n for (start, _), n in zip(box, step, strict=True)], np.int64)


def cell_at(position: Iterable[int], step: Shape) -> Box:
    return tuple([(i * n, (i + 1) * n) for i, n in zip(position, step, strict=True)])


def positions_in(span: Box, most: int) -> Iterator[Array]:
    """Every position in a span of a grid, in C order, as arrays of up to `most` rows."""
    counts = [stop - start for start, stop in span]
    for first in range(0, prod(counts), most):
        numbers = np.arange(first, min(first + most, prod(counts)))
        yield _unravelled(numbers, counts) + np.array([start for start, _ in span], np.int64)


def _unravelled(numbers: Array, counts: Iterable[int]) -> Array:
    axes = np.unravel_index(numbers, counts) if (counts := tuple(counts)) and len(numbers) else ()
    return np.stack(axes, -1) if axes else np.zeros((len(numbers), len(counts)), np.int64)


class Holes(NamedTuple):
    """The absent chunks in one part of a tensor."""

    # Where that part's first chunk starts.
    corner: Shape
    step: Shape
    # A bool for each of its chunks.
    absent: Array

    @classmethod
    def all_over(cls, box: Box, step: Shape) -> "Holes":
        span = grid_span(box, step)
        corner = tuple([start * n for (start, _), n in zip(span, step, strict=True)])
        return cls(corner, step, np.ones([stop - start for start, stop in span], bool))

    def mark_stored(self, cell: Box) -> None:
        starts = zip(cell, self.corner, self.step, strict=True)
        self.absent[tuple([(start - origin) // n for (start, _), origin, n in starts])] = False

    def cells(self) -> Iterator[Box]:
        for position in np.argwhere(self.absent):
            starts = zip(position.tolist(), self.corner, self.step, strict=True)
            yield tuple([(origin + i * n, origin + (i + 1) * n) for i, origin, n in starts])

    def moved(self, offsets: Iterable[int]) -> "Holes":
        return self._replace(corner=tuple(a + b for a, b in zip(self.corner, offsets, strict=True)))

    def starting_in(self, box: Box) -> int:
        """Counts the absent chunks that start in the box, so that adjacent boxes never count one twice."""
        spans = zip(box, self.corner, self.step, strict=True)
        part = [slice(*(max(0, -((origin - end) // n)) for end in ends)) for ends, origin, n in spans]
        return int(np.count_nonzero(self.absent[tuple(part)]))


class Inventory:
    """The cells of a grid over a tensor that are stored."""

    def __init__(self, shape: Shape, step: Shape, positions: Iterable[Array]) -> None:
        """`positions` are arrays with a row for each stored cell, in any order and perhaps repeated."""
        self.step = step
        self.counts = tuple(-(-size // n) for size, n in zip(shape, step, strict=True))
        self._strides = np.array([prod(self.counts[axis + 1 :]) for axis in range(len(shape))], np.int64)
        numbers = [some[(some < self.counts).all(-1)] @ self._strides for some in positions]
        # Each cell's number in C order, ascending.
        self.numbers = np.unique(np.concatenate([np.zeros(0, np.int64), *numbers]))

    def holds(self, positions: Array) -> Array:
        numbers = positions @ self._strides
        return self.numbers.searchsorted(numbers, "right") > self.numbers.searchsorted(numbers, "left")

    def positions(self, most: int = 1 << 14) -> Iterator[Array]:
        for first in range(0, len(self.numbers), most):
            yield _unravelled(self.numbers[first : first + most], self.counts)

    def cells(self) -> Iterator[Box]:
        return (cell_at(position, self.step) for some in self.positions() for position in some.tolist())

    def holes(self, box: Box) -> Holes:
        holes = Holes.all_over(box, self.step)
        if stored := [self.holds(some) for some in positions_in(grid_span(box, self.step), 1 << 14)]:
            holes.absent[...] = ~np.concatenate(stored).reshape(holes.absent.shape)
        return holes
