"""A band's rows through their phases: reduce each tile, emit the wide output, finish the columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xentcli.backends import schema
from xentcli.backends.numpy.columns import SEGMENT_TERMS, TERMS, Columns
from xentcli.backends.numpy.distribution import Distribution
from xentcli.backends.numpy.targets import TARGETS, TileRows
from xentcli.backends.protocol import RowMath, Rows, Tile, TiledRows, Totals, features
from xentcli.backends.schema import Has
from xentcli.backends.segments import segment_table
from xentcli.dtypes import BYTE, FLOAT16, FLOAT64, Array, DType, narrow, widen


def _as_rows(tile: Array) -> Array:
    """Reshapes to contiguous float64 `(rows, width)`, so that NumPy sums each row in the same order."""
    return np.ascontiguousarray(widen(tile, FLOAT64).transpose(0, 2, 1)).reshape(-1, tile.shape[1])


def _as_tile(values: Array, like: Array) -> Array:
    outer, width, inner = like.shape
    return values.reshape(outer, inner, width).transpose(0, 2, 1)


def _tile_rows(tile: Tile) -> TileRows:
    return TileRows(tile.start, _as_rows(tile.logits), None if tile.other is None else _as_rows(tile.other))


def _rounded(values: Array, dtype: DType) -> Array:
    return np.rint(np.nan_to_num(255 * values)).astype(BYTE) if dtype == BYTE else narrow(values, dtype)


class NumpyRows(TiledRows):
    model: Distribution

    def __init__(self, math: RowMath, per_row: Rows) -> None:
        count = per_row.outer * per_row.inner
        self.math, self.per_row, self.has = math, per_row, features(math, per_row)
        self.weights = np.ones(count) if per_row.weights is None else per_row.weights
        self.live, self.labels, self.totals = self.weights != 0, np.full(count, -1), Totals()
        if (labels := per_row.labels) is not None:
            wanted = labels != math.ignore_index
            is_class = wanted & (labels >= 0) & (labels < math.classes)
            self.labels[is_class] = labels[is_class]
            self.live &= is_class
            self.totals = Totals(stray_labels=int((wanted & ~is_class).sum()))
        self.target = TARGETS[math.target](math, per_row, self.labels)
        self.classes_before_label = np.zeros(count, np.int64)
        self.top_logits, self.top_indices = np.empty((count, 0)), np.empty((count, 0), np.int32)

    @np.errstate(all="ignore")
    def reduce(self, tile: Tile) -> None:
        seen = _tile_rows(tile)
        own = Distribution.of(self.math, seen.stored, seen.start, self.labels, Has.CLASS_SUMS in self.has)
        before = self.model if seen.start else own
        self.model = before.merged(own, self.labels >= seen.start) if seen.start else own
        self.target.add(seen, before, own, self.model)
        if self.per_row.top_logits is not None:
            self._select(seen, self.per_row.top_logits)

    def _select(self, seen: TileRows, output: Array) -> None:
        class_indices = np.broadcast_to(seen.class_indices.astype(np.int32), seen.stored.shape)
        values, indices = (
            np.hstack([self.top_logits, seen.stored]),
            np.hstack([self.top_indices, class_indices]),
        )
        order = np.argsort(-values, axis=1, kind="stable")[:, : output.shape[1]]
        self.top_logits = np.take_along_axis(values, order, axis=1)
        self.top_indices = np.take_along_axis(indices, order, axis=1)
        if order.shape[1] == output.shape[1]:
            output[...] = _as_tile(self.top_logits, output)

    @np.errstate(all="ignore")
    def compare(self, tile: Tile) -> None:
        self.target.compare(self.model, _tile_rows(tile))

    @np.errstate(all="ignore")
    def emit(self, tile: Tile) -> None:
        seen = _tile_rows(tile)
        if Has.RANK in self.has:
            at_label, lower = self.model.stored_label[:, None], seen.class_indices < self.labels[:, None]
            self.classes_before_label += np.where(lower, seen.stored >= at_label, seen.stored > at_label).sum(
                axis=1
            )
        if tile.output is None:
            return
        values = np.where(self.live[:, None], self._wide_values(seen), 0)
        rounded = _rounded(values, tile.output.dtype)
        tile.output[...] = _as_tile(rounded, tile.output)
        kept = widen(rounded, FLOAT64)
        counted = (values != 0) & (Has.TARGET in self.has and tile.output.dtype == FLOAT16)
        lost = Totals(
            overflowed=int((np.isfinite(values) & np.isinf(kept)).sum()),
            nonzero=int(counted.sum()),
            rounded_away=int((counted & (kept == 0)).sum()),
        )
        self.totals = self.totals.plus(lost)

    def _wide_values(self, seen: TileRows) -> Array:
        math = self.math
        if Has.TARGET not in self.has:
            log_p = self.model.log_softmax(seen.stored)
            return log_p if math.log else np.exp(log_p)
        gradient = self.target.gradient(self.model, seen)
        if math.softcap:
            gradient /= np.cosh(seen.stored / math.softcap) ** 2
        return gradient * (self.weights * math.gradient_scale / math.temperature)[:, None]

    @np.errstate(all="ignore")
    def finish(self) -> Totals:
        finished = Columns(self.model, self.target, self.labels, self.weights, self.classes_before_label)
        for name, output in self.per_row.columns.items():
            output[...] = np.where(
                self.live, getattr(finished, name)(), 0 if output.dtype.kind == "f" else -1
            )
        if (output := self.per_row.top_indices) is not None:
            output[...] = _as_tile(
                np.where((self.live & self.model.valid)[:, None], self.top_indices, -1), output
            )
        if (table := self.per_row.segment_table) is not None:
            terms = np.array([SEGMENT_TERMS[name](finished) for name in schema.segment_sums(self.has)])
            table[...] = segment_table(terms, self.live, self.per_row.segment_ends)
        sums = {
            name: float(term(finished)[self.live].sum())
            for name, term in TERMS.items()
            if schema.totals()[name].needs in self.has
        }
        return self.totals._replace(ignored=int((~self.live).sum()), **sums)

    def kept(self) -> dict[str, Array]:
        # Long doubles can be narrowed here: only the value needs them, and `emit` does not.
        arrays = {path: owner[name] for path, owner, name in self._arrays()}
        return {path: a.astype(FLOAT64) if a.dtype.kind == "f" else a for path, a in arrays.items()}

    def restore(self, kept: Mapping[str, Array]) -> None:
        # Reduce a dummy tile to create the arrays, then overwrite them.
        ones = np.ones((self.per_row.outer, 1, self.per_row.inner))
        self.reduce(Tile(0, ones, ones))
        for path, owner, name in list(self._arrays()):
            owner[name] = kept[path].astype(owner[name].dtype)

    def _arrays(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yields each array that the model and the target hold, as its path, its dict and its key there."""
        owners = [("model", vars(self.model)), ("target", vars(self.target))]
        for path, owner in owners:
            for name, value in owner.items():
                if isinstance(value, np.ndarray):
                    yield f"{path}.{name}", owner, name
                elif isinstance(value, Distribution | dict):
                    owners.append((f"{path}.{name}", value if isinstance(value, dict) else vars(value)))
