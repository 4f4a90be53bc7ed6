"""OME-Zarr in and out, axes by name, and an xarray dataset's coordinates."""

import json
from pathlib import Path

import numpy as np
import oracle
import pytest
import xarray
import zarr
from stores import forms
from stores.forms import refused, sample
from stores.volumes import read_image, write_image

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
each_version = pytest.mark.parametrize("version", ["0.4", "0.5"])
LOGITS = sample((3, 5, 6, 8))
LABELS = np.random.default_rng(0).integers(0, 3, LOGITS.shape[1:], np.uint8)


@each_version
def test_from_a_prediction_to_probabilities_labels_and_losses(version):
    write_image("x.ome.zarr", LOGITS, version=version)
    options = {"axis": "c", "ome": True, "strict": True}
    xentcli.softmax("x.ome.zarr", output="p.ome.zarr", dtype="uint8", **options)
    expected = 255 * oracle.softmax(LOGITS, axis=0)
    assert np.abs(read_image("p.ome.zarr", "czyx", version) - expected).max() < 0.501

    for name in ("cells", "again", "cells"):
        label = f"p.ome.zarr/labels/{name}"
        xentcli.softmax("x.ome.zarr", indices=label, indices_dtype="uint8", overwrite=True, **options)
    found = read_image(label, "zyx", version, is_label=True)
    oracle.assert_same_bits(found, LOGITS.argmax(0).astype(np.uint8))
    attributes = dict(zarr.open_group("p.ome.zarr/labels").attrs)
    assert attributes.get("ome", attributes)["labels"] == ["cells", "again"]
    # The image is still valid with them below it, and is no longer replaced.
    read_image("p.ome.zarr", "czyx", version)
    with refused("p.ome.zarr", "labels/again"):
        xentcli.softmax("x.ome.zarr", output="p.ome.zarr", overwrite=True, **options)

    write_image("truth.ome.zarr", LABELS, "zyx", version)
    xentcli.loss("x.ome.zarr", "truth.ome.zarr", output="loss.zarr", **options)
    losses = oracle.loss(LOGITS, LABELS, axis=0).output
    oracle.assert_close(read_image("loss.zarr", "zyx", version), losses)
    assert xentcli.loss("p.ome.zarr", label, from_probs=True, **options).accuracy > 0.98


@each_version
def test_a_level_takes_its_axes_from_its_group(version):
    write_image("x.ome.zarr", LOGITS, version=version)
    coarse = "x.ome.zarr/scale1/image"
    xentcli.softmax(coarse, axis="c", output="p.zarr", ome=True, zarr_format=3)
    (dataset,) = forms.document("p.zarr")["attributes"]["ome"]["multiscales"][0]["datasets"]
    assert dataset["coordinateTransformations"][0]["scale"][1:] == [3, 0.5, 0.5]
    oracle.assert_close(forms.read("p.zarr/0"), oracle.softmax(LOGITS[..., ::2], axis=0))

    for name in ("x.ome.zarr", coarse):
        found, named = (xentcli.softmax(name, indices=True, **axis) for axis in ({}, {"axis": "c"}))
        assert not found.warnings and np.array_equal(found.indices, named.indices)
    assert xentcli.softmax(coarse, axis=-1, indices=True).warnings == []
    with refused("x.ome.zarr", "no axis named class", "c, z, y, x"):
        xentcli.softmax("x.ome.zarr", axis="class", output="q.zarr")
    with refused("x.ome.zarr/labels/a", "one level"):
        xentcli.softmax(coarse, indices="x.ome.zarr/labels/a", ome=True)
    assert xentcli.softmax(forms.zipped("x.ome.zarr"), axis="c", indices=True).indices.shape == LABELS.shape


def by_hand(**changes):
    scale = {"type": "scale", "scale": [1, 2, 2]}
    multiscale = {
        "version": "0.4",
        "axes": [{"name": "stain", "type": "channel"}, *({"name": name, "type": "space"} for name in "yx")],
        "datasets": [{"path": "0", "coordinateTransformations": [scale]}],
        "coordinateTransformations": [{"type": "scale", "scale": [1, 10, 20]}],
    }
    forms.write_group("x.zarr", {"0": LOGITS[:, 0]}, 2)
    Path("x.zarr/.zattrs").write_text(json.dumps({"multiscales": [multiscale | changes], "omero": {}}))
    return "x.zarr"


def test_what_applies_to_every_level_is_kept_but_not_the_display():
    xentcli.softmax(by_hand(), axis="stain", indices="i.zarr", ome=True)
    attributes = dict(zarr.open_group("i.zarr").attrs)
    assert attributes.keys() == {"multiscales", "image-label"}
    assert attributes["multiscales"][0]["coordinateTransformations"] == [{"type": "scale", "scale": [10, 20]}]
    with refused("i.ome.zarr", "two axes of space"):
        xentcli.softmax("x.zarr", axis="y", indices="i.ome.zarr", ome=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"datasets": []}, "no levels"),
        ({"datasets": [{"path": "0"}]}, "no 'coordinateTransformations'"),
        ({"axes": [{"name": "x"}] * 3}, "name of their own"),
        ({"axes": ["c", "y", "x"]}, "wrong type"),
        ({"coordinateTransformations": [{"type": "scale", "scale": [1, "2", 3]}]}, "not 3 numbers"),
        (
            {
                "datasets": [
                    {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1] * 3}]}
                ]
            },
            "s0",
        ),
    ],
)
def test_bad_metadata_is_refused_but_spoils_no_level(changes, cause):
    name = by_hand(**changes)
    with refused(name, cause):
        xentcli.softmax(name, axis=0, output="p.zarr", ome=True)
    assert xentcli.softmax(f"{name}/0", axis=0, indices=True).classes == 3


def test_an_array_outside_any_image_needs_the_usual_names():
    with refused("no names for its axes"):
        xentcli.softmax(LOGITS, axis="c", output="p.zarr")
    with refused("no level", "t, c, z, y, x"):
        xentcli.softmax(LOGITS, axis=0, output="p.zarr", ome=True)
    forms.write_v3("x.zarr", LOGITS, (1, 5, 6, 8), dimension_names=list("czyx"))
    xentcli.softmax("x.zarr", axis="c", output="p.zarr", ome=True)
    assert xentcli.softmax("p.zarr", axis="c", from_probs=True, indices=True).classes == 3


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_outputs_keep_coordinates_but_not_what_describes_the_values(zarr_format):
    of_values = {"valid_range": [-9, 9], "units": "logits", "window": {"min": -9}, "long_name": "logits"}
    coordinates = {
        "class": ["sky", "sea", "land"],
        "z": 0.5 * np.arange(5),
        "area": (("y", "x"), sample((6, 8))),
        "prior": ("class", [0.5, 0.3, 0.2]),
        "step": 7,
    }
    variable = (("class", "z", "y", "x"), LOGITS, of_values | {"model": "tiny", "scale": [4, 4, 40]})
    dataset = xarray.Dataset({"logits": variable}, coordinates)
    dataset.to_zarr("d.zarr", zarr_format=zarr_format, consolidated=False)
    for group in ("d.zarr", "out.zarr"):
        outputs = {"output": f"{group}/p", "indices": f"{group}/best"}
        xentcli.softmax("d.zarr/logits", axis="class", strict=True, **outputs)
        xentcli.softmax("d.zarr/logits", axis="class", top_k=3, output=f"{group}/top")
        xentcli.softmax("d.zarr/logits", axis="class", classes=2, output=f"{group}/some")
        found = xarray.open_zarr(group, consolidated=False, chunks=None)
        assert found.p.coords.equals(dataset.logits.coords)
        assert set(found.best.coords) == set(found.top.coords) == {"z", "area", "step"}
        assert (found.top.dims[0], found.some.dims[0]) == ("top_3", "class_2")
        assert found.p.attrs == {"model": "tiny", "scale": [4, 4, 40]}
    dataset.assign_coords(z=np.ones(5)).to_zarr("e.zarr", zarr_format=zarr_format, consolidated=False)
    with refused("out.zarr/other", "coordinate z"):
        xentcli.softmax("e.zarr/logits", axis="class", output="out.zarr/other")


@each_version
def test_a_bioformats2raw_root_and_a_label_image_in_a_group_of_its_own(version):
    zarr_format = {"0.4": 2, "0.5": 3}[version]
    root = zarr.create_group("x.zarr", zarr_format=zarr_format, attributes={"bioformats2raw.layout": 3})
    root.create_group("OME", attributes={"series": ["0"]})
    write_image("levels.ome.zarr", LOGITS, version=version)
    xentcli.softmax("levels.ome.zarr", output="x.zarr/0", log=True, ome=True)
    zarr.create_array("x.zarr/0/1", data=LOGITS[..., ::2], zarr_format=zarr_format)
    xentcli.softmax("x.zarr", indices="x.zarr/0/labels/orig/0", ome=True)
    attributes = dict(zarr.open_group("x.zarr/0/labels").attrs)
    assert attributes.get("ome", attributes)["labels"] == ["orig/0"]
    assert xentcli.loss("x.zarr", "x.zarr/0/labels/orig/0").accuracy == 1
    xentcli.softmax("levels.ome.zarr", output="x.zarr/1", ome=True)
    with refused("x.zarr holds", "name one"):
        xentcli.softmax("x.zarr", output=True)
