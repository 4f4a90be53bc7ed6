"""Inputs that would give a wrong number in silence are refused; ordinary ones that look like them are not."""

import os
import re
from functools import partial

import numpy as np
import oracle
import pytest
import zarr

import xentcli
from xentcli import compare, loss, softmax

random = np.random.default_rng(0)
X, Y = random.normal(size=(8, 6)).astype(np.float32), random.integers(0, 6, 8)
P = oracle.softmax(X).astype(np.float32)
TOP = -np.sort(-X, axis=1)[:, :4]
TEXT, IDS = random.normal(size=(2, 5, 6)).astype(np.float32), random.integers(0, 6, (2, 5))
ANSWER = np.array([[0, 0, 0, 1, 0], [0, 0, 1, 1, 0]])
LISTED = np.tile(np.arange(3), (8, 1))


def shifted(mask, ids=IDS, **options):
    return loss(TEXT, ids, shift=True, mask=np.array(mask), **options)


def against_top(values, indices, **options):
    return compare(values, TEXT, reference_indices=indices, **options)


def with_margin(rows):
    """As nnU-Net saves a volume: where it cropped, the background's probability is exactly 1."""
    return np.vstack([np.tile(np.eye(6, dtype="f4")[0], (50_000, 1)), rows])


TOP_CLASSES = np.argsort(-TEXT, axis=-1)[..., :3]
TOP_LOGS = np.take_along_axis(np.log(oracle.softmax(TEXT)).astype("f4"), TOP_CLASSES, -1)
FIRST = (np.arange(5) == 0)[:, None]
LEFT = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
EITHER = np.array([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])

# Each takes further options.
DOUBTED = {
    "sum is not 1.*sigmoids": partial(loss, 1 / (1 + np.exp(-X)), Y, from_probs=True),
    "candidate has rows whose sum": partial(compare, P, P * 0.9, from_probs=True, temperature=2),
    "negative values.*drop from_probs": partial(loss, np.log(P), Y, from_probs=True),
    "logits looks like probabilities": partial(loss, [[1.00001, 0.0], [0.25, 0.75]], [0, 1]),
    "looks like probabilities, not": partial(softmax, with_margin(P), output=True, memory="1MiB"),
    "like probabilities, not logits": partial(softmax, with_margin(P[:0]), output=True),
    "candidate looks like": partial(compare, np.vstack([X, X]), np.vstack([np.full_like(P, -1), P])),
    "looks like prob": partial(softmax, with_margin(P).T.copy(), axis=0, output=True),
    "every row of reference and candidate is sorted": partial(compare, TOP, TOP[::-1]),
    "seems to mark answers.*label_mask": partial(
        shifted, [[0, 0, 0, 1, 1]] * 2, np.arange(10).reshape(2, 5) % 6
    ),
    "mark answers": partial(shifted, [[1, 0, 0, 1, 1], [1] * 5], np.arange(10).reshape(2, 5) % 6),
    "answers, not padding": partial(compare, TEXT, -TEXT, shift=True, mask=ANSWER),
    "floats that seem to number": partial(shifted, [[1.0, 1, 1, 2, 2]] * 2),
    "neighbours in mask differ": partial(shifted, [[7, 7, 3, 9, 4], [5, 2, 8, 1, 0]]),
    r"-inf at \[0, 0\].*additive": partial(loss, TEXT, IDS, mask=np.where(LEFT, 0, -np.inf)),
    "label_mask: -10000.*additive": partial(loss, TEXT, IDS, label_mask=(1 - LEFT) * -10000, shift=True),
    "negative values.*compare": partial(loss, X, X),
    "hold negative values": partial(loss, X[:, :2], np.tile([1.5, -0.5], (8, 1))),
    "multi-hot": partial(loss, X, X > 0),
    "too little for a top k.*renormalise": partial(compare, TOP[:, :3] - 80, X, reference_indices=LISTED),
    "first row of each sequence.*server": partial(
        against_top, TOP_LOGS, np.where(FIRST, -1, TOP_CLASSES), shift=True
    ),
    "first row of each sequence": partial(against_top, np.where(FIRST, -np.inf, TOP_LOGS), TOP_CLASSES),
    "is empty, as in a server": partial(
        against_top, TOP_LOGS, np.where(np.arange(5)[:, None] < 3, -1, TOP_CLASSES), mask=LEFT[[0, 0]]
    ),
    r"row \[0, 0\] repeats a class": partial(against_top, TOP_LOGS * ~FIRST, TOP_CLASSES * ~FIRST),
    r"no sigmoid.*\[0, x\]": partial(loss, X[:, 0], Y % 2 == 0),
    "one class.*no sigmoid": partial(loss, X[:, :1], np.zeros(8, int)),
}
WARNED = {
    "the label has probability 0": lambda: loss([[1.0, 0.0]], [1], from_probs=True),
    "look for NaN": lambda: loss([[0, -np.inf], [np.nan, 0]], [1, 0]),
    "the candidate gives probability 0": lambda: compare([[0.0, 1.0]], [[0, -np.inf]]),
}
ORDINARY = {
    "rounded probabilities": lambda: loss(P.astype(np.float16), Y, from_probs=True),
    "probabilities to two decimals": lambda: loss(P.round(2) + 1e-9, Y, from_probs=True),
    "the first classes of probabilities": lambda: loss(P, Y % 4, from_probs=True, classes=4),
    "the top 1 of a uniform reference": lambda: compare(
        np.full((8, 1), -np.log(6), "f4"), X, reference_indices=LISTED[:, :1]
    ),
    "top logits, renormalised": lambda: compare(
        TOP[:, :3] - 80, X, reference_indices=LISTED, tail="renormalise"
    ),
    "ignored padding": lambda: loss(np.vstack([-np.ones(6), P]), [-100, *Y], from_probs=True),
    "dense labels padded with 0": lambda: loss(X, P * (Y > 1)[:, None]),
    "logits after a margin of zeros": lambda: softmax(np.vstack([0 * with_margin(X), X]), output=True),
    "logits after a one-hot margin": lambda: softmax(with_margin(X), output=True, memory="1MiB"),
    "small logits of two classes": lambda: softmax(random.random((1000, 2)), output=True),
    "a few one-hot logits": lambda: loss(np.eye(3), [0, 1, 2]),
    "uniform logits": lambda: softmax(np.full((100, 2), 0.5), output=True),
    "classes masked with -inf": lambda: loss(np.hstack([np.full((8, 300), -np.inf), X]), Y + 300),
    "one unsorted row": lambda: compare(*[np.vstack([np.tile(TOP, (20, 1)), X[:1, :4]])] * 2),
    "constant rows": lambda: compare(np.zeros((50, 9)), np.ones((50, 9))),
    "one sorted row": lambda: compare([[3.0, 2.0, 1.0]], [[3.0, 2.5, 1.0]]),
    "a rare second class": lambda: compare(*[np.tile(TOP[:, :2], (20, 1))] * 2),
    "padding on either side": lambda: shifted(EITHER, np.where(EITHER, IDS, 5)),
    "left padding whose labels are ignored": lambda: shifted(LEFT, np.where(LEFT, IDS, -100)),
    "left padding without labels": lambda: compare(TEXT, -TEXT, shift=True, mask=LEFT),
    "one token after padding, without labels": lambda: compare(
        TEXT, -TEXT, shift=True, mask=[[0] * 4 + [1], [1] * 5]
    ),
    "three imbalanced classes": lambda: compare(*[np.tile(TOP[:, :3], (20, 1))] * 2),
    "one-hot labels padded with 0": lambda: loss(X, np.eye(6)[Y] * (Y > 1)[:, None], per_class=True),
    "texts cut short": lambda: shifted([[1, 1, 0, 0, 0]] * 2),
    "one token after padding": lambda: shifted([[0, 0, 0, 0, 1], [1] * 5], [[5, 5, 5, 5, 1], IDS[1]]),
    "a text of one token, or of none": lambda: loss(
        TEXT[[0, 0, 1]], IDS[[0, 0, 1]], shift=True, mask=np.tril(np.ones((3, 5)), -1)
    ),
    "packed sequences": lambda: shifted([[1, 1, 1, 2, 2], [1, 1, 2, 2, 0]]),
    "weights as a mask": lambda: shifted(random.random((2, 5)) + 0.1),
    "a top k of the answers alone": lambda: against_top(
        TOP_LOGS, np.where(np.arange(5)[:, None] < 2, -1, TOP_CLASSES), shift=True
    ),
    "a top k padded on the left": lambda: against_top(
        TOP_LOGS, np.where(np.array([[0, 1, 1, 1, 1], [1] * 5])[..., None], TOP_CLASSES, -1), shift=True
    ),
}
REFUSED = {
    "no sigmoid": lambda: loss(X[:, :1], Y % 2),
    "needs .*no sigmoid": lambda: loss(X[:, 0], Y[:, None] % 2),
    "reference_indices": lambda: compare(TOP[:, :3], X),
    r"at \[0, 0\] is above 0.*log-probabilities": lambda: compare(P[:, :3], X, reference_indices=LISTED),
    r"row \[0\] sum to 3": lambda: compare(np.zeros((8, 3)), X, reference_indices=LISTED),
    r"index 6 at \[0, 2\] is not one of the 6": lambda: compare(
        np.log(P[:, :3]), X, reference_indices=LISTED + 4
    ),
    "lists no classes": lambda: compare(X[:, :0], X, reference_indices=LISTED[:, :0]),
    "index -2": lambda: compare(np.log(P[:, :3]), X, reference_indices=LISTED - 2),
    "save it as integers": lambda: compare(np.log(P[:, :3]), X, reference_indices=P[:, :3]),
    "one class for each value": lambda: compare(np.log(P[:, :2]), X, reference_indices=LISTED),
    "compare the same rows": lambda: compare(np.log(P[:, :3]), X[1:], reference_indices=LISTED),
    "tail='renormalise'": lambda: compare(X, X, reference_indices=LISTED, temperature=2),
    "no delta_p": lambda: compare(X, X, reference_indices=LISTED, labels=Y, write={"delta_p": True}),
    "delta_p needs labels": lambda: compare(X, X, write={"delta_p": True}),
    "NAME one of .*not rank": lambda: softmax(X, write={"rank": True}),
    "not one-hot": lambda: loss(X, P, per_class=True),
    "limit of 4096": lambda: loss(np.zeros((1, 4097)), [0], write={"confusion": True}),
    "no sequences": lambda: loss(X[0], 1, write={"sequence_sum": True}),
    "classes is 7": lambda: loss(X, Y, classes=7),
    r"label 9 at \[7\]": lambda: loss(X, [*Y[:7], 9], mask=np.arange(8) < 7, per_class=True),
    r"label -1 at \[0\]": lambda: loss(X, [-1, *Y[1:]], class_weights=P[0], backprop=True, reduction="mean"),
}


@pytest.mark.parametrize("message", DOUBTED)
def test_doubted_unless_as_given_and_nothing_is_published(tmp_path, message):
    with pytest.raises(xentcli.XentError, match=f"{message}.*as_given=True"):
        DOUBTED[message](output=tmp_path / "out.npy")
    assert os.listdir(tmp_path) == []
    DOUBTED[message](output=tmp_path / "out.npy", as_given=True)
    assert os.listdir(tmp_path) == ["out.npy"]


@pytest.mark.parametrize("message", WARNED)
def test_warned(message):
    (warning,) = WARNED[message]().warnings
    assert re.search(message, warning)


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary(case):
    assert ORDINARY[case]().warnings == []


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(xentcli.XentError, match=message):
        REFUSED[message]()


def test_packed_sequences_are_not_scored_across_their_borders():
    result = loss(TEXT, IDS, shift=True, mask=[[1, 1, 1, 2, 2], [0, 3, 3, 1, 1]], output=True)
    counted = np.array([[1, 1, 0, 1, 0], [0, 1, 0, 1, 0]])
    oracle.assert_close(result.output, oracle.loss(TEXT, IDS, shift=True).output * counted)


@pytest.mark.parametrize("shift", [False, True])
def test_a_label_mask_moves_with_the_labels(shift):
    result = loss(TEXT, IDS, shift=shift, label_mask=ANSWER, output=True, backprop=True, strict=True)
    oracle.assert_loss(result, oracle.loss(TEXT, np.where(ANSWER, IDS, -100), shift=shift))


def test_classes_cuts_dense_labels_and_class_weights_too():
    labels = np.eye(6)[Y % 4]
    result = loss(X, labels, classes=4, class_weights=P[0], output=True, backprop=True, strict=True)
    oracle.assert_loss(result, oracle.loss(X[:, :4], labels[:, :4], class_weights=P[0, :4]))


def refusal_of(job, *inputs, **options):
    try:
        job(*inputs, strict=True, **options)
    except xentcli.XentError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("names", "refused"),
    [(["b", "c", "z"], True), (["a", "b", "z"], True), (["a", "b", "c"], False), (["1", "2", "3"], False)],
)
def test_patterns_whose_names_disagree(tmp_path, names, refused):
    for ours, theirs in zip("abc", names, strict=True):
        np.save(tmp_path / f"x_{ours}.npy", X)
        np.save(tmp_path / f"y_{theirs}.npy", Y)
    message = refusal_of(loss, tmp_path / "x_*.npy", tmp_path / "y_*.npy")
    assert "different sets of names" in message if refused else not message


@pytest.mark.parametrize(
    ("names", "refused"), [("xy", True), ("yx", False), (["row", "column"], False), ([None, "x"], False)]
)
def test_axes_that_are_named_in_another_order(tmp_path, names, refused):
    zarr.create_array(tmp_path / "x.zarr", data=random.normal(size=(3, 4, 4)), dimension_names=list("cyx"))
    zarr.create_array(tmp_path / "y.zarr", data=np.ones((4, 4), int), dimension_names=list(names))
    message = refusal_of(loss, tmp_path / "x.zarr", tmp_path / "y.zarr", axis=0)
    assert "(c, y, x) but" in message if refused else not message


def test_one_file_of_probabilities_among_logits(tmp_path):
    logits = random.normal(size=(3, 4000, 100)).astype("f4")
    logits[1] = oracle.softmax(logits[1])
    for number, part in enumerate(logits):
        np.save(tmp_path / f"x_{number}.npy", part)
    assert "probabilities" in refusal_of(softmax, tmp_path / "x_*.npy", indices=True, memory="1MiB")


@pytest.mark.parametrize("padding", [(-1, 0.0), (-100, np.nan), (0, -np.inf), (0, -9999.0), (5, -1e30)])
def test_a_top_k_is_the_same_however_it_is_padded(padding):
    values, indices = (
        np.insert(a, 0, fill, -1) for a, fill in zip((TOP_LOGS, TOP_CLASSES), padding[::-1], strict=True)
    )
    values[:, -1], indices[:, -1] = padding[::-1]
    counted = np.tile(np.arange(5) < 4, (2, 1))
    expected = compare(TOP_LOGS, -TEXT, reference_indices=TOP_CLASSES, mask=counted)
    found = compare(values, -TEXT, reference_indices=indices, strict=True)
    assert (found.kl_mean, found.ignored) == (pytest.approx(expected.kl_mean, rel=1e-6), 2)


def test_absent_chunks_are_refused_only_in_rows_that_count(tmp_path):
    logits, labels = np.where(LEFT[..., None], TEXT, 0), IDS * 0
    zarr.create_array(x := tmp_path / "x.zarr", data=logits.astype("f4"), chunks=(1, 2, 6))
    zarr.create_array(y := tmp_path / "y.zarr", data=labels, chunks=(1, 2))
    for options in ({}, {"as_given": True}):
        assert "missing='fill'" in refusal_of(loss, x, y, **options)
    assert loss(x, y, missing="fill", strict=True).loss_mean == pytest.approx(loss(logits, labels).loss_mean)
    masked = loss(x, y, mask=LEFT, strict=True)
    assert (masked.loss_mean, masked.missing_chunks) == (
        pytest.approx(loss(TEXT, labels, mask=LEFT).loss_mean),
        7,
    )


def test_absent_chunks_of_a_head_are_refused_but_a_bias_of_zeros_is_not(tmp_path):
    zarr.create_array(whole := tmp_path / "whole.zarr", data=X, chunks=(2, 6))
    zarr.create_array(
        holed := tmp_path / "holed.zarr", data=np.vstack([np.zeros((2, 6), "f4"), X[2:]]), chunks=(2, 6)
    )
    zarr.create_array(bias := tmp_path / "bias.zarr", data=np.zeros(8, "f4"))
    assert "holed.zarr lacks chunks" in refusal_of(loss, TEXT, IDS, head=holed)
    assert not refusal_of(loss, TEXT, IDS, head=holed, missing="fill")
    assert not refusal_of(loss, TEXT, IDS, head=whole, head_bias=bias)


def test_the_ignored_class_is_in_no_mean():
    labels, predicted = np.array([0, 0, 1, 1, 1, 2, 2]), np.array([1, 0, 1, 1, 0, 2, 2])
    result = loss(9.0 * np.eye(3)[predicted], labels, per_class=True, ignore_index=0)
    assert (result.dice_mean, result.iou_mean) == pytest.approx(((4 / 5 + 1) / 2, (2 / 3 + 1) / 2))
    assert result.per_class[0] == dict.fromkeys(result.per_class[0]) | {
        "class": 0, "rows": 0, "predicted": 1, "matches": 0,
    }  # fmt: skip
