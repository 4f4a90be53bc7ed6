"""--overwrite replaces a tensor, and nothing else."""

import os
from pathlib import Path

import numpy as np
import oracle
import pytest
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

LOGITS, LABELS = sample((4, 3)), np.zeros(4, int)


@pytest.mark.parametrize("name", ["p.npy", "p.safetensors", "p.zarr", "g.zarr/p"])
def test_a_tensor_is_replaced_whole_and_only_on_request(name):
    xentcli.softmax(sample((9, 9)), output=name, chunks="1,1", zarr_format=2 if name == "p.zarr" else 3)
    with refused(name, "overwrite=True"):
        xentcli.softmax(LOGITS, output=name)
    xentcli.softmax(LOGITS, output=name, overwrite=True)
    oracle.assert_close(forms.values(name, LOGITS), oracle.softmax(LOGITS))
    assert sum(path.is_file() for path in Path().rglob("*")) == 1 + ("zarr" in name) + ("/" in name)


def test_a_damaged_array_and_an_empty_folder_are_replaced():
    forms.write_v3("damaged.zarr", LOGITS, (2, 3))
    Path("damaged.zarr/zarr.json").write_text("{")
    os.mkdir("empty.zarr")
    for name in ("damaged.zarr", "empty.zarr"):
        xentcli.softmax(LOGITS, output=name, overwrite=True)
        oracle.assert_close(forms.read(name), oracle.softmax(LOGITS))


def test_what_is_no_tensor_is_never_replaced():
    for folder in ("folder.npy", "folder.zarr", "numbered.zarr"):
        os.mkdir(folder)
    forms.write_v3("annotated.zarr", LOGITS, (2, 3))
    forms.write_group("group.zarr", {"x": LOGITS})
    zarr.create_array("implicit.zarr/x", shape=(2,), dtype="f4")
    for file in (
        "folder.npy/notes",
        "folder.zarr/notes",
        "numbered.zarr/1",
        "annotated.zarr/notes",
        "file.zarr",
    ):
        Path(file).write_text("mine")
    os.mkfifo("pipe.npy")
    for name in os.listdir():
        with refused(name, "never overwritten"):
            xentcli.softmax(LOGITS, output=name, overwrite=True)
    with refused("inside the Zarr array"):
        xentcli.softmax(LOGITS, output="annotated.zarr/c/p", overwrite=True)


def test_an_input_is_never_replaced_under_any_name():
    np.save("x.npy", LOGITS)
    np.save("y.npy", LABELS)
    forms.write_group("g.zarr", {"x": LOGITS, "y": LABELS})
    forms.write_safetensors("x.safetensors", {"x": LOGITS, "y": LABELS})
    os.symlink("x.npy", "link.npy")
    os.symlink(".", "here")
    for logits, output in (
        ("x.npy", "x.npy"),
        ("x.npy", "y.npy"),
        ("x.npy", os.path.abspath("x.npy")),
        ("x.npy", "here/x.npy"),
        ("x.npy", "link.npy"),
        ("link.npy", "x.npy"),
        ("x*.npy", "x.npy"),
        ("x.safetensors/x", "x.safetensors"),
        ("g.zarr/x", "g.zarr/x/"),
        ("g.zarr/x", "g.zarr"),
        ("g.zarr/x", "g.zarr/x/loss.npy"),
    ):
        with refused("an input"):
            xentcli.loss(logits, "y.npy", output=output, overwrite=True)
    with refused("an input"):
        xentcli.loss(LOGITS, LABELS, mask="y.npy", output="y.npy", overwrite=True)


@pytest.mark.parametrize("names", [("a.npy", "./a.npy"), ("a.zarr", "a.zarr/b"), ("a.zarr/b", "a.zarr")])
def test_outputs_do_not_replace_each_other(names):
    with refused("another output"):
        xentcli.loss(LOGITS, LABELS, output=names[0], backprop=names[1], overwrite=True)


@pytest.mark.parametrize(("write", "name"), [(forms.write_model, "old"), (forms.write_group, "old.zarr")])
def test_a_checkpoint_is_replaced_unless_it_holds_more(write, name):
    members = {"a": LOGITS, "b": LOGITS, "c": LOGITS}
    params = write(name.replace("old", "new"), members)
    write(name, members, 3)
    xentcli.update(params, params, op="add", output=name, overwrite=True)
    assert sorted(os.listdir(name)) == sorted(os.listdir(params))
    Path(name, "optimizer.pt").write_text("mine")
    with refused("never overwritten", "optimizer.pt"):
        xentcli.update(params, params, op="add", output=name, overwrite=True)
    with refused("lies in an input"):
        xentcli.update(params, params, op="add", output=f"{params}/inner", overwrite=True)
