"""The compiled core, behind the backend protocol."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from xentcli.backends.cpu.rows import COMPARE, EMIT, FINISH, REDUCE, TYPES, CpuRows, scratch_bytes
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals
from xentcli.dtypes import BYTE, INT32, INT64, Array, is_float
from xentcli.errors import XentError

if TYPE_CHECKING:
    from xentcli.backends.exact_sums import Key
    from xentcli.backends.products.protocol import Factors, Multiplier
    from xentcli.backends.terms import Terms, UpdateCounts

NO_KEY = (None, 0, 1)


class CoreMissingError(XentError):
    """The package was installed without a compiler."""


class CpuBackend(Backend):
    def __init__(self) -> None:
        try:
            self.core = import_module("xentcli.backends.cpu._core")
        except ImportError as error:
            raise CoreMissingError(
                "the compiled core was not built; install a C++ compiler and the Python headers, "
                "then reinstall xent, or use --backend numpy"
            ) from error
        self.usable: tuple[str, ...] = self.core.instruction_sets()
        self.device = os.environ.get("XENT_CPU_PATH") or self.usable[0]
        if self.device not in self.usable:
            raise XentError(
                f"XENT_CPU_PATH is {self.device}, but this processor runs {', '.join(self.usable)}"
            )

    @property
    def build(self) -> int:
        return self.usable.index(self.device)

    def scratch_bytes(self, math: RowMath, rows: int, width: int, tiled: bool) -> int:
        return scratch_bytes(self.core, self.build, math, rows, width, tiled)

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.cpu.products import core_multiplier

        return core_multiplier(self.core, self.build, self.device, factors)

    def tiled(self, math: RowMath, per_row: Rows) -> TiledRows:
        return CpuRows(self.core, self.build, math, per_row)

    def whole(self, math: RowMath, per_row: Rows, tile: Tile) -> Totals:
        return CpuRows(self.core, self.build, math, per_row).run(REDUCE | COMPARE | EMIT | FINISH, tile)

    def sum_by_key(self, keys: Sequence[Key], values: Array | None) -> Array:
        from xentcli.backends.exact_sums import new_table

        arrays = [a if a.dtype in (BYTE, INT32) else a.astype(INT64, copy=False) for a, _ in keys]
        described = [(array, array.itemsize, key.size) for array, key in zip(arrays, keys, strict=True)]
        first, second, *_ = *described, NO_KEY, NO_KEY
        table = new_table(keys, values)
        rows, itemsize = (len(arrays[0]), 0) if values is None else (len(values), values.itemsize)
        self.core.sum_by_key(rows, first, second, (values, itemsize), (table, table.shape[1]))
        return table

    def update(self, terms: Terms, output: Array) -> UpdateCounts:
        """Passes the terms to the core in the order that core/update/binding.h reads."""
        from xentcli.backends.terms import UpdateCounts

        if not is_float(output.dtype):
            from xentcli.backends.numpy.update import sum_terms

            return sum_terms(terms, output)
        formula = (TYPES[terms.real], terms.relative, terms.compensated, terms.last, terms.divisor)
        weighted = list(zip(map(_typed, terms.values), terms.split_weights(), strict=True))
        arrays = (len(terms.values[0]), weighted, _typed(terms.base), terms.earlier, _typed(output))
        return UpdateCounts(*self.core.update(self.build, (*formula, *arrays)))


def _typed(array: Array | None) -> tuple[Array | None, int]:
    return array, 0 if array is None else TYPES[array.dtype]


def open_backend(device: int) -> Backend:
    return CpuBackend()


def describe() -> str:
    backend = CpuBackend()
    return f"{backend.device} (this processor runs {', '.join(backend.usable)})"
