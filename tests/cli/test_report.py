"""The tables that people read: short by default, and with each figure that was asked for."""

import json
import re
import tracemalloc
from contextlib import redirect_stdout

import numpy as np
import pytest

import xentcli
from xentcli.cli.console import Console
from xentcli.cli.report import render
from xentcli.cli.terminal import show

random = np.random.default_rng(0)


def shown(result):
    """Each table, as lines of cells."""
    tables = render(vars(result)).split("\n\n")
    return [[re.split("  +", line.strip()) for line in table.splitlines()] for table in tables]


def labels_of(result):
    return [line[0] for line in shown(result)[0]]


def scored(classes, rows=400, **options):
    labels = random.integers(classes, size=rows)
    logits = random.standard_normal((rows, classes), np.float32)
    logits[np.arange(rows // 2), labels[: rows // 2]] += 9
    return xentcli.loss(logits, labels, **options)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, []),
        ({"top_k": 2}, ["top-k accuracy"]),
        ({"fit_temperature": True}, ["fitted temperature"]),
        ({"per_class": True}, ["mean recall", "mean Dice, pooled", "mean IoU"]),
        ({"calibration": True}, ["calibration error", "Brier score", "mean entropy"]),
    ],
)
def test_a_figure_appears_when_it_is_asked_for(options, added):
    usual = ["rows", "classes", "mean loss", "standard error", "total loss", "perplexity", "accuracy", "time"]
    assert sorted(labels_of(scored(4, **options))) == sorted(usual + added)


def test_compare_stays_short():
    logits = random.normal(size=(2, 30, 5))
    labels = labels_of(xentcli.compare(*logits, labels=random.integers(5, size=30)))
    assert len(labels) == 12
    assert "perplexity ratio" in labels


def test_few_classes_are_all_listed():
    result = scored(4, per_class=True)
    _, header, *lines = shown(result)[1]
    assert [line[header.index("Dice")] for line in lines] == [f"{c['dice']:.2%}" for c in result.per_class]


def test_many_classes_fit_on_a_screen():
    result = scored(50_000, rows=100, per_class=True)
    _, frequent, worst = shown(result)
    assert len(frequent) == len(worst) == 12
    assert int(frequent[2][1]) == max(entry["rows"] for entry in result.per_class)
    # Classes that are labels come before those that are only predicted.
    assert all(int(line[1]) > 0 and line[-2] == "0.00%" for line in worst[2:])


def test_calibration_lists_the_bins_that_have_rows():
    result = scored(4, calibration=True)
    _, _, *lines = shown(result)[1]
    assert [int(line[-3]) for line in lines] == [each["rows"] for each in result.calibration if each["rows"]]
    assert lines[-1][0] == "93% to 100%"


def test_what_says_nothing_is_left_out(folder):
    assert "written" not in render(vars(scored(4)))
    plan = xentcli.softmax("logits.npy", output="out.npy", dry_run=True)
    assert shown(plan)[1][1] == ["tensor", "shape", "dtype"]
    plan = xentcli.softmax("logits.npy", output="out.zarr", indices="out.npy", dry_run=True)
    assert shown(plan)[1][1] == ["tensor", "shape", "dtype", "chunks"]


def test_long_lists_are_printed_as_json_without_a_copy(tmp_path):
    step = {"per_class": [{"class": number, 'é"': "x" * 100} for number in range(20_500)], "warnings": []}
    summary = {"steps": [step | {"outputs": {}, "shape": (2, None)}]}
    with open(tmp_path / "out", "w") as file, redirect_stdout(file):
        tracemalloc.start()
        show(Console(["--json"]), summary)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    text = (tmp_path / "out").read_text()
    assert text == json.dumps(summary) + "\n"
    assert peak < len(text) / 3


def test_heads_and_merges_name_their_tensors(folder):
    np.save("head.npy", random.normal(size=(9, 7)))
    assert ["head", "head.npy"] in shown(xentcli.loss("logits.npy", "labels.npy", head="head.npy"))[0]
    (table,) = shown(xentcli.merge(["logits.npy"] * 8, output="mean.npy"))
    assert ["weights", "0.125, 0.125, 0.125, 0.125, 0.125 and 3 more"] in table


def test_a_fit_to_dense_labels_shows_no_accuracy():
    features, labels = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
    assert "accuracy" in labels_of(xentcli.fit(features, labels, output=True))
    assert "accuracy" not in labels_of(xentcli.fit(features, np.eye(2)[labels], output=True))
