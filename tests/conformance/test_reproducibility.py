"""For one input layout, outputs are the same bits whatever the budget, threads or address."""

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set

pytestmark = on_one_instruction_set

SHAPES = pytest.mark.parametrize(
    ("shape", "axis", "chunks"),
    [((30_011, 10), -1, (2000, 4)), ((301, 1031), -1, (30, 900)), ((2, 40, 4001), 1, (1, 16, 500))],
    ids=["short", "wide", "strided"],
)


def outputs(xent, x, other, labels, **options):
    """Each job's result and its arrays."""
    loss = xent.loss(x, labels, output=True, backprop=True, reduction="mean", **options)
    top = xent.softmax(x, output=True, indices=True, top_k=2, **options)
    kl = xent.compare(x, other, output=True, **options)
    return loss, kl, [loss.output, loss.backprop, top.output, top.indices, kl.output]


def assert_same(first, second):
    for a, b in zip(first[2], second[2], strict=True):
        assert a.tobytes() == b.tobytes()
    assert first[0].loss_sum == pytest.approx(second[0].loss_sum, rel=1e-12)
    assert first[1].kl_mean == pytest.approx(second[1].kl_mean, rel=1e-12)


@SHAPES
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_budget_and_threads(xent, backend, chunked, shape, axis, chunks, split):
    x, other = (np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (0, 1))
    inputs = (chunked(x, chunks) if split else x, other, samples.labels(shape, axis))
    roomy = outputs(xent, *inputs, axis=axis, threads=1)
    tight = outputs(xent, *inputs, axis=axis, threads=3, memory="2MiB" if backend.name == "cuda" else "3MiB")
    assert tight[0].blocks > roomy[0].blocks
    assert_same(roomy, tight)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_address_of_the_logits(xent, dtype):
    for shape, axis in samples.LAYOUTS:
        x, other, labels = (
            samples.logits(shape, dtype),
            samples.logits(shape, dtype, 1),
            samples.labels(shape, axis),
        )
        expected = outputs(xent, x, other, labels, axis=axis)
        for offset in (1, 3):
            moved = np.empty(x.size + offset, dtype)[offset:].reshape(shape)
            moved[...] = x
            assert_same(outputs(xent, moved, other, labels, axis=axis), expected)


def test_the_rows_beside_a_row(xent):
    for shape in ((41, 10), (41, 131)):
        x, labels = samples.spoiled(shape), samples.labels(shape)
        together = xent.loss(x, labels, output=True, backprop=True)
        for span in (np.s_[:1], np.s_[5:26], np.s_[40:]):
            alone = xent.loss(x[span], labels[span], output=True, backprop=True)
            oracle.assert_same_bits(alone.output, together.output[span])
            oracle.assert_same_bits(alone.backprop, together.backprop[span])
