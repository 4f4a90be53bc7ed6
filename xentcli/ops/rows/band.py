"""A band: the rows that one thread has in hand at a time."""

from copy import copy
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from xentcli.backends.protocol import Backend, RowMath, Rows, Totals
from xentcli.device_array import to_host
from xentcli.dtypes import Array, DType
from xentcli.engine.work import Workspace
from xentcli.stores.boxes import Box, Shape, extent, index, moved, overlap, replaced, without
from xentcli.stores.chunks import Holes
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Source

if TYPE_CHECKING:
    from xentcli.backends.products.protocol import Span

# The host deals with fewer values than this in the time that a few launches would take.
LEAST_KEPT_ON_DEVICE = 1 << 15


def spans(within: "Span", step: int) -> list["Span"]:
    return [(start, min(start + step, within[1])) for start in range(*within, step)]


class Band(Rows):
    """The kernels' inputs for some rows, with the rows' position and all else that is known of them.

    Arrays with a value for each row are flat, in C order of the box. A label is a class, -1 or
    `math.ignore_index`.
    """

    segment_table: Array
    # What the kernels have counted, once they are done.
    totals = Totals()
    # True for the first band that the job computes.
    is_first = False
    # A band of the same rows for each further candidate, with its own columns and totals.
    rivals: tuple["Band", ...] = ()

    def __init__(
        self, piece: int, shape: Shape, axis: int, start: int, box: Box, math: RowMath,
        backend: Backend, space: Workspace,
    ) -> None:  # fmt: skip
        # The piece's number, and the shape of its logits.
        self.piece, self.shape, self.axis = piece, shape, axis
        # The rows' box in the piece's outputs, and in its inputs. Both have (0, 1) on the class axis.
        self.box, self.input_box = box, moved(box, start)
        self.math, self.backend, self.space = math, backend, space
        sizes = extent(box)
        super().__init__(prod(sizes[:axis]), prod(sizes[axis + 1 :]))
        self.rows = self.outer * self.inner
        # The arrays of the narrow outputs, each with its content.
        self.outputs: list[tuple[str, Array]] = []
        # What the target and the statistics have noted so far, by name.
        self.notes: dict[str, Any] = {}

    @property
    def scored(self) -> list["Band"]:
        """This band and its rivals: one for each provider in `Piece.scored`."""
        return [self, *self.rivals]

    @property
    def row_box(self) -> Box:
        return without(self.box, self.axis)

    @property
    def live_rows(self) -> int:
        return self.rows - int(self.totals.ignored)

    def counts_any_in(self, source: Source, holes: Holes) -> bool:
        """Whether a row that is not ignored has values in one of the source's absent chunks."""
        own = self.input_box
        if isinstance(source, Joined) and self.axis:
            # A file's last chunk may reach past its end, where the next file's rows are.
            part, start = source.locate(holes.corner[0])
            own = replaced(own, 0, (own[0][0], min(own[0][1], start + part.shape[0])))
        live = np.ones(extent(self.box), bool) if self.live is None else self.live.reshape(extent(self.box))
        # Shards may list chunks that lie outside the box, or past the tensor's edge.
        own = replaced(own, self.axis, (0, source.shape[self.axis]))
        parts = (overlap(cell, own) for cell in holes.cells())
        boxes = (replaced(part, self.axis, (0, 1)) for part in parts if min(extent(part)) > 0)
        return any(live[index(box, self.input_box)].any() for box in boxes)

    def counting(self) -> Array | None:
        """Which rows are not ignored, on the host or the device. None if nothing could ignore a row."""
        counts = None if self.weights is None else self.weights != 0
        if self.labels is None:
            return counts
        labelled = self.labels >= 0
        if self.math.ignore_index is not None and self.math.ignore_index >= 0:
            labelled = labelled & (self.labels != self.math.ignore_index)
        return labelled if counts is None else labelled & counts

    @cached_property
    def live(self) -> Array | None:
        """`counting`, on the host."""
        return to_host(self.counting())

    def take(self, slot: str, shape: Shape, dtype: DType) -> Array:
        """A buffer for the kernels to fill. A large one is on their device, and stays there if it can."""
        if self.backend.memory is not None and prod(shape) >= LEAST_KEPT_ON_DEVICE:
            return self.backend.empty(shape, dtype)
        return self.space.take(slot, shape, dtype)

    def ignore(self, is_ignored: Array) -> None:
        """Gives weight 0 to the rows marked in `is_ignored`, a host array."""
        self.weights = np.where(is_ignored, 0.0, 1.0 if self.weights is None else to_host(self.weights))
        vars(self).pop("live", None)

    def some_rows(self, row_range: slice) -> "Band":
        """Returns a copy with only those rows' columns, labels and weights. Its boxes stay unchanged."""
        some = copy(self)
        some.rows = row_range.stop - row_range.start
        some.columns = {name: values[row_range] for name, values in self.columns.items()}
        some.labels, some.weights = (None if a is None else a[row_range] for a in (self.labels, self.weights))
        vars(some).pop("live", None)
        return some

    def column(self, name: str) -> Array:
        """Returns a column on the host. The name "label" gives the sparse labels."""
        return to_host(self.labels if name == "label" else self.columns[name])

    def live_column(self, name: str) -> Array:
        column, live = self.column(name), self.live
        return column if live is None or live.all() else column[live]

    def classes_box(self, class_range: "Span") -> Box:
        """Returns the inputs' box for those classes of these rows."""
        return replaced(self.input_box, self.axis, class_range)

    def folded(self, array: Array) -> Array:
        """Reshapes an array of these rows to the kernels' `(outer, width, inner)`."""
        return array.reshape(self.outer, -1, self.inner)
