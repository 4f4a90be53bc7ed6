"""Axes that files name, and the coordinates along them."""

import h5py
import numpy as np
import pytest
import xarray
from stores.forms import refused

import xentcli
from xentcli.stores.axes import unlike_axes
from xentcli.stores.inputs import open_parts

pytestmark = pytest.mark.filterwarnings("ignore")
VALUES = np.random.default_rng(0).normal(size=(3, 3, 3))
DAYS = np.arange("2020-01-01", "2020-01-09", dtype="M8[D]").astype("M8[ns]")


def saved(path, dims, zarr_format=3, **coordinates):
    values = VALUES[(0,) * (3 - len(dims))]
    dataset = xarray.Dataset({"v": (dims, values)}, coordinates)
    dataset.to_zarr(path, zarr_format=zarr_format, consolidated=False)
    return open_parts(f"{path}/v", "logits").joined()


@pytest.mark.parametrize(
    ("dims", "axis"),
    [
        (("class", "y", "x"), 0),
        (("batch", "Vocab", "position"), 1),
        (("c", "y", "x"), 0),
        (("class", "x", "channel"), 0),
        (("sample", "channel", "label"), 2),
        (("sample", "label", "state"), 2),
        (("z", "y", "x"), 2),
    ],
)
def test_the_axis_that_a_file_names_is_the_default(tmp_path, dims, axis):
    name = saved(tmp_path / "a.zarr", dims).name
    for options, summed in (({}, axis), ({"axis": -1}, 2)):
        expected = np.exp(VALUES) / np.exp(VALUES).sum(summed, keepdims=True)
        np.testing.assert_allclose(xentcli.softmax(name, output=True, **options).output, expected, rtol=1e-12)


def test_axes_in_another_order_are_doubted(tmp_path):
    logits = saved(tmp_path / "a.zarr", ("class", "y", "x"))
    assert "(x, y)" in unlike_axes(logits, saved(tmp_path / "b.zarr", ("x", "y")), 0)
    assert "(y, class, x)" in unlike_axes(logits, saved(tmp_path / "c.zarr", ("y", "class", "x")))
    assert unlike_axes(logits, saved(tmp_path / "d.zarr", ("y", "x")), 0) is None
    assert unlike_axes(logits, saved(tmp_path / "e.zarr", ("row", "column")), 0) is None


@pytest.mark.parametrize("formats", [(2, 3), (3, 2)])
@pytest.mark.parametrize(
    ("one", "alike", "unlike"),
    [
        ([1, 2, 3], [1.0, 2.0, 3.0], [3, 2, 1]),
        ([0.1, 0.2, 0.3], np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3001]),
        (["cat", "dog", "öx"], np.array(["cat", "dog", "öx"], object), ["dog", "cat", "öx"]),
        (DAYS[:3], DAYS[:3], DAYS[3:6]),
    ],
    ids=["integers", "floats", "names", "days"],
)
def test_coordinates_are_compared_by_value(tmp_path, formats, one, alike, unlike):
    first = saved(tmp_path / "a.zarr", ("y", "x"), formats[0], x=one)
    assert unlike_axes(first, saved(tmp_path / "b.zarr", ("y", "x"), formats[1], x=alike)) is None
    assert unlike_axes(first, saved(tmp_path / "c.zarr", ("y", "x"), formats[1])) is None
    assert "coordinate x" in unlike_axes(first, saved(tmp_path / "d.zarr", ("y", "x"), formats[1], x=unlike))


@pytest.mark.parametrize(("ours", "other"), [([1, 2, 3], [2, 3, 4]), (["a", "b", "c"], ["b", "a", "c"])])
def test_dimension_scales_are_coordinates(tmp_path, ours, other):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"], file["x"] = VALUES[0], ours
        file["x"].make_scale()
        file["v"].dims[1].attach_scale(file["x"])
    first = open_parts(f"{tmp_path}/a.h5/v", "logits").joined()
    assert unlike_axes(first, saved(tmp_path / "b.zarr", ("y", "x"), x=ours)) is None
    assert "coordinate x" in unlike_axes(first, saved(tmp_path / "c.zarr", ("y", "x"), x=other))


def test_every_part_of_a_pattern_is_checked():
    names, dims = ["cat", "dog", "ox"], ("row", "class")
    for number in range(2):
        for name in "ab":
            saved(f"{name}{number}.zarr", dims, row=np.arange(3) + 3 * number, **{"class": names})
    assert xentcli.compare("a*.zarr/v", "b*.zarr/v").rows == 6
    saved("c0.zarr", dims, row=[0, 1, 2])
    saved("c1.zarr", dims, row=[4, 5, 6])
    with refused("coordinate row"):
        xentcli.compare("a*.zarr/v", "c*.zarr/v")
    saved("a2.zarr", dims, **{"class": names[::-1]})
    with refused("a2.zarr/v", "classes differently"):
        xentcli.softmax("a*.zarr/v", output=True)


def test_an_output_is_not_mislabelled_by_a_group_of_another_format():
    logits = saved("a.zarr", ("row", "k"), 2, row=[1, 2, 3]).name
    saved("same.zarr", ("row", "k"), 3, row=[1, 2, 3])
    saved("other.zarr", ("row", "k"), 3, row=[3, 2, 1])
    assert xentcli.softmax(logits, output="same.zarr/p").warnings == []
    with refused("other.zarr/p", "coordinate row"):
        xentcli.softmax(logits, output="other.zarr/p")
