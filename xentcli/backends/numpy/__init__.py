"""The mathematics in plain NumPy and float64: for reading, and for machines without a compiler."""

import numpy as np

from xentcli.backends.numpy.rows import NumpyRows
from xentcli.backends.numpy.update import sum_terms
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, TiledRows
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.dtypes import FLOAT64, Array


class NumpyBackend(Backend):
    device = "cpu"
    block_bytes = 512 << 10

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        return rows * ((width + math.listed) * 10 + 32) * FLOAT64.itemsize

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.host import NumpyMultiplier

        return NumpyMultiplier(factors)

    def tiled(self, math: RowMath, per_row: Rows) -> TiledRows:
        return NumpyRows(math, per_row)

    def update(self, terms: Terms, output: Array) -> UpdateCounts:
        return sum_terms(terms, output)


def open_backend(device: int) -> Backend:
    return NumpyBackend()


def describe() -> str:
    return f"NumPy {np.__version__}"
