"""A row's bits depend neither on its block nor on how its outputs are cut."""

import numpy as np
import oracle
import pytest
from backends.cpu.calls import random_labels, random_logits, run

each_op = pytest.mark.parametrize("op", ["softmax", "loss", "compare"])


def arguments(op, shape, dtype):
    other = random_logits(shape, dtype, seed=1) if op == "compare" else None
    return random_logits(shape, dtype), other, None if op == "softmax" else random_labels(shape)


def assert_same_rows(part, whole, span):
    oracle.assert_same_bits(part.values, whole.values[span])
    if whole.output is not None:
        oracle.assert_same_bits(part.output, whole.output[span])


@each_op
@pytest.mark.parametrize("tile", [0, 2, 130])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rows_alone_and_together(core, op, dtype, tile):
    for width in (3, 10, 33, 141):
        arrays = arguments(op, (41, width, 1), dtype)
        together = run(core, op, *arrays, tile=tile)
        for span in (np.s_[:1], np.s_[3:24], np.s_[40:]):
            alone = run(core, op, *(a if a is None else a[span] for a in arrays), tile=tile)
            assert_same_rows(alone, together, span)


@each_op
def test_strided_rows_in_narrower_blocks(core, op):
    arrays = arguments(op, (19, 150, 21), "float32")
    together = run(core, op, *arrays)
    for span in (np.s_[..., :1], np.s_[..., 2:5], np.s_[..., 4:]):
        alone = run(core, op, *(a if a is None else a[span].copy() for a in arrays), strided=True)
        assert_same_rows(alone, together, span)


@pytest.mark.parametrize("op", ["softmax", "loss"])
def test_emitted_tiles_may_be_cut_anywhere(core, op):
    arrays = arguments(op, (19, 300, 1), "float32")
    expected = run(core, op, *arrays, tile=150)
    for width in (7, 129, 300):
        assert_same_rows(run(core, op, *arrays, tile=150, emit_tile=width), expected, ...)


@pytest.mark.parametrize("width", [10, 1031])
def test_the_loss_is_the_same_with_and_without_its_gradient(core, width):
    arrays = arguments("loss", (40, width, 1), "float32")
    oracle.assert_same_bits(run(core, "loss", *arrays, emit=False).values, run(core, "loss", *arrays).values)


@each_op
def test_one_tile_and_a_fused_call(core, op):
    for shape in ((19, 10, 1), (19, 1031, 1), (2, 4, 35)):
        arrays = arguments(op, shape, "float32")
        assert_same_rows(run(core, op, *arrays, tile=shape[1]), run(core, op, *arrays), ...)


@each_op
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_read_only_inputs_at_odd_addresses(core, op, dtype):
    def moved(array):
        return np.frombuffer(b"?" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    for shape in ((19, 10, 1), (19, 1031, 1), (2, 4, 35), (7, 4, 3)):
        arrays = arguments(op, shape, dtype)
        found = run(core, op, *(a if a is None else moved(a) for a in arrays))
        assert_same_rows(found, run(core, op, *arrays), ...)
