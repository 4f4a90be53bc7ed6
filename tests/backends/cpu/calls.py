"""Row operations through the backend protocol, on `(outer, classes, inner)` blocks."""

from types import SimpleNamespace

import numpy as np
import oracle

from xentcli.backends.protocol import RowMath, Rows, Tile

DTYPES = list(oracle.FLOATS)
# Below, at and above every vector width, and the width from which rows run along the lanes.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 530]
GUARD_BYTES, GUARD = 256, 0xA5


def random_logits(shape, dtype="float32", seed=0, spread=4):
    return oracle.stored(spread * np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def random_labels(shape):
    """Some are ignored."""
    outer, classes, inner = shape
    labels = np.random.default_rng(shape).integers(-1, classes, (outer, inner))
    return np.where(labels < 0, -100, labels)


class Guarded:
    """Makes outputs between bytes that no kernel may touch."""

    def __init__(self):
        self.buffers = []

    def empty(self, shape, dtype):
        self.buffers.append(np.full(np.prod(shape) * np.dtype(dtype).itemsize + 2 * GUARD_BYTES, GUARD, "u1"))
        return self.buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape)

    def assert_intact(self):
        for buffer in self.buffers:
            assert (buffer[:GUARD_BYTES] == GUARD).all() and (buffer[-GUARD_BYTES:] == GUARD).all()


def run(backend, op, logits, other=None, labels=None, weights=None, **options):
    """Options are RowMath's, or `tile` and `emit_tile` (widths), `top_k`, `emit` and the output's `dtype`."""
    outer, classes, inner = logits.shape
    tile, top_k = options.pop("tile", 0), options.pop("top_k", 0)
    emit_tile, dtype = (
        options.pop("emit_tile", tile),
        oracle.FLOATS.get(options.pop("dtype", ""), logits.dtype),
    )
    emits = options.pop("emit", True) and op != "compare"
    real = np.dtype("float64" if 8 in (logits.itemsize, dtype.itemsize) else "float32")
    if "class_weights" in options:
        options["class_weights"] = options["class_weights"].astype(real)
    target = {"softmax": "none", "compare": "reference"}.get(op, "dense" if labels is None else "sparse")
    if op == "compare":
        logits, other = other, logits
    math = RowMath(target, classes, real, ignore_index=-100, **{"strided": inner > 1} | options)
    memory = Guarded()
    rows = Rows(outer, inner, *(a if a is None else a.ravel() for a in (labels, weights)))
    rows.columns = {
        "value": memory.empty(outer * inner, real),
        "predicted": memory.empty(outer * inner, "int32"),
    }
    if top_k:
        rows.top_logits = memory.empty((outer, top_k, inner), real)
        rows.top_indices = memory.empty((outer, top_k, inner), "int32")

    def cut(width, with_output):
        for start in range(0, classes, width or classes):
            x, y = (
                a if a is None else np.ascontiguousarray(a[:, start:][:, : width or None])
                for a in (logits, other)
            )
            yield Tile(start, x, y, memory.empty(x.shape, dtype) if with_output else None)

    if top_k:
        emitted = [Tile(0, rows.top_logits, None, memory.empty(rows.top_logits.shape, dtype))]
    else:
        emitted = list(cut(emit_tile, emits))
    if tile or top_k:
        state = backend.tiled(math, rows)
        for each in cut(tile, False):
            state.reduce(each)
        for each in emitted if emits or op == "compare" else []:
            state.emit(each)
        totals = state.finish()
    else:
        totals = backend.whole(math, rows, emitted[0])
    memory.assert_intact()
    return SimpleNamespace(
        output=np.concatenate([each.output for each in emitted], axis=1) if emits else None,
        values=rows.columns["value"].reshape(outer, inner),
        predicted=rows.columns["predicted"].reshape(outer, inner),
        top_indices=rows.top_indices,
        totals=totals,
    )
