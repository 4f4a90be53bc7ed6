import numpy as np
import oracle
from conformance import samples
from conformance.samples import LAYOUTS, each_dtype, on_one_instruction_set

pytestmark = on_one_instruction_set


def check(xent, source, x, k, axis=-1, log=False, **transform):
    result = xent.softmax(source, output=True, indices=True, top_k=k, axis=axis, log=log, **transform)
    values, indices = oracle.top_k(x, k, axis=axis, log=log, **transform)
    oracle.assert_same_bits(result.indices, indices.astype(np.int32))
    assert result.output.itemsize == x.itemsize
    oracle.assert_close(result.output, values, slack=oracle.slack(x, axis=axis, **transform))


@each_dtype
def test_masked_and_non_finite_rows(xent, given, dtype):
    for shape, axis in LAYOUTS:
        x = samples.spoiled(shape, axis, dtype)
        check(xent, given(x, axis), x, 4, axis)


def test_ties_go_to_the_lower_class_for_any_k(xent, given):
    for shape, axis in LAYOUTS:
        x = np.round(samples.logits(shape, spread=1))
        source = given(x, axis)
        for k in (1, shape[axis] // 2, shape[axis]):
            check(xent, source, x, k, axis)


def test_wide_rows_in_any_order(xent, given):
    x = samples.logits((5, 3001))
    x[1], x[2], x[3], x[4, ::64] = np.sort(x[1]), np.sort(x[2])[::-1], 1, 20 + x[4, ::64]
    source = given(x)
    for k in (20, 64, 200):
        check(xent, source, x, k)


def test_options(xent, given):
    for shape, axis in LAYOUTS:
        x, p = samples.logits(shape), samples.soft_labels(shape, axis)
        check(xent, given(x, axis), x, 3, axis, log=True, temperature=2.0, softcap=1.0)
        check(xent, given(p, axis), p, 5, axis, from_probs=True)
