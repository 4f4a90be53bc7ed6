"""The compiled core, behind the backend protocol."""

import os
from importlib import import_module
from typing import Any

import numpy as np

from xentcli.backends.cpu.update import sum_terms
from xentcli.backends.products.protocol import Factors, Multiplier
from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, TiledRows, Totals, sum_tolerance
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.dtypes import BFLOAT16, BYTE, FLOAT16, FLOAT32, FLOAT64, Array
from xentcli.errors import XentError

# The enumerations of core/calls.h.
TYPES = {FLOAT16: 0, BFLOAT16: 1, FLOAT32: 2, FLOAT64: 3}
ROW_OPS = {"none": 0, "sparse": 1, "dense": 1, "reference": 2}
REDUCE, EMIT, FINISH = 1, 2, 4

NO_TILE = (0, 0, None, 0, None, 0, None, 0)


class CoreMissingError(XentError):
    """The package was installed without a compiler."""


def _typed(array: Array | None) -> tuple[Array | None, int]:
    return array, 0 if array is None else TYPES[array.dtype]


def _math(m: RowMath) -> tuple[Any, ...]:
    constants = (m.temperature, m.softcap, m.smoothing, m.z_loss, m.gradient_scale, m.class_weights)
    return (ROW_OPS[m.target], TYPES[m.real], m.strided, m.log, m.from_probs, m.classes, *constants)


def _rows(m: RowMath, r: Rows) -> tuple[Any, ...]:
    top = (0 if r.top_logits is None else r.top_logits.shape[1], r.top_logits, r.top_indices)
    classes = ("reference_predicted", "predicted")[:: 1 if m.target == "reference" else -1]
    return (r.outer, r.inner, r.labels, r.weights, *map(r.columns.get, ("value", *classes)), *top)


def _tile(m: RowMath, t: Tile) -> tuple[Any, ...]:
    if m.target == "reference":
        t = t._replace(logits=t.other, other=t.logits)
    return (t.start, t.logits.shape[1], *_typed(t.logits), *_typed(t.other), *_typed(t.output))


def _totals(m: RowMath, sums: tuple[float, ...]) -> Totals:
    t = Totals(*sums)
    return (
        t._replace(nll_sum=t.reference_nll_sum, reference_nll_sum=t.nll_sum) if m.target == "reference" else t
    )


class _CpuRows(TiledRows):
    def __init__(self, backend: "CpuBackend", math: RowMath, rows: Rows) -> None:
        self.backend, self.math, self.rows = backend, _math(math), _rows(math, rows)
        nbytes, _ = backend.core.sizes(
            backend.build, self.math, rows.outer * rows.inner, 0, 0, rows.labels is None
        )
        self.state = np.empty(nbytes, BYTE)
        self.given, self.tolerance = math, 0.0
        self.emitted = Totals()

    def _step(self, step: int, tile: tuple[Any, ...]) -> Totals:
        core, build = self.backend.core, self.backend.build
        return _totals(
            self.given, core.rows(build, step, self.math, self.rows, tile, self.tolerance, self.state)
        )

    def reduce(self, tile: Tile) -> None:
        self.tolerance = sum_tolerance(tile.other)
        self._step(REDUCE, _tile(self.given, tile))

    def emit(self, tile: Tile) -> None:
        self.emitted = self.emitted.plus(self._step(EMIT, _tile(self.given, tile)))

    def finish(self) -> Totals:
        return self.emitted.plus(self._step(FINISH, NO_TILE))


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
        # Either form of labels may need the more state.
        sizes = (self.core.sizes(self.build, _math(math), rows, width, 0, dense) for dense in (False, True))
        return max(int(staging + tiled * state) for state, staging in sizes)

    def multiplier(self, factors: Factors) -> Multiplier:
        from xentcli.backends.products.host import HostMultiplier, bfloat16_library

        return HostMultiplier(factors, factors.real, onednn=bfloat16_library(factors))

    def tiled(self, math: RowMath, rows: Rows) -> TiledRows:
        return _CpuRows(self, math, rows)

    def whole(self, math: RowMath, rows: Rows, tile: Tile) -> Totals:
        arguments = (_math(math), _rows(math, rows), _tile(math, tile), sum_tolerance(tile.other), None)
        return _totals(math, self.core.rows(self.build, REDUCE | EMIT | FINISH, *arguments))

    def update(self, terms: Terms, output: Array) -> UpdateCounts:
        return sum_terms(self.core, self.build, terms, output)


def open_backend(device: int) -> Backend:
    return CpuBackend()


def describe() -> str:
    backend = CpuBackend()
    return f"{backend.device} (this processor runs {', '.join(backend.usable)})"
