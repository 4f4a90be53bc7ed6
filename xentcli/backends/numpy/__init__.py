"""The mathematics in plain NumPy and float64: for reading, and for machines without a compiler."""

import numpy as np

from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals, UpdateOp
from xentcli.dtypes import FLOAT16, FLOAT64, Array, DType, is_float, narrow, widen

# Elements updated at a time, so that temporaries stay in cache.
UPDATE_STEP = 1 << 15


def _as_rows(block: Array) -> Array:
    """`(rows, width)` in float64. Contiguous rows are summed pairwise, whatever their number."""
    return np.ascontiguousarray(widen(block, FLOAT64).transpose(0, 2, 1)).reshape(-1, block.shape[1])


def _as_block(rows: Array, like: Array) -> Array:
    outer, width, inner = like.shape
    return rows.reshape(outer, inner, width).transpose(0, 2, 1)


def _times(weight: Array, value: Array) -> Array:
    """The product, with 0 * inf = 0."""
    return np.where(weight == 0, 0, weight * value)


def _widened(sums: Array, start: int) -> Array:
    """Over thousands of tiles, running sums in float64 would drift past its accuracy bound."""
    return sums.astype(np.longdouble, copy=False) if start else sums


class _Distribution:
    """Each row's largest logit, and the sum of the *other* exponentials relative to it."""

    def __init__(self, math: RowMath, count: int) -> None:
        self.math = math
        self.peak = np.full(count, -np.inf)  # as stored, which softcap cannot tie
        self.top = np.full(count, -1)
        self.shift = np.full(count, -np.inf)  # the peak's logit, before temperature
        self.running_rest = np.zeros(count)
        self.label_logit = np.zeros(count)

    def logits(self, stored: Array) -> Array:
        x = np.log(stored) if self.math.from_probs else stored
        cap = self.math.softcap
        return np.where(np.isinf(x), x, cap * np.tanh(x / cap)) if cap else x

    def centred(self, z: Array) -> Array:
        return (z - np.where(self.shift == -np.inf, 0, self.shift)[:, None]) / self.math.temperature

    def reduce(self, stored: Array, start: int, labels: Array | None) -> tuple[Array, Array]:
        """Returns the tile's centred logits, and how far each row's centre rose."""
        row = np.arange(len(stored))
        z = self.logits(stored)
        top = stored.argmax(axis=1)
        rises = stored[row, top] > self.peak
        old_shift = self.shift
        self.peak = np.where(rises, stored[row, top], self.peak)
        self.top = np.where(rises, start + top, self.top)
        self.shift = np.where(rises, z[row, top], old_shift)
        rise = np.where(old_shift == -np.inf, 0, self.shift - old_shift) / self.math.temperature
        centred = self.centred(z)
        terms = np.exp(centred)
        terms[row[rises], top[rises]] = 0
        displaced = rises & (old_shift != -np.inf)
        decay = np.exp(-_widened(rise, start))
        self.running_rest = (self.running_rest + displaced) * decay + terms.sum(axis=1)
        if labels is not None:
            here = (labels >= start) & (labels < start + z.shape[1])
            self.label_logit[here] = z[row[here], labels[here] - start]
        return centred, rise

    @property
    def rest(self) -> Array:
        return self.running_rest.astype(FLOAT64, copy=False)

    @property
    def finite(self) -> Array:
        return np.isfinite(self.shift) & np.isfinite(self.rest)

    @property
    def log_sum(self) -> Array:
        return np.where(self.finite, np.log1p(self.rest), np.nan)

    @property
    def lse(self) -> Array:
        return self.shift / self.math.temperature + self.log_sum

    @property
    def nll(self) -> Array:
        return self.log_sum + (self.shift - self.label_logit) / self.math.temperature

    @property
    def predicted(self) -> Array:
        return np.where(self.finite, self.top, -1)

    def log_softmax(self, stored: Array) -> Array:
        return self.centred(self.logits(stored)) - self.log_sum[:, None]


class _NumpyRows(TiledRows):
    def __init__(self, math: RowMath, rows: Rows) -> None:
        count = rows.outer * rows.inner
        self.math, self.rows = math, rows
        self.first, self.second = _Distribution(math, count), _Distribution(math, count)
        self.weights = np.ones(count) if rows.weights is None else rows.weights
        self.live = (self.weights != 0) & (True if rows.labels is None else rows.labels >= 0)
        # Sums over classes of t, t * (max - z), y, w * y, and the KL's terms.
        self.mass, self.gap, self.label_sum, self.label_weight, self.kl = np.zeros((5, count))
        self.top_logits, self.top_indices = np.empty((count, 0)), np.empty((count, 0), np.int32)
        self.label_tolerance = np.inf
        self.rounding = Totals()

    def _targets(self, tile: Tile) -> tuple[Array, Array, Array]:
        """y, w and t."""
        classes = np.arange(tile.start, tile.start + tile.logits.shape[1])
        labels, class_weights, smoothing = self.rows.labels, self.math.class_weights, self.math.smoothing
        y = _as_rows(tile.other) if labels is None else (classes == labels[:, None]).astype(FLOAT64)
        w = 1.0 if class_weights is None else class_weights[classes]
        return y, w, w * ((1 - smoothing) * y + smoothing / self.math.classes)

    @np.errstate(all="ignore")
    def reduce(self, tile: Tile) -> None:
        stored = _as_rows(tile.logits)
        centred, rise = self.first.reduce(stored, tile.start, self.rows.labels)
        if self.math.op == "compare":
            self.second.reduce(_as_rows(tile.other), tile.start, self.rows.labels)
        elif self.math.op == "loss":
            y, w, t = self._targets(tile)
            self.mass, self.gap = _widened(self.mass, tile.start), _widened(self.gap, tile.start)
            self.gap += _times(self.mass, rise) - _times(t, centred).sum(axis=1)
            self.mass += t.sum(axis=1)
            if tile.other is not None:
                self.label_sum += y.sum(axis=1)
                self.label_weight += (w * y).sum(axis=1)
                self.label_tolerance = tile.label_tolerance
        elif self.rows.top_logits is not None:
            self._select(stored, tile.start, self.rows.top_logits)

    def _select(self, stored: Array, start: int, output: Array) -> None:
        classes = np.broadcast_to(np.arange(start, start + stored.shape[1], dtype=np.int32), stored.shape)
        values, indices = np.hstack([self.top_logits, stored]), np.hstack([self.top_indices, classes])
        order = np.argsort(-values, axis=1, kind="stable")[:, : output.shape[1]]
        self.top_logits = np.take_along_axis(values, order, axis=1)
        self.top_indices = np.take_along_axis(indices, order, axis=1)
        if order.shape[1] == output.shape[1]:
            output[...] = _as_block(self.top_logits, output)

    @np.errstate(all="ignore")
    def emit(self, tile: Tile) -> None:
        stored = _as_rows(tile.logits)
        log_p = self.first.log_softmax(stored)
        if self.math.op == "compare":
            self.kl += _kl_terms(log_p, self.second.log_softmax(_as_rows(tile.other))).sum(axis=1)
            return
        if self.math.op == "loss":
            values = self._gradient(tile, stored, np.exp(log_p))
        else:
            values = log_p if self.math.log else np.exp(log_p)
        assert tile.output is not None
        rounded = narrow(values, tile.output.dtype)
        tile.output[...] = _as_block(rounded, tile.output)
        kept = widen(rounded, FLOAT64)
        counted = (values != 0) & (self.math.op == "loss" and tile.output.dtype == FLOAT16)
        self.rounding = self.rounding.plus(_rounding(np.isfinite(values), kept, counted, kept == 0))

    def _gradient(self, tile: Tile, stored: Array, p: Array) -> Array:
        math, first = self.math, self.first
        t = self._targets(tile)[2]
        mass, rest = self.mass.astype(FLOAT64)[:, None], first.rest[:, None]
        z_term = _times(np.float64(2 * math.z_loss), first.lse)[:, None]
        # At the maximum p - 1 is -rest / (1 + rest), which does not cancel.
        at_top = np.arange(tile.start, tile.start + t.shape[1]) == first.top[:, None]
        gradient = np.where(at_top, (mass - t + z_term - t * rest) * p, p * (mass + z_term) - t)
        if math.softcap:
            gradient /= np.cosh(stored / math.softcap) ** 2
        gradient *= (self.weights * math.gradient_scale / math.temperature)[:, None]
        return np.where(self.live[:, None], gradient, 0)

    @np.errstate(all="ignore")
    def finish(self) -> Totals:
        math, rows, first, second, live = self.math, self.rows, self.first, self.second, self.live
        if math.op == "loss":
            z_term = _times(np.float64(math.z_loss), first.lse**2)
            values = self.weights * (self.mass * first.log_sum + self.gap + z_term).astype(FLOAT64)
        else:
            values = np.where(first.finite & (math.op == "softmax" or second.finite), self.kl, np.nan)
        values = np.where(live, values, 0)
        for output, result in [
            (rows.values, values),
            (rows.predicted, first.predicted),
            (rows.other_predicted, second.predicted),
        ]:
            if output is not None:
                output[...] = result
        if rows.top_indices is not None:
            indices = np.where(first.finite[:, None], self.top_indices, -1)
            rows.top_indices[...] = _as_block(indices, rows.top_indices)
        sparse, comparing = rows.labels is not None, math.op == "compare"
        wanted = second.predicted if comparing else rows.labels if sparse else -1
        return self.rounding._replace(
            value_sum=float(values.sum()),
            dense_weight_sum=float((self.weights * self.label_weight)[live].sum()),
            nll_sum=float(first.nll[live].sum()) if sparse else 0.0,
            other_nll_sum=float(second.nll[live].sum()) if sparse and comparing else 0.0,
            matches=int((live & first.finite & (first.top == wanted)).sum()),
            ignored=int((~live).sum()),
            nonfinite=int((~np.isfinite(values.astype(math.real))).sum()),
            unnormalised=int((live & (np.abs(self.label_sum - 1) > self.label_tolerance)).sum()),
        )


def _kl_terms(log_p: Array, log_q: Array) -> Array:
    """p * u - p + q with u = log(p / q): these sum to the KL, and none is negative."""
    p, q, u = np.exp(log_p), np.exp(log_q), log_p - log_q
    terms = np.where(np.abs(u) < 1, p * (np.expm1(-u) + u), p * u - p + q)
    return np.where(log_p == -np.inf, q, np.where(log_q == -np.inf, np.inf, terms))


def _rounding(was_finite: Array, kept: Array, nonzero: Array, unchanged: Array) -> Totals:
    return Totals(
        overflowed=int(np.count_nonzero(was_finite & np.isinf(kept))),
        nonzero=int(np.count_nonzero(nonzero)),
        rounded_away=int(np.count_nonzero(nonzero & unchanged)),
    )


def update_integers(op: UpdateOp, params: Array | None, update: Array, output: Array) -> Totals:
    if params is None:
        output[...] = update
    else:
        (np.add if op == "add" else np.subtract)(params, update, out=output)
    return Totals()


class NumpyBackend(Backend):
    device = "cpu"
    block_bytes = 512 << 10

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        return rows * (width * 10 + 32) * FLOAT64.itemsize

    def tiled(self, math: RowMath, rows: Rows) -> TiledRows:
        return _NumpyRows(math, rows)

    @np.errstate(all="ignore")
    def update(
        self, op: UpdateOp, scale: float, real: DType, params: Array | None, update: Array, output: Array
    ) -> Totals:
        if not is_float(output.dtype):
            return update_integers(op, params, update, output)
        totals = Totals()
        for start in range(0, len(output), UPDATE_STEP):
            span = slice(start, start + UPDATE_STEP)
            old = real.type(0) if params is None else widen(params[span], real)
            given = widen(update[span], real)
            step = real.type(scale) * (given - old if op == "lerp" else given)
            rounded = narrow(
                step if op == "assign" else old - step if op == "sub" else old + step, output.dtype
            )
            kept = widen(rounded, real)
            totals = totals.plus(
                _rounding(np.isfinite(old) & np.isfinite(given), kept, step != 0, kept == old)
            )
            output[span] = rounded
        return totals


def open_backend(device: int) -> Backend:
    return NumpyBackend()


def describe() -> str:
    return f"NumPy {np.__version__}"
