"""Small calls through every kernel and memory path, to be run under compute-sanitizer."""

import itertools
import logging
import sys

import ml_dtypes
import numpy as np

import xentcli

# The classes are on axis 1.
SHAPES = [(131, 10), (9, 255), (5, 1031), (2, 50_257), (2, 262_147), (2, 70, 37)]
DTYPES = (ml_dtypes.bfloat16, np.float64)


def main(backend: str) -> None:
    place = np.asarray
    if backend == "cuda":
        import cupy

        # Each array in an allocation of its exact size, where the sanitizer sees any overrun.
        cupy.cuda.set_allocator(None)
        place = cupy.asarray

    logging.getLogger("xentcli").setLevel(logging.ERROR)
    random, common = np.random.default_rng(0), {"backend": backend, "output": True}
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        logits, other = (place(random.normal(size=shape).astype(dtype)) for _ in range(2))
        labels = place(random.integers(shape[1], size=(shape[0], *shape[2:])))
        xentcli.softmax(logits[:, 1:], axis=1, **common)
        for k in (5, min(shape[1], 300)):
            xentcli.softmax(logits, axis=1, top_k=k, indices=True, **common)
        xentcli.loss(logits, labels, axis=1, backprop=True, per_class=shape[1] < 2000, **common)
        xentcli.loss(logits, other, axis=1, backprop=True, softcap=9, label_smoothing=0.1, **common)
        xentcli.compare(logits, other, axis=1, labels=labels, backprop=True, **common)
        xentcli.update(logits, other, op="lerp", scale=0.5, **common)
    for dtype in (*DTYPES, np.float32):
        hidden = place(random.normal(size=(37, 19)).astype(dtype))
        head, bias = (place(random.normal(size=shape).astype(DTYPES[0])) for shape in [(4999, 19), 4999])
        labels = place(np.where(np.arange(37) % 3, 7, -100))
        xentcli.loss(hidden, labels, head=head, head_bias=bias, backprop=True, **common)
    integers = place(np.arange(20_011, dtype=np.int16))
    xentcli.update(integers, integers, op="add", **common)
    print("All cases ran.")


if __name__ == "__main__":
    main(sys.argv[1])
