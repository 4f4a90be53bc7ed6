"""Logits from hidden states. Most factors here are multiples of 1/8, so their products are exact in
float32, and the results must meet the bounds of stored logits.
"""

import re

import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import on_one_instruction_set

import xentcli
from xentcli.backends import open_backend

# More classes than one tile has on a CPU, with a last tile of odd width.
CLASSES, FEATURES = 1101, 19
DTYPES = [
    ("float32", "float32"),
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("float32", "bfloat16"),
    ("float16", "bfloat16"),
    ("bfloat16", "float32"),
    ("float64", "float16"),
]

pytestmark = on_one_instruction_set


def eighths(shape, dtype="float32", seed=0):
    return oracle.stored(np.random.default_rng([seed, *shape]).integers(-12, 13, shape) / 8, dtype)


def product(hidden, head, bias=0.0):
    hidden, head, bias = (oracle.exact(array).astype(np.float64) for array in (hidden, head, bias))
    return hidden @ head.T + bias


def assert_gradient(actual, hidden, head, of_logits, scale):
    """Within 1e-4 of each row's largest sum of terms, and a unit in the last place of 16 bits."""
    assert (actual.dtype.kind, actual.itemsize) == (hidden.dtype.kind, hidden.itemsize)
    weights = oracle.exact(head)
    largest = (np.abs(scale) @ np.abs(weights)).max(axis=-1, keepdims=True)
    oracle.assert_close(actual, of_logits @ weights, largest, slack=10)


def check_loss(xent, hidden, head, labels, bias=None, **options):
    result = xent.loss(hidden, labels, head=head, head_bias=bias, output=True, backprop=True, **options)
    expected = oracle.loss(product(hidden, head, 0 if bias is None else bias), labels, **options)
    assert_gradient(result.backprop, hidden, head, expected.backprop, expected.backprop_scale)
    oracle.assert_close(result.output, expected.output, expected.output_scale)
    assert result.loss_mean == pytest.approx(float(expected.loss_mean), rel=1e-5)
    assert (result.classes, result.ignored) == (len(head), expected.ignored)
    return result


@pytest.mark.parametrize(("hidden_dtype", "head_dtype"), DTYPES)
def test_loss_and_gradient_in_any_dtypes(xent, hidden_dtype, head_dtype):
    hidden, head = eighths((2, 9, FEATURES), hidden_dtype), eighths((CLASSES, FEATURES), head_dtype)
    labels, bias = samples.labels((2, 9, CLASSES)), eighths((CLASSES,), head_dtype)
    result = check_loss(xent, hidden, head, labels, bias)
    assert result.output.dtype == ("float64" if hidden_dtype == "float64" else "float32")


@pytest.mark.parametrize(("hidden_dtype", "head_dtype"), DTYPES)
def test_products_are_summed_in_float32_or_better(xent, backend, hidden_dtype, head_dtype):
    """Terms of one sign, so that a rounding to 16 bits or TF32 could not cancel out."""
    random = np.random.default_rng(1)
    hidden = oracle.stored(random.random((5, 4500)), hidden_dtype)
    head = oracle.stored(random.random((3, 4500)) * [[1], [0], [0.5]], head_dtype)
    logits = product(hidden, head)
    losses = xent.loss(hidden, np.ones(5, int), head=head, output=True).output
    on_tensor_cores = backend.name == "cuda" and head.itemsize == 2 and hidden_dtype != "float64"
    slack = 1 + on_tensor_cores * 4e-8 * 4096 / 1e-5
    oracle.assert_close(losses, oracle.loss(logits, np.ones(5, int)).output, slack=slack)


@pytest.mark.parametrize(
    "options",
    [
        {"shift": True, "mask": np.arange(18).reshape(2, 9) % 5 > 0, "reduction": "mean"},
        {"label_smoothing": 0.1, "z_loss": 1e-3, "class_weights": np.linspace(0.5, 2, CLASSES)},
        {"softcap": 5.0, "temperature": 2.0, "sample_weights": np.arange(18.0).reshape(2, 9) % 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_the_loss(xent, options):
    hidden, head = eighths((2, 9, FEATURES)), eighths((CLASSES, FEATURES))
    check_loss(xent, hidden, head, samples.labels((2, 9, CLASSES)), **options)


@pytest.mark.parametrize(("rows", "classes"), [((), 2), ((1,), 64), ((7,), CLASSES), ((1100,), 5)])
def test_dense_labels_and_awkward_shapes(xent, rows, classes):
    labels = samples.soft_labels((*rows, classes))
    check_loss(xent, eighths((*rows, 3)), eighths((classes, 3)), labels)


def test_a_confident_row_keeps_its_tiny_gradient(xent):
    head = eighths((CLASSES, 64), "bfloat16")
    labels = np.array([0, 700, CLASSES - 1])
    result = check_loss(xent, oracle.exact(head)[labels].astype(np.float32), head, labels)
    assert 0 < np.abs(result.backprop).max() < 1e-5


def test_ignored_rows_are_not_multiplied(xent):
    hidden, head, labels = eighths((9, FEATURES)), eighths((CLASSES, FEATURES)), np.arange(9)
    labels[::2], spoiled = -100, hidden.copy()
    spoiled[::2] = np.nan
    result, clean = (xent.loss(h, labels, head=head, output=True, backprop=True) for h in (spoiled, hidden))
    assert (result.nonfinite, result.warnings) == (0, [])
    oracle.assert_same_bits(result.backprop, clean.backprop)
    assert not result.backprop[::2].any()
    nothing = xent.loss(spoiled, np.full(9, -100), head=head, backprop=True)
    assert (nothing.ignored, nothing.backprop.any()) == (9, False)


def test_a_row_of_nan_spoils_no_other(xent):
    hidden, head = eighths((4, FEATURES), "bfloat16"), eighths((CLASSES, FEATURES), "bfloat16")
    hidden[2, 3] = oracle.stored([np.nan], "bfloat16")[0]
    result = xent.loss(hidden, np.arange(4), head=head, output=True, backprop=True)
    expected = oracle.loss(product(hidden, head), np.arange(4))
    oracle.assert_close(result.output, expected.output, expected.output_scale)
    assert_gradient(result.backprop, hidden, head, expected.backprop, expected.backprop_scale)
    assert result.nonfinite == 1


def test_subnormal_bfloat16_values_count(xent):
    hidden = oracle.stored([[2.0**-127, 0], [0, 2.0**127]], "bfloat16")
    head = oracle.stored([[2.0**127, 2.0**-128], [0, 0], [0, 0]], "bfloat16")
    losses = xent.loss(hidden, [0, 0], head=head, output=True).output
    oracle.assert_close(losses, oracle.loss([[1, 0, 0], [0.5, 0, 0]], [0, 0]).output)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_and_top_k_with_a_transposed_head(xent, dtype):
    hidden, head = eighths((2, 3, FEATURES), dtype), eighths((CLASSES, FEATURES), dtype)
    logits, transposed = product(hidden, head), head.T.copy()
    result = xent.softmax(hidden, head=transposed, output=True, indices=True)
    assert result.output.itemsize == hidden.itemsize
    oracle.assert_close(result.output, oracle.softmax(logits))
    np.testing.assert_array_equal(result.indices, oracle.argmax(logits))
    top = xent.softmax(hidden, head=transposed, top_k=7, log=True, output=True, indices=True)
    values, classes = oracle.top_k(logits, 7, log=True)
    oracle.assert_close(top.output, values)
    np.testing.assert_array_equal(top.indices, classes)
    labels = samples.labels(logits.shape)
    expected, gradient = (
        oracle.loss(logits, labels),
        xent.loss(hidden, labels, head=transposed, backprop=True),
    )
    assert_gradient(gradient.backprop, hidden, head, expected.backprop, expected.backprop_scale)


def test_the_first_classes_of_a_padded_head(xent):
    hidden, head, bias = eighths((5, FEATURES)), eighths((CLASSES, FEATURES)), eighths((CLASSES,))
    result = xent.softmax(hidden, head=head, head_bias=bias, classes=1030, output=True)
    oracle.assert_close(result.output, oracle.softmax(product(hidden, head, bias)[:, :1030]))


def test_compare_with_one_head_or_two(xent, chunked):
    first, second = eighths((2, 6, FEATURES)), eighths((2, 6, FEATURES), seed=1)
    narrow, head = eighths((2, 6, 7), "float16"), eighths((CLASSES, FEATURES))
    narrow_head, reference = eighths((CLASSES, 7), "bfloat16"), product(first, head).astype(np.float32)
    options = {"labels": samples.labels(reference.shape), "shift": True}
    for given, heads, candidate in [
        ((first, second), {"head": head}, product(second, head)),
        (
            (first, narrow),
            {"reference_head": head, "candidate_head": narrow_head},
            product(narrow, narrow_head),
        ),
        ((chunked(reference, (1, 4, 500)), second), {"candidate_head": head}, product(second, head)),
        ((first, reference[::-1]), {"reference_head": head}, reference[::-1]),
    ]:
        result = xent.compare(*given, output=True, **heads, **options)
        oracle.assert_compare(result, oracle.compare(reference, candidate, **options))
        assert result.heads == {option: option for option in heads}
    assert xent.compare(first, first, head=head).kl_max == 0


def test_the_gradient_of_the_kl_reaches_the_candidate_s_hidden_states(xent):
    teacher, teacher_head = eighths((6, FEATURES)), eighths((CLASSES, FEATURES))
    student, head = eighths((6, 7)), eighths((CLASSES, 7))
    result = xent.compare(teacher, student, reference_head=teacher_head, candidate_head=head, backprop=True)
    p, q = oracle.softmax(product(teacher, teacher_head)), oracle.softmax(product(student, head))
    assert_gradient(result.backprop, student, head, q - p, np.maximum(p, q))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_s_bits_depend_on_no_budget_and_no_other_row(xent, backend, chunked, dtype):
    hidden, head = samples.logits((3, 100, 40), dtype, spread=1), samples.logits((1040, 40), dtype, spread=1)
    labels, mask = samples.labels((3, 100, 1040)), np.random.default_rng(2).random((3, 100)) < 0.4

    def outputs(source, **options):
        result = xent.loss(source, labels, head=head, output=True, backprop=True, **options)
        return result.blocks, result.output, result.backprop

    blocks, *expected = outputs(hidden, threads=1)
    stored = chunked(hidden, (2, 25, 16))
    with pytest.raises(xentcli.XentError, match="too small") as refusal:
        outputs(stored, memory="1KiB")
    cut_blocks, *cut = outputs(stored, memory=re.search(r"use memory='(\w+)'", str(refusal.value))[1])
    assert cut_blocks > blocks
    for masked, again, wanted in zip(outputs(hidden, mask=mask)[1:], cut, expected, strict=True):
        for actual, same in ((again, wanted), (masked[mask], wanted[mask])):
            if backend.name == "cuda":  # cuBLAS may sum otherwise in a product of another shape
                oracle.assert_close(actual, oracle.exact(same), np.abs(oracle.exact(same)).max())
            else:
                oracle.assert_same_bits(actual, same)


def test_arrays_on_the_device_give_the_same_bits(xent, backend):
    if backend.name not in ("sycl", "cuda"):
        pytest.skip("the host has no arrays of its own kind")
    hidden, head = samples.logits((64, 40), "bfloat16", spread=1), samples.logits((1040, 40), "bfloat16")
    place, labels = open_backend(backend.name, 0).place, samples.labels((64, 1040))
    for given in (labels, np.abs(labels)):
        expected = xent.loss(hidden, given, head=head, output=True, backprop=True)
        gradient, losses = place(np.empty_like(hidden)), place(np.empty(64, np.float32))
        xent.loss(place(hidden), place(given), head=place(head), output=losses, backprop=gradient)
        oracle.assert_same_bits(losses, expected.output)
        oracle.assert_same_bits(gradient, expected.backprop)
