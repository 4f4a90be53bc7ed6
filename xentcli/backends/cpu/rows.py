"""Hands a band's rows to the compiled core, by the schema's names; core/rows/binding.h receives them."""

from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from xentcli.backends import schema
from xentcli.backends.protocol import RowMath, Rows, Tile, TiledRows, Totals, constants, features
from xentcli.backends.schema import Has
from xentcli.dtypes import BYTE, FLOATS, Array, DType

TYPES = {FLOATS.get(name) or np.dtype(name): code for code, name in enumerate(schema.TYPES)}
REDUCE, EMIT, FINISH, COMPARE = 1, 2, 4, 8
# As in core/calls.h. The state's array is longer by this much, so that the core can align it.
ALIGNMENT = 64
# Memory is planned before the labels and columns are known.
MAY_COME_LATER = (Has.LABELS | Has.CLASS_SUMS | Has.RANK).value
TILE_ARRAYS = [name for name in schema.OPERANDS if name in Tile._fields]
ROW_ARRAYS = [name for name in schema.OPERANDS if name not in Tile._fields]


def _typed(arrays: dict[str, Array | None]) -> dict[str, object]:
    return {name: (array, TYPES[array.dtype]) for name, array in arrays.items() if array is not None}


@lru_cache(maxsize=64)
def _ignored(label: int | None, dtype: DType) -> dict[str, object]:
    """The ignored label as a signed 64-bit pattern, if the labels' dtype can hold it."""
    if label is None or not np.iinfo(dtype).min <= label <= np.iinfo(dtype).max:
        return {}
    return {"ignore_index": label - (label >= 2**63) * 2**64}


def scratch_bytes(core: ModuleType, build: int, math: RowMath, rows: int, width: int, tiled: bool) -> int:
    call = constants(math, Rows(rows, 1))
    call["has"] = int(call["has"]) | MAY_COME_LATER
    sizes = {"real": TYPES[math.real], "outer": rows, "inner": 1, "width": width}
    state, staging = core.row_sizes(build, call | sizes)
    return int(staging + tiled * state + rows * math.listed * math.real.itemsize)


class CpuRows(TiledRows):
    def __init__(self, core: ModuleType, build: int, math: RowMath, rows: Rows) -> None:
        self.core, self.build, self.emitted = core, build, Totals()
        self.has, self.has_listed_sums = features(math, rows), False
        arrays = {name: getattr(rows, name) for name in ROW_ARRAYS}
        arrays |= {f"column {name}": column for name, column in rows.columns.items()}
        arrays["class_weights"] = math.class_weights
        arrays["run_ends"], arrays["run_table"] = rows.run_ends, rows.run_table
        if math.listed:
            # Padding is never overwritten, and so must hold the value of a class with no probability.
            shape, absent = (rows.outer * rows.inner, math.listed), 0 if math.from_probs else -np.inf
            arrays["listed_values"] = np.full(shape, absent, math.real)
        self.call: dict[str, object] = {
            **constants(math, rows),
            **_typed(arrays),
            **({} if rows.labels is None else _ignored(math.ignore_index, rows.labels.dtype)),
            "real": TYPES[math.real],
            "outer": rows.outer,
            "inner": rows.inner,
            "listed": math.listed,
            "top_k": 0 if rows.top_logits is None else rows.top_logits.shape[1],
        }
        if rows.run_ends is not None:
            self.call["runs"] = len(rows.run_ends)

    def run(self, steps: int, tile: Tile | None = None) -> Totals:
        if tile is None:
            return Totals(*self.core.rows(self.build, self.call | {"steps": steps}))
        arrays = _typed({name: getattr(tile, name) for name in TILE_ARRAYS})
        place = {"steps": steps, "start": tile.start, "width": tile.logits.shape[1]}
        return Totals(*self.core.rows(self.build, {**self.call, **arrays, **place}))

    def reduce(self, tile: Tile) -> None:
        if "state" not in self.call:
            state_bytes, _ = self.core.row_sizes(self.build, self.call)
            self.call |= _typed({"state": np.empty(state_bytes, BYTE)})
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

    def _fields(self) -> dict[str, Array]:
        """Views of the core's state, which has for each vector of rows one vector of each field."""
        call: dict[str, Any] = self.call
        paths, size = schema.state_paths(Has(call["has"])), FLOATS[schema.TYPES[call["real"]]].itemsize
        one_row = {name: call[name] for name in (*schema.CONSTANTS, "real")} | {"outer": 1, "inner": 1}
        lanes = (self.core.row_sizes(self.build, one_row)[0] - ALIGNMENT) // len(paths) // size
        padded = call["state"][0]
        aligned = padded[-padded.ctypes.data % ALIGNMENT :][: len(padded) - ALIGNMENT]
        state = aligned.view(f"u{size}").reshape(-1, len(paths), lanes)
        return dict(zip(paths, state.swapaxes(0, 1), strict=True))

    def kept(self) -> dict[str, Array]:
        call: dict[str, Any] = self.call
        kept = {
            path: field.ravel()[: call["outer"] * call["inner"]] for path, field in self._fields().items()
        }
        return kept | ({"listed": call["listed_values"][0]} if call["listed"] else {})

    def restore(self, kept: Mapping[str, Array]) -> None:
        self.call |= _typed({"state": np.zeros(self.core.row_sizes(self.build, self.call)[0], BYTE)})
        for path, field in self._fields().items():
            field.flat[: len(kept[path])] = kept[path]
        if self.call["listed"]:
            self.call |= _typed({"listed_values": kept["listed"].copy()})
