import numpy as np
import oracle
import pytest
from conformance import samples
from conformance.samples import LAYOUTS, TRANSFORMS, WIDTHS, each_dtype, each_real

each_form = pytest.mark.parametrize(
    "make_labels", [samples.labels, samples.soft_labels], ids=["sparse", "dense"]
)


def check(xent, source, x, labels, **options):
    outputs = ["output"] if options.get("from_probs") else ["output", "backprop"]
    result = xent.loss(source, labels, **dict.fromkeys(outputs, True), **options)
    oracle.assert_loss(result, oracle.loss(x, labels, **options), 1e-13 if x.itemsize == 8 else 1e-5, outputs)
    assert result.output.dtype == (np.float64 if x.itemsize == 8 else np.float32)
    assert options.get("from_probs") or result.backprop.itemsize == x.itemsize
    return result


def weights(shape, seed=0):
    """Some are 0."""
    return np.random.default_rng(seed).integers(0, 6, shape) / 4


@each_form
@each_dtype
def test_masked_and_non_finite_rows_stay_apart(xent, given, dtype, make_labels):
    for shape, axis in LAYOUTS:
        x = samples.spoiled(shape, axis, dtype)
        assert check(xent, given(x, axis), x, make_labels(shape, axis), axis=axis).nonfinite >= 4


def test_awkward_widths(xent, given):
    for width in WIDTHS:
        shape = (19 if width < 1000 else 2, width)
        x = samples.logits(shape)
        check(xent, given(x), x, samples.labels(shape))


@each_form
def test_every_axis(xent, given, make_labels):
    x = samples.logits((5, 3, 17, 4))
    for axis in range(4):
        check(xent, given(x, axis), x, make_labels(x.shape, axis), axis=axis)


@each_form
@each_real
def test_each_option_alone(xent, given, dtype, make_labels):
    for shape, axis in LAYOUTS:
        x, labels = samples.logits(shape, dtype), make_labels(shape, axis)
        source, rows = given(x, axis), samples.row_shape(shape, axis)
        for options in [
            {"class_weights": weights(shape[axis])},
            {"sample_weights": weights(rows), "reduction": "mean"},
            {"label_smoothing": 0.1},
            {"z_loss": 0.01},
            TRANSFORMS[0],
            TRANSFORMS[2],
        ]:
            check(xent, source, x, labels, axis=axis, **options)


@each_form
@each_dtype
def test_all_options_together(xent, given, dtype, make_labels):
    for shape, axis in LAYOUTS:
        x, rows = samples.logits(shape, dtype), samples.row_shape(shape, axis)
        options = {"class_weights": weights(shape[axis]), "sample_weights": weights(rows)}
        options |= {"mask": weights(rows, 1) > 0, "label_smoothing": 0.2, "z_loss": 1e-3, "reduction": "mean"}
        check(xent, given(x, axis), x, make_labels(shape, axis), axis=axis, **options, **TRANSFORMS[3])


@each_real
@pytest.mark.parametrize("one_hot", [False, True], ids=["sparse", "one-hot"])
def test_confident_rows_keep_their_relative_accuracy(xent, given, dtype, one_hot):
    for width in (5, 700):
        x, labels = samples.logits((12, width), dtype, spread=1), np.arange(12) * 67 % width
        x[np.arange(12), labels] += np.linspace(5, 65, 12)
        check(
            xent, given(x), x, np.eye(width)[labels] if one_hot else labels, class_weights=1 + weights(width)
        )


@each_real
def test_long_sums_do_not_drift(xent, given, dtype):
    # Equal terms round the same way each time, and ascending ones move the maximum at each step.
    x = np.stack([np.full(50_257, -0.3), np.linspace(0, 1, 50_257)]).astype(dtype)
    x[0, 0] = 9
    check(xent, given(x), x, np.array([0, 50_256]))


@each_real
def test_hundreds_of_tiles_merge_accurately(xent, chunked, dtype):
    x = np.stack([np.linspace(0, rise, 3200) for rise in (0, 0.01, 30, -30)]).astype(dtype)
    check(xent, chunked(x, (4, 16)), x, np.array([0, 3199, 3199, 0]), label_smoothing=0.1)


@pytest.mark.parametrize("how", ["label", "mask", "weight"])
def test_ignored_rows_are_zero_whatever_they_hold(xent, given, how):
    for shape, axis in LAYOUTS:
        x = samples.spoiled(shape, axis)
        top = oracle.argmax(x, axis=axis)
        kept, labels = top >= 0, top if how == "label" else np.maximum(top, 0)
        options = {
            "label": {"ignore_index": -1},
            "mask": {"mask": kept},
            "weight": {"sample_weights": 1.0 * kept},
        }
        result = check(xent, given(x, axis), x, labels, axis=axis, softcap=9.0, **options[how])
        assert (result.ignored, result.nonfinite) == (4, 0)
        assert not result.output[~kept].any() and not np.moveaxis(result.backprop, axis, -1)[~kept].any()


def test_shift_moves_labels_and_weights(xent, given):
    for shape, axis in [((3, 9, 7), -1), ((3, 7, 9), 1), ((20, 130), -1)]:
        x, rows = samples.logits(shape), samples.row_shape(shape, axis)
        options = {"mask": weights(rows, 1) > 0, "sample_weights": weights(rows), "reduction": "mean"}
        check(xent, given(x, axis), x, samples.labels(shape, axis), axis=axis, shift=True, **options)


def test_labels_of_any_dtype(xent):
    x, labels = samples.logits((21, 2)), np.arange(21) % 3 % 2
    for dtype in ("bool", "uint8", "int16", "uint64", "float16", "float64"):
        check(xent, x, x, labels.astype(dtype))
        check(xent, x, x, np.eye(2, dtype=dtype)[labels])
    check(xent, x, x, labels[:, None])
    check(xent, x, x, samples.soft_labels(x.shape, dtype="bfloat16"))


def test_dense_labels_broadcast(xent, given):
    x = samples.logits((4, 5, 6))
    for shape, axis in [((1, 1, 6), -1), ((4, 1, 6), -1), ((4, 5, 1), 1)]:
        check(xent, given(x, axis), x, samples.soft_labels(shape, axis), axis=axis)


def test_labels_that_miss_a_sum_of_one_get_the_true_derivative(xent, given):
    for shape, axis in LAYOUTS:
        x, labels = samples.logits(shape), samples.soft_labels(shape, axis)
        source = given(x, axis)
        check(xent, source, x, labels * 1.002, axis=axis)
        check(xent, source, x, labels * 3, axis=axis, reduction="mean")


def test_the_summary_needs_no_output(xent, given):
    for shape, axis in LAYOUTS:
        x, labels = np.round(samples.logits(shape, spread=1)), samples.labels(shape, axis)
        labels[0] = x.argmax(axis)[0]
        oracle.assert_loss(
            xent.loss(given(x, axis), labels, axis=axis), oracle.loss(x, labels, axis=axis), outputs=()
        )


def test_the_worst_rows(xent, given):
    for shape, axis in LAYOUTS:
        x, labels = samples.logits(shape), samples.labels(shape, axis)
        expected, worst = (
            oracle.loss(x, labels, axis=axis),
            xent.loss(given(x, axis), labels, axis=axis, worst=3).worst,
        )
        order = np.argsort(-expected.output, axis=None)[:3]
        assert [row["index"] for row in worst] == np.transpose(np.unravel_index(order, labels.shape)).tolist()
        assert [row["label"] for row in worst] == labels.flat[order].tolist()
        assert [row["predicted"] for row in worst] == expected.predicted.flat[order].tolist()
        oracle.assert_close(np.float32([row["loss"] for row in worst]), expected.output.flat[order])


@pytest.mark.parametrize(("weight", "word"), [(1e6, "overflow"), (1e-9, "round")])
def test_a_float16_gradient_warns_of_what_it_cannot_hold(xent, given, weight, word):
    x, labels = samples.logits((9, 131), "float16", spread=1), np.arange(9)
    options = {"sample_weights": np.full(9, weight)}
    if weight < 1:
        options = {"sample_weights": np.float64([1] + [weight] * 8), "reduction": "mean"}
    assert check(xent, given(x), x, labels, reduction="mean").warnings == []
    assert any(word in warning for warning in check(xent, given(x), x, labels, **options).warnings)


def test_no_rows_give_empty_outputs(xent):
    result = xent.loss(np.zeros((0, 5), np.float32), np.zeros(0, int), output=True, backprop=True)
    assert (result.output.shape, result.backprop.shape, result.loss_sum, result.loss_mean) == (
        (0,),
        (0, 5),
        0,
        None,
    )
