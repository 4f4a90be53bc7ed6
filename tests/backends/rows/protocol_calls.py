"""Takes `(rows, classes)` arrays through the backend protocol, in each of the ways that a job may."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import oracle

from xentcli.backends import schema
from xentcli.backends.protocol import RowMath, Rows, Tile, compares_again, least_real, needs_emit


class Cut(NamedTuple):
    """How a block is laid out: its classes, in how many tiles, and whether they lie on an inner axis."""

    classes: int
    tiles: int = 1
    strided: bool = False


ROWS = 21
# Short and wide rows, whole and in tiles, with and without a partial vector at the end.
CUTS = [Cut(10), Cut(7, 7), Cut(40, 3, True), Cut(256), Cut(1031), Cut(1031, 4)]


def random_logits(cut, seed=0, dtype="float32"):
    """Rows from flat to very confident, with ties, masked classes and three that are not finite."""
    random = np.random.default_rng([seed, *cut])
    x = random.standard_normal((ROWS, cut.classes)) * np.geomspace(1e-2, 30, ROWS)[:, None]
    x[8] = np.round(x[8] * 4)
    x[9] = np.sort(x[9] * 20)
    x[10, : cut.classes // 2], x[11, 1::2], x[12, 1:] = -np.inf, -np.inf, -np.inf
    x[13, -1], x[14, 0], x[15] = np.nan, np.inf, -np.inf
    return oracle.stored(x, dtype)


def random_labels(x):
    """A third of them are the argmax, and one is ignored."""
    labels = np.random.default_rng(x.shape).integers(0, x.shape[1], len(x))
    labels[::3] = np.nan_to_num(oracle.exact(x[::3]), nan=0).argmax(axis=1)
    labels[1] = -100
    return labels


def run(kernels, cut, target, logits, other=None, *, columns=(), output=None, given=None, **options):
    """`columns` are names, or a dict of dtypes; `output` is a dtype; `given` has fields of Rows."""
    outer, inner = (1, len(logits)) if cut.strided else (len(logits), 1)
    math = RowMath(target, cut.classes, None, strided=cut.strided, **{"ignore_index": -100} | options)
    math = math._replace(real=least_real(math, logits.dtype))
    rows = Rows(outer, inner, **given or {})
    for name in columns:
        default = math.real if schema.COLUMNS[name].dtype == "real" else "int32"
        rows.columns[name] = np.full(len(logits), 77, columns[name] if isinstance(columns, dict) else default)

    def block(array, span):
        if array is None:
            return None
        return np.ascontiguousarray(array[:, span].T[None] if cut.strided else array[:, span, None])

    width = -(-cut.classes // cut.tiles)
    blank = None if output is None else np.full(logits.shape, 77, output)
    tiles = [
        Tile(start, *(block(array, slice(start, start + width)) for array in (logits, other, blank)))
        for start in range(0, cut.classes, width)
    ]
    if len(tiles) == 1:
        totals = kernels.whole(math, rows, tiles[0])
    else:
        state = kernels.tiled(math, rows)
        for tile in tiles:
            state.reduce(tile._replace(output=None))
        for tile in tiles * compares_again(math):
            state.compare(tile._replace(output=None))
        for tile in tiles * needs_emit(columns, output is not None):
            state.emit(tile)
        totals = state.finish()
    found = SimpleNamespace(totals=totals, **rows.columns)
    if output is not None:
        joined = np.concatenate([tile.output for tile in tiles], axis=1)
        found.output = joined[0].T if cut.strided else joined[..., 0]
    return found
