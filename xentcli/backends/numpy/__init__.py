"""The mathematics in plain NumPy and float64: for reading, and for machines without a compiler."""

import numpy as np

from xentcli.backends.numpy.rows import NumpyRows
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, TiledRows, Totals, UpdateOp
from xentcli.dtypes import FLOAT64, Array, DType, is_float, narrow, widen

# Elements updated at a time, so that temporaries stay in cache.
UPDATE_STEP = 1 << 15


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
        return rows * ((width + math.listed) * 10 + 32) * FLOAT64.itemsize

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.host import HostMultiplier

        return HostMultiplier(factors, FLOAT64)

    def tiled(self, math: RowMath, rows: Rows) -> TiledRows:
        return NumpyRows(math, rows)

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
