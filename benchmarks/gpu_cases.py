"""Small calls through every kernel and memory path, for gpu.py to run under compute-sanitizer."""

import itertools
import sys

import numpy as np
from backends.device.blocks import random_block, run

from xentcli.backends import open_backend
from xentcli.backends.protocol import Rows, Tile
from xentcli.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, Array, narrow

SHAPES = [(131, 1, 1), (131, 10, 1), (9, 255, 1), (5, 1031, 1), (2, 50_257, 1), (2, 262_147, 1), (2, 70, 37)]


def main(name: str) -> None:
    backend = open_backend(name)
    if name == "cuda":
        import cupy

        # Each array in an allocation of its exact size, where the sanitizer sees any overrun.
        cupy.cuda.set_allocator(None)

    def place(array: Array) -> Array:
        if name != "cuda":
            return array
        return cupy.ndarray(array.shape, array.dtype, cupy.asarray(array.reshape(-1).view(np.uint8)).data)

    for op, dtype, shape in itertools.product(("softmax", "loss", "compare"), FLOATS.values(), SHAPES):
        block = random_block(op, shape, dtype)
        run(backend, block, place=place)
        run(backend, block, tile_width=shape[1] // 2 + 1)
        if op == "loss":
            math = block.math._replace(
                softcap=9, smoothing=0.1, class_weights=np.ones(shape[1], block.math.real)
            )
            run(
                backend,
                block._replace(math=math._replace(target="dense"), other=block.logits, labels=None),
                place=place,
            )
        elif op == "softmax" and shape[1] >= 10:
            top = (shape[0], 5, shape[2])
            rows = Rows(shape[0], shape[2])
            rows.top_logits, rows.top_indices = (
                place(np.zeros(top, block.math.real)),
                place(np.zeros(top, INT32)),
            )
            state = backend.tiled(block.math, rows)
            state.reduce(Tile(0, place(block.logits)))
            state.finish()
    for dtype, length in itertools.product(FLOATS.values(), (1, 20_011)):
        params, update = (place(narrow(np.arange(float(length)), dtype)) for _ in range(2))
        backend.update("lerp", 0.5, FLOAT64 if dtype == FLOAT64 else FLOAT32, params, update, params)
    integers = place(np.arange(20_011, dtype=np.int16))
    backend.update("add", 1, FLOAT32, integers, integers, integers)
    print("all cases ran")


if __name__ == "__main__":
    main(sys.argv[1])
