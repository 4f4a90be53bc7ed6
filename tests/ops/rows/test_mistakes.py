"""Inputs that would give a wrong number in silence are told of; ordinary ones that look like them are not."""

import re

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


def shifted(mask):
    return loss(TEXT, IDS, shift=True, mask=np.array(mask))


WARNED = {
    "1 row whose sum is not 1": lambda: loss([[0.9, 0.9, 0.9], [0.5, 0.5, 0]], [0, 0], from_probs=True),
    "candidate has 8 rows whose sum": lambda: compare(P, P * 0.9, from_probs=True, temperature=2),
    "looks like probabilities": lambda: loss([[1.00001, 0.0], [0.25, 0.75]], [0, 1]),
    "every row of reference and candidate is sorted": lambda: compare(TOP, TOP[::-1]),
    "left 1 sequence of mask empty.*label_mask": lambda: shifted(ANSWER),
    "neighbours in mask differ": lambda: shifted([[7, 7, 3, 9, 4], [5, 2, 8, 1, 0]]),
    "they hold negative values.*compare": lambda: loss(X, X),
    "the label has probability 0": lambda: loss([[1.0, 0.0]], [1], from_probs=True),
    "look for NaN": lambda: loss([[0, -np.inf], [np.nan, 0]], [1, 0]),
    "the candidate gives probability 0": lambda: compare([[0.0, 1.0]], [[0, -np.inf]]),
    "too little for a top k.*renormalise": lambda: compare(TOP[:, :3] - 80, X, reference_indices=LISTED),
    r"no sigmoid.*\[0, x\]": lambda: loss(X[:, 0], Y % 2 == 0),
    "one class.*no sigmoid": lambda: loss(X[:, :1], np.zeros(8, int)),
}
ORDINARY = {
    "rounded probabilities": lambda: loss(P.astype(np.float16), Y, from_probs=True),
    "the first classes of probabilities": lambda: loss(P, Y % 4, from_probs=True, classes=4),
    "the top 1 of a uniform reference": lambda: compare(
        np.full((8, 1), -np.log(6), "f4"), X, reference_indices=LISTED[:, :1]
    ),
    "top logits, renormalised": lambda: compare(
        TOP[:, :3] - 80, X, reference_indices=LISTED, tail="renormalise"
    ),
    "ignored padding": lambda: loss(np.vstack([P, np.zeros(6)]), [*Y, -100], from_probs=True),
    "one unsorted row": lambda: compare(*[np.vstack([np.tile(TOP, (20, 1)), X[:1, :4]])] * 2),
    "constant rows": lambda: compare(np.zeros((50, 9)), np.ones((50, 9))),
    "one sorted row": lambda: compare([[3.0, 2.0, 1.0]], [[3.0, 2.5, 1.0]]),
    "a rare second class": lambda: compare(*[np.tile(TOP[:, :2], (20, 1))] * 2),
    "padding on either side": lambda: shifted([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]]),
    "a text of one token, or of none": lambda: loss(
        TEXT[[0, 0, 1]], IDS[[0, 0, 1]], shift=True, mask=np.tril(np.ones((3, 5)), -1)
    ),
    "packed sequences": lambda: shifted([[1, 1, 1, 2, 2], [1, 1, 2, 2, 0]]),
    "weights as a mask": lambda: shifted(random.random((2, 5)) + 0.1),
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


@pytest.mark.parametrize(
    ("names", "warns"),
    [(["b", "c", "z"], True), (["a", "b", "z"], True), (["a", "b", "c"], False), (["1", "2", "3"], False)],
)
def test_patterns_whose_names_disagree(tmp_path, names, warns):
    for ours, theirs in zip("abc", names, strict=True):
        np.save(tmp_path / f"x_{ours}.npy", X)
        np.save(tmp_path / f"y_{theirs}.npy", Y)
    warnings = loss(tmp_path / "x_*.npy", tmp_path / "y_*.npy").warnings
    assert ["different sets of names" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize("batch", [(), (1,)])
def test_shifted_sequences_in_joined_files(tmp_path, batch):
    for name in "ab":
        np.save(tmp_path / f"x_{name}.npy", X.reshape(*batch, 8, 6))
        np.save(tmp_path / f"y_{name}.npy", Y.reshape(*batch, 8))
    inputs, write = (tmp_path / "x_*.npy", tmp_path / "y_*.npy"), {"sequence_sum": tmp_path / "s_*.npy"}
    warnings = loss(*inputs, shift=True, write=write).warnings
    assert ["joined into one sequence" in warning for warning in warnings] == [True] * (not batch)


@pytest.mark.parametrize(
    ("names", "warns"), [("xy", True), ("yx", False), (["row", "column"], False), ([None, "x"], False)]
)
def test_axes_that_are_named_in_another_order(tmp_path, names, warns):
    zarr.create_array(tmp_path / "x.zarr", data=random.normal(size=(3, 4, 4)), dimension_names=list("cyx"))
    zarr.create_array(tmp_path / "y.zarr", data=np.ones((4, 4), int), dimension_names=list(names))
    warnings = loss(tmp_path / "x.zarr", tmp_path / "y.zarr", axis=0).warnings
    assert ["(c, y, x) but" in warning for warning in warnings] == [True] * warns
