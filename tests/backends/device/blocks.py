"""Blocks for the device tests, and their results through the backend protocol."""

from typing import NamedTuple

import numpy as np

from xentcli.backends.protocol import Backend, RowMath, Rows, Tile, Totals
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT32, FLOAT64, INT32, Array, DType, narrow, widen

TARGETS = {"softmax": "none", "loss": "sparse", "compare": "reference"}


class Block(NamedTuple):
    math: RowMath
    logits: Array
    other: Array | None = None
    labels: Array | None = None  # `(outer, inner)`
    weights: Array | None = None

    def part(self, outer: slice, inner: slice = slice(None)) -> "Block":
        return Block(self.math, *(a if a is None else a[outer, ..., inner].copy() for a in self[1:]))


class Results(NamedTuple):
    output: Array | None
    values: Array | None
    predicted: Array
    totals: Totals


def random_block(op: str, shape: tuple[int, int, int], dtype: DType = FLOAT32, **options: object) -> Block:
    random = np.random.default_rng(shape)
    outer, classes, inner = shape
    logits = 3 * random.standard_normal(shape)
    math = RowMath(
        TARGETS[op],
        classes,
        FLOAT64 if dtype == FLOAT64 else FLOAT32,
        strided=inner > 1,
        ignore_index=-1,
        **options,
    )
    other = narrow(logits + random.standard_normal(shape), dtype) if op == "compare" else None
    labels = None if op == "softmax" else random.integers(-1, classes, (outer, inner))
    return Block(math, narrow(logits, dtype), other, labels)


def run(backend: Backend, block: Block, tile_width: int = 0, place=lambda array: array) -> Results:
    """`place` puts each array where the backend is to find it."""
    math = block.math
    outer, classes, inner = block.logits.shape

    def placed(array, span=...):
        return None if array is None else place(np.ascontiguousarray(array[span]))

    rows = Rows(
        outer, inner, *(None if a is None else place(a.ravel()) for a in (block.labels, block.weights))
    )
    if math.target != "none":
        rows.columns["value"] = place(np.zeros(outer * inner, math.real))
    rows.columns["predicted"] = place(np.zeros(outer * inner, INT32))
    blank = None if math.target == "reference" else np.zeros_like(block.logits)
    width = tile_width or classes
    tiles = [
        Tile(start, *(placed(a, np.s_[:, start : start + width]) for a in (block.logits, block.other, blank)))
        for start in range(0, classes, width)
    ]
    if tile_width:
        state = backend.tiled(math, rows)
        for step in (state.reduce, state.emit):
            for tile in tiles:
                step(tile)
        totals = state.finish()
    else:
        totals = backend.whole(math, rows, tiles[0])
    output = None if blank is None else np.concatenate([to_host(tile.output) for tile in tiles], axis=1)
    predicted = to_host(rows.columns["predicted"])
    if block.weights is not None:
        predicted = np.where(block.weights.ravel() == 0, -1, predicted)
    if block.labels is not None:
        predicted = np.where(block.labels.ravel() < 0, -1, predicted)
    return Results(output, to_host(rows.columns.get("value")), predicted, totals)


def assert_same_bits(actual: Results, expected: Results) -> None:
    for name in ("output", "values", "predicted"):
        if getattr(expected, name) is not None:
            np.testing.assert_array_equal(
                *(getattr(r, name).view(np.uint8) for r in (actual, expected)), name
            )
    np.testing.assert_allclose(actual.totals, expected.totals, rtol=1e-12)


def assert_close(actual: Results, expected: Results) -> None:
    if expected.output is not None:
        tolerance = 2**-7 if expected.output.itemsize == 2 else 1e-5
        np.testing.assert_allclose(widen(actual.output, FLOAT64), widen(expected.output, FLOAT64), tolerance)
    if expected.values is not None:
        np.testing.assert_allclose(actual.values, expected.values, rtol=1e-5)
    np.testing.assert_array_equal(actual.predicted, expected.predicted)
    np.testing.assert_allclose(actual.totals, expected.totals, rtol=1e-5)
