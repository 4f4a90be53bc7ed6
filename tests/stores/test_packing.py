"""Packed and missing values, with xarray as the oracle."""

import h5py
import numpy as np
import oracle
import pytest
import xarray
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore")
LOGITS = sample((6, 5), "float64")
LOGITS[1, 2] = np.nan
ENCODINGS = {
    "packed": {"dtype": "i2", "scale_factor": 0.001, "add_offset": 2.5, "_FillValue": -9999},
    "single": {"dtype": "i2", "scale_factor": np.float32(0.01), "missing_value": 32767},
    "unsigned": {
        "dtype": "i1",
        "_Unsigned": "true",
        "scale_factor": 0.1,
        "add_offset": -12,
        "_FillValue": -1,
    },
    "float": {"dtype": "f4", "_FillValue": -9999.9},
}


def saved(form, values, encoding, name="x"):
    """Its name, and what xarray reads there."""
    variable = xarray.Variable(("row", "k")[: values.ndim], values, encoding=encoding)
    if form != "hdf5":
        dataset = xarray.Dataset({"v": variable}, {"row": np.arange(len(values))})
        dataset.to_zarr(name := f"{name}.zarr", zarr_format=form, consolidated=False)
        return name, xarray.open_zarr(name, consolidated=False)["v"].values
    stored = xarray.conventions.encode_cf_variable(variable)
    with h5py.File(name := f"{name}.h5", "w") as file:
        file["v"] = stored.values
        # netCDF-4 stores a number as an array of one.
        file["v"].attrs.update({k: v if isinstance(v, str) else np.ravel(v) for k, v in stored.attrs.items()})
    return name, xarray.decode_cf(xarray.Dataset({"v": stored}))["v"].values


each_form = pytest.mark.parametrize("form", [2, 3, "hdf5"])


@each_form
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_logits_are_what_xarray_reads(form, encoding):
    name, expected = saved(form, LOGITS, ENCODINGS[encoding])
    assert np.isnan(expected).sum() == 1
    result = xentcli.softmax(name, output="p.zarr")
    found = forms.read("p.zarr")
    assert (found.dtype, result.nonfinite) == (expected.dtype, 1)
    np.testing.assert_allclose(found, oracle.softmax(expected), rtol=2e-6)
    assert not {*ENCODINGS[encoding]} & {*zarr.open_array("p.zarr").attrs}


def test_more_values_than_are_unpacked_at_once():
    stored = np.random.default_rng(0).integers(-99, 99, (9000, 11), "i1")
    zarr.create_array("x.zarr", data=stored, chunks=(700, 11), attributes={"scale_factor": 0.03})
    oracle.assert_close(xentcli.softmax("x.zarr", output=True).output, oracle.softmax(stored * 0.03))


@each_form
def test_a_missing_label_or_mask_leaves_its_row_out(form):
    logits, encoding = sample((6, 5)), {"dtype": "u1", "_FillValue": 255}
    labels, _ = saved(form, np.array([0, np.nan, 2, 3, 4, 0]), encoding, "labels")
    mask, _ = saved(form, np.array([1, 1, np.nan, 0, 1, 1]), encoding, "mask")
    expected = oracle.loss(logits, np.array([0, -100, -100, -100, 4, 0])).output
    for options in ({}, {"ignore_index": 255}):
        oracle.assert_close(xentcli.loss(logits, labels, mask=mask, output=True, **options).output, expected)


@pytest.mark.parametrize(("fill", "zarr_format"), [(0, 2), (1, 2), (-np.inf, 2), (-7, 3)])
def test_a_plain_fill_value_is_an_ordinary_value(fill, zarr_format):
    logits = sample((2, 3))
    logits[0, 1] = fill
    attributes = {"_ARRAY_DIMENSIONS": ["row", "k"], "scale_factor": [2, 2], "add_offset": 0}
    zarr.create_array("x.zarr", data=logits, fill_value=fill, zarr_format=zarr_format, attributes=attributes)
    oracle.assert_close(xentcli.softmax("x.zarr", output=True).output, oracle.softmax(logits))
    oracle.assert_same_bits(forms.values("x.zarr", logits), logits)


@each_form
@pytest.mark.parametrize("encoding", ["packed", "float"])
def test_packed_arrays_are_not_combined(form, encoding):
    name, _ = saved(form, LOGITS, ENCODINGS[encoding])
    with refused(f"{name}/v", "unpacked"):
        xentcli.update(f"{name}/v", f"{name}/v", op="add", output="sum.zarr")
    with refused(f"{name}/v", "unpacked"):
        xentcli.merge([f"{name}/v"] * 2, output="mean.zarr")


@pytest.mark.parametrize("form", [2, 3])
def test_a_kept_member_keeps_its_meaning_or_is_refused(form):
    name, expected = saved(form, LOGITS, ENCODINGS["packed"])
    xarray.Dataset({"w": ("n", np.ones(3))}).to_zarr(name, mode="a", consolidated=False)
    options = {"op": "add", "exclude": ["v", "row"]}
    xentcli.update(name, name, output="sum.zarr", **options)
    np.testing.assert_array_equal(xarray.open_zarr("sum.zarr", consolidated=False)["v"], expected)
    for output in ({"output": "sum.safetensors"}, {"output": "other.zarr", "zarr_format": 5 - form}):
        with refused(f"{name}/v", "would not say"):
            xentcli.update(name, name, **output, **options)


@pytest.mark.parametrize("fill", [0, 7])
def test_an_ordinary_fill_value_does_not_become_a_missing_one(fill):
    zarr.create_array("x.zarr", data=np.array([0.0, 7.0]), fill_value=fill, zarr_format=2)
    xentcli.update("x.zarr", np.zeros(2), op="add", output="g.zarr/v")
    assert xarray.open_zarr("g.zarr", consolidated=False)["v"].values.tolist() == [0, 7]
