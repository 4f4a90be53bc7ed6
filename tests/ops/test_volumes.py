"""Sparse volumes, and a file for each case."""

from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
import xarray
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
SHAPE, CHUNKS = (3, 9, 10, 21), (2, 4, 5, 6)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sparse(form):
    """Its name, its values and which rows are stored: four cells of the 24, one of them at the far edges."""
    logits, stored = sample(SHAPE), np.zeros(SHAPE[1:], bool)
    regions = [np.s_[4:8, :5, 6:18], np.s_[8:, 5:, 18:], np.s_[:4, 5:, 6:12]]
    layout = {"shape": SHAPE, "chunks": CHUNKS, "dtype": "f4"}
    if form == "hdf5":
        array = (file := h5py.File("x.h5", "w")).create_dataset("x", fillvalue=np.nan, **layout)
    else:
        extra = {"v2": {"zarr_format": 2}, "shards": {"shards": (2, 8, 5, 12)}}.get(form, {})
        array = zarr.create_array("x.zarr", fill_value=np.nan, **layout, **extra)
    for region in regions:
        array[:, *region], stored[region] = logits[:, *region], True
    if form == "hdf5":
        file.close()
    return (
        {"hdf5": lambda: "x.h5", "zip": lambda: forms.zipped("x.zarr")}.get(form, lambda: "x.zarr")(),
        logits,
        stored,
    )


@pytest.mark.parametrize("form", ["v2", "v3", "shards", "zip", "hdf5"])
def test_absent_rows_are_skipped_and_their_chunks_never_written(form):
    name, logits, stored = sparse(form)
    options = {"axis": 0, "missing": "skip", "strict": True, "overwrite": True}
    for place, settings in (
        ("{}.zarr", {}),
        ("{}.zarr", {"chunks": (3, 3, 7, 4)}),
        ("{}.npy", {"memory": "64KiB"}),
    ):
        outputs = {"output": place.format("p"), "indices": place.format("i")}
        result = xentcli.softmax(name, indices_dtype="uint8", **outputs, **options, **settings)
        assert (result.missing_chunks, result.nonfinite) == (2 * 20, 0)
        p, best = (
            np.load(each) if ".npy" in each else zarr.open_array(each)[...] for each in outputs.values()
        )
        oracle.assert_close(p, oracle.softmax(logits, axis=0) * stored)
        np.testing.assert_array_equal(best, logits.argmax(0) * stored)
        if not settings:
            assert (
                xentcli.softmax("p.zarr", indices=True, from_probs=True, **options).missing_chunks == 2 * 20
            )
            assert zarr.open_array("i.zarr").fill_value == (None if "v2" in form else 0)
            files = [path for path in Path("i.zarr").rglob("[0-9]*") if path.is_file()]
            assert len(files) == 4


def test_a_row_that_lacks_only_some_chunks_is_computed_from_the_fill_value():
    sparse("v3")
    Path("x.zarr/c/1/1/0/1").unlink()
    result = xentcli.softmax("x.zarr", axis=0, indices=True, missing="skip")
    assert (result.missing_chunks, result.nonfinite) == (41, 4 * 5 * 6)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize(("place", "zarr_format"), [("p.npy", 2), ("p.zarr", 2), ("p.zarr", 3), (True, 3)])
def test_skipped_rows_have_no_probability_and_class_0_in_xarray(place, zarr_format, top_k):
    logits = sample((40, 3))
    logits[2:30] = logits[32:] = 0
    zarr.create_array("x.zarr", data=logits, chunks=(2, 3), zarr_format=zarr_format)
    options = {"missing": "skip", "log": True, "top_k": top_k, "chunks": (4, -1)}
    output = f"g.zarr/{place}" if place == "p.zarr" else place
    result = xentcli.softmax("x.zarr", output=output, indices="g.zarr/i", **options)
    group = xarray.open_zarr("g.zarr", consolidated=False)
    found = result.output if place is True else group[place].values if place in group else np.load(place)
    stored, expected = logits.any(-1), np.log(oracle.softmax(logits))
    oracle.assert_close(found[stored], (-np.sort(-expected)[:, :top_k] if top_k else expected)[stored])
    assert (found[~stored] == -np.inf).all()
    np.testing.assert_array_equal(group["i"].values.reshape(40, -1)[:, 0], logits.argmax(-1))
    assert not Path("g.zarr/p.zarr/c/3").exists()


def test_the_parts_of_a_pattern_are_skipped_each_by_its_own_chunks():
    logits = sample((3, 7, 4))
    logits[0, :3] = logits[1] = logits[2, 6:] = 0
    for number, part in enumerate(logits):
        zarr.create_array(f"x{number}.zarr", data=part, chunks=(3, 4))
    expected = oracle.softmax(logits) * logits.any(-1, keepdims=True)
    result = xentcli.softmax("x*.zarr", output=True, missing="skip", strict=True)
    oracle.assert_close(result.output, expected.reshape(21, 4))
    assert result.missing_chunks == 5
    assert xentcli.softmax("x*.zarr", output="p*.npy", missing="skip", strict=True).missing_chunks == 5
    oracle.assert_close(np.stack([np.load(f"p{number}.npy") for number in range(3)]), expected)


def test_the_work_follows_the_chunks_that_exist():
    layout = {"shape": (2, 4096, 4096, 4096), "chunks": (2, 16, 16, 16)}
    logits = zarr.create_array("x.zarr", dtype="f2", **layout)
    zarr.create_array("labels.zarr", shape=(4096,) * 3, chunks=(16,) * 3, dtype="u1")
    options = {"axis": 0, "missing": "skip", "overwrite": True}
    assert xentcli.softmax("x.zarr", output="p.zarr", **options).blocks == 0
    logits[:, -16:, 32:48, :16] = chunk = sample((2, 16, 16, 16), "float16")
    result = xentcli.loss("x.zarr", "labels.zarr", backprop="g.zarr", reduction="mean", **options)
    expected = oracle.loss(chunk, np.zeros((16,) * 3, int), axis=0, reduction="mean")
    assert (result.blocks, result.rows - result.ignored) == (1, 16**3)
    oracle.assert_close(zarr.open_array("g.zarr")[:, -16:, 32:48, :16], expected.backprop)


@pytest.mark.parametrize("shapes", [[(4, 5), (4, 5)], [(4, 5), (2, 7)]])
def test_class_first_files_are_cases_where_outputs_or_labels_say_so(shapes):
    cases = [sample((3, *shape), seed=number) for number, shape in enumerate(shapes)]
    for number, case in enumerate(cases):
        np.save(f"x{number}.npy", case)
        np.save(f"y{number}.npy", case.argmax(0))
    xentcli.softmax("x*.npy", axis=0, output="p*.npy", strict=True)
    for number, case in enumerate(cases):
        oracle.assert_close(np.load(f"p{number}.npy"), oracle.softmax(case, axis=0))
    result = xentcli.loss("x*.npy", "y*.npy", axis=0, strict=True)
    assert (result.classes, result.accuracy) == (3, 1)
    with refused("must be a pattern"):
        xentcli.loss("x*.npy", "y*.npy", axis=0, output="loss.npy")


def test_otherwise_they_are_classes_only_as_given():
    logits = sample((6, 4, 5))
    np.save("x0.npy", logits[:2])
    np.save("x1.npy", logits[2:])
    for number, rows in enumerate(np.split(logits.argmax(0), 2)):
        np.save(f"y{number}.npy", rows)
    with refused("joined along the class axis"):
        xentcli.loss("x*.npy", "y*.npy", axis=0)
    result = xentcli.loss("x*.npy", "y*.npy", axis=0, as_given=True)
    assert (result.classes, result.accuracy) == (6, 1)
