import os
from unittest.mock import Mock

import numpy as np
import oracle
import pytest
from stores import forms
from stores.forms import refused, sample

import xentcli
from xentcli.ops.info import info
from xentcli.stores.inputs import open_parts

STEMS, CLASSES = ("1", "2", "10"), 6
UNIFORM, RAGGED = [(2, 4), (3, 4), (1, 4)], [(2, 4), (3, 7), (1, 2)]
each_kind = pytest.mark.parametrize("rows", [UNIFORM, RAGGED], ids=["uniform", "ragged"])


def batches(rows):
    """Left-padded batches, each saved as .npy files and as one archive."""
    made = []
    for seed, (stem, shape) in enumerate(zip(STEMS, rows, strict=True)):
        batch = {
            "logits": sample((*shape, CLASSES), seed=seed),
            "other": sample((*shape, CLASSES), seed=seed + 9),
            "labels": np.random.default_rng(seed).integers(0, CLASSES, shape),
            "mask": np.arange(shape[1]) >= np.arange(shape[0])[:, None],
        }
        batch["labels"] *= batch["mask"]
        np.savez(f"batch_{stem}.npz", **batch)
        for key, array in batch.items():
            np.save(f"{key}_{stem}.npy", array)
        made.append(batch)
    return made


@each_kind
@pytest.mark.parametrize("naming", ["{}_*.npy", "batch_*.npz/{}"])
def test_padded_batches_give_the_perplexity_of_the_sequences(rows, naming):
    losses = [
        oracle.loss(logits[mask][:-1], labels[mask][1:]).output
        for batch in batches(rows)
        for logits, labels, mask in zip(batch["logits"], batch["labels"], batch["mask"], strict=True)
    ]
    result = xentcli.loss(*map(naming.format, ("logits", "labels")), mask=naming.format("mask"), shift=True)
    assert result.perplexity == pytest.approx(float(np.exp(np.concatenate(losses).mean())), 1e-5)
    assert result.rows == sum(map(np.prod, rows))


@each_kind
@pytest.mark.parametrize("ending", [".npy", ".zarr"])
def test_output_patterns_share_one_mean(rows, ending):
    expected = [oracle.loss(batch["logits"], batch["labels"]) for batch in batches(rows)]
    outputs = {"output": f"out/loss_*{ending}", "backprop": f"out/*/backprop{ending}"}
    result = xentcli.loss("logits_*.npy", "labels_*.npy", reduction="mean", worst=1, **outputs)
    for stem, part in zip(STEMS, expected, strict=True):
        oracle.assert_close(forms.read(f"out/loss_{stem}{ending}"), part.output)
        oracle.assert_close(forms.read(f"out/{stem}/backprop{ending}"), part.backprop / result.rows)
    highest = np.argmax([part.output.max() for part in expected])
    position = np.unravel_index(expected[highest].output.argmax(), rows[highest])
    assert (result.worst[0]["file"], result.worst[0]["index"]) == (
        f"logits_{STEMS[highest]}.npy",
        [*position],
    )


@each_kind
def test_output_patterns_of_the_other_commands(rows):
    made = batches(rows)
    xentcli.softmax("logits_*.npy", output="p_*.npy", indices="top_*.npy")
    xentcli.compare("logits_*.npy", "other_*.npy", output="kl_*.npy")
    summed = xentcli.update("logits_*.npy", "other_*.npy", op="add", output="sum_*.npy")
    assert summed.elements == sum(batch["logits"].size for batch in made)
    for stem, batch in zip(STEMS, made, strict=True):
        logits, other = batch["logits"], batch["other"]
        oracle.assert_close(np.load(f"p_{stem}.npy"), oracle.softmax(logits))
        np.testing.assert_array_equal(np.load(f"top_{stem}.npy"), logits.argmax(-1))
        oracle.assert_kl_close(np.load(f"kl_{stem}.npy"), oracle.compare(logits, other).output)
        np.testing.assert_array_equal(np.load(f"sum_{stem}.npy"), logits + other)


def test_uniform_parts_pair_with_inputs_that_are_cut_otherwise():
    made = batches(UNIFORM)
    logits, labels = (np.concatenate([batch[key] for batch in made]) for key in ("logits", "labels"))
    np.save("cut_a.npy", labels[:4])
    np.save("cut_b.npy", labels[4:])
    expected = oracle.loss(logits, labels).output
    xentcli.loss("logits_*.npy", "cut_?.npy", output="loss.npy")
    oracle.assert_close(np.load("loss.npy"), expected)
    xentcli.loss("logits_*.npy", labels, output="loss_*.npy")
    oracle.assert_close(np.load("loss_2.npy"), expected[2:5])


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (forms.write_npz, "x.npz"),
        (forms.write_safetensors, "x.safetensors"),
        (forms.write_model, "x"),
        (forms.write_group, "x.zarr"),
    ],
)
def test_a_pattern_over_members(write, name):
    parts = {f"b{stem}": sample((2, 3), seed=int(stem)) for stem in STEMS}
    write(name, {"a": np.zeros(2), **dict(reversed(parts.items()))})
    joined = np.concatenate(list(parts.values()))
    np.testing.assert_array_equal(forms.values(f"{name}/b*", joined), joined)


def test_wildcards_in_folders_and_folders_that_look_like_wildcards():
    for run, batch in ((2, 1), (2, 11), (10, 0)):
        os.makedirs(f"[red]/run{run}", exist_ok=True)
        np.save(f"[red]/run{run}/b{batch}.npy", np.full((1, 2), 100.0 * run + batch))
    assert forms.values("[red]/run*/b*.npy", np.zeros((3, 2)))[:, 0].tolist() == [201, 211, 1000]
    assert forms.values("[red]/run2/b[0-9].npy", np.zeros((1, 2)))[:, 0].tolist() == [201]
    xentcli.softmax("[red]/run*/b*.npy", output="p*_*.npy")
    assert sorted(os.listdir()) == ["[red]", "p10_0.npy", "p2_1.npy", "p2_11.npy"]


def test_info_joins_what_can_be_joined():
    batches(RAGGED)
    assert [t["shape"] for t in info(["labels_*.npy"])["tensors"]] == [list(shape) for shape in RAGGED]
    batches(UNIFORM)
    assert [t["shape"] for t in info(["labels_*.npy"])["tensors"]] == [[6, 4]]


def test_parts_that_do_not_fit_are_named():
    batches(RAGGED)
    with refused("logits_*.npy", "must be a pattern"):
        xentcli.loss("logits_*.npy", "labels_*.npy", output="loss.npy")
    with refused("loss_*.npy is a pattern"):
        xentcli.loss("logits_1.npy", "labels_1.npy", output="loss_*.npy")
    with refused("3 parts", "labels_?.npy has 2"):
        xentcli.loss("logits_*.npy", "labels_?.npy")
    with refused("labels_1.npy is also an input"):
        xentcli.loss("logits_*.npy", "labels_*.npy", output="labels_*.npy", overwrite=True)
    np.save("labels_2.npy", np.zeros((3, 8), int))
    with refused("labels_2.npy", "logits_2.npy"):
        xentcli.loss("logits_*.npy", "labels_*.npy")
    for odd, cause in ((sample((3, 7, 5)), "classes"), (sample((3, 7, CLASSES), "float16"), "one dtype")):
        np.save("logits_2.npy", odd)
        with refused("logits_2.npy", cause):
            xentcli.softmax("logits_*.npy", output="p_*.npy")


@each_kind
def test_a_bad_label_is_placed_in_its_own_file(rows):
    labels = batches(rows)[1]["labels"]
    labels[2, 1] = 99
    np.save("labels_2.npy", labels)
    with refused("labels_2.npy", "99 at [2, 1]"):
        xentcli.loss("logits_*.npy", "labels_*.npy", output="loss_*.npy")


def test_opening_a_part_takes_few_system_calls(monkeypatch):
    """With a file for each document, they are much of a job's time."""
    for number in range(100):
        np.save(f"{number}.npy", sample((1, 2 + number % 2, 3)))
    calls = {name: Mock(wraps=getattr(os, name)) for name in ("stat", "lstat", "fstat", "open", "pread")}
    for name, counted in calls.items():
        monkeypatch.setattr(os, name, counted)
    assert len(open_parts("*.npy", "logits").sources) == 100
    assert 400 <= sum(counted.call_count for counted in calls.values()) < 450
