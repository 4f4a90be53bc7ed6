"""Hands a band's rows to the compiled core, by the schema's names; core/rows/binding.h receives them."""

from collections.abc import Mapping
from math import prod
from types import ModuleType

import numpy as np

from xentcli.backends import schema
from xentcli.backends.protocol import (
    RowMath,
    Rows,
    Tile,
    TiledRows,
    Totals,
    constants,
    features,
    ignored_label,
)
from xentcli.backends.schema import Has
from xentcli.dtypes import FLOATS, Array

TYPES = {FLOATS.get(name) or np.dtype(name): code for code, name in enumerate(schema.TYPES)}
# These must match `Phase` in core/rows/call.h and `kAlignment` in core/calls.h.
REDUCE, EMIT, FINISH, COMPARE = 1, 2, 4, 8
ALIGNMENT = 64
TILE_ARRAYS = [name for name in schema.OPERANDS if name in Tile._fields]
ROW_ARRAYS = [
    *(name for name in schema.OPERANDS if name not in Tile._fields),
    "segment_ends",
    "segment_table",
]


def _typed(arrays: dict[str, Array | None]) -> dict[str, object]:
    return {name: (array, TYPES[array.dtype]) for name, array in arrays.items() if array is not None}


def scratch_bytes(core: ModuleType, build: int, math: RowMath, rows: int, width: int, tiled: bool) -> int:
    sizes = {"real": TYPES[math.real], "outer": rows, "inner": 1, "width": width}
    lanes, staging = core.row_sizes(build, constants(math, Rows(rows, 1)) | sizes)
    # Memory is planned before the labels and columns are known.
    has = features(math, Rows(rows, 1)) | Has.LABELS | Has.CLASS_SUMS | Has.RANK
    state = (rows + lanes) * len(schema.state_paths(has)) if tiled else 0
    return int(staging + (state + rows * math.listed) * math.real.itemsize)


class CpuRows(TiledRows):
    # The first tile creates this, with the shape `(vectors of rows, fields, lanes)`.
    state: Array = None

    def __init__(self, core: ModuleType, build: int, math: RowMath, per_row: Rows) -> None:
        self.core, self.build, self.real, self.rows = core, build, math.real, per_row.outer * per_row.inner
        self.has, self.has_listed_sums, self.emitted = features(math, per_row), False, Totals()
        # Padding is never overwritten, and so must hold the value of a class with no probability.
        absent = 0 if math.from_probs else -np.inf
        self.listed = np.full((self.rows, math.listed), absent, math.real) if math.listed else None
        arrays = {name: getattr(per_row, name) for name in ROW_ARRAYS}
        arrays |= {f"column {name}": column for name, column in per_row.columns.items()}
        arrays["class_weights"], arrays["listed_values"] = math.class_weights, self.listed
        self.call: dict[str, object] = {
            **constants(math, per_row),
            **_typed(arrays),
            "real": TYPES[math.real],
            "outer": per_row.outer,
            "inner": per_row.inner,
            "listed": math.listed,
            "top_k": 0 if per_row.top_logits is None else per_row.top_logits.shape[1],
            "segments": 0 if per_row.segment_ends is None else len(per_row.segment_ends),
        }
        if (ignored := ignored_label(math, per_row)) is not None:
            self.call["ignore_index"] = ignored

    def run(self, phases: int, tile: Tile | None = None) -> Totals:
        if tile is None:
            return Totals(*self.core.rows(self.build, self.call | {"phases": phases}))
        arrays = _typed({name: getattr(tile, name) for name in TILE_ARRAYS})
        place = {"phases": phases, "start": tile.start, "width": tile.logits.shape[1]}
        return Totals(*self.core.rows(self.build, {**self.call, **arrays, **place}))

    def _make_state(self) -> None:
        lanes, size = self.core.row_sizes(self.build, self.call)[0], self.real.itemsize
        shape = -(-self.rows // lanes), len(schema.state_paths(self.has)), lanes
        padded = np.empty(prod(shape) + ALIGNMENT // size, f"u{size}")
        self.state = padded[-padded.ctypes.data % ALIGNMENT // size :][: prod(shape)].reshape(shape)
        self.call["state"] = self.state, TYPES[self.real]

    def reduce(self, tile: Tile) -> None:
        if self.state is None:
            self._make_state()
        self.run(REDUCE if self.has & (Has.PULLS | Has.LISTED) else REDUCE | COMPARE, tile)

    def compare(self, tile: Tile) -> None:
        self.run(COMPARE, tile)

    def emit(self, tile: Tile) -> None:
        if Has.LISTED | Has.SUMMED_GRADIENT in self.has and not self.has_listed_sums:
            self.has_listed_sums = True
            self.run(COMPARE)
        self.emitted = self.emitted.plus(self.run(EMIT, tile))

    def finish(self) -> Totals:
        return self.emitted.plus(self.run(COMPARE | FINISH))

    def kept(self) -> dict[str, Array]:
        fields = enumerate(schema.state_paths(self.has))
        kept = {path: self.state[:, field].ravel()[: self.rows] for field, path in fields}
        return kept if self.listed is None else kept | {"listed": self.listed}

    def restore(self, kept: Mapping[str, Array]) -> None:
        self._make_state()
        self.state[...] = 0
        for field, path in enumerate(schema.state_paths(self.has)):
            self.state[:, field].flat[: self.rows] = kept[path]
        if self.listed is not None:
            self.listed[...] = kept["listed"]
