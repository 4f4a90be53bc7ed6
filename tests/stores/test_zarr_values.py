"""What is stored is not always the value: lossy codecs, packed values and fill values."""

import os

import numcodecs
import numpy as np
import pytest
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
LOSSY = {
    "fixedscaleoffset": ("f4", {"offset": 0, "scale": 1000, "dtype": "f4", "astype": "i2"}),
    "quantize": ("f4", {"digits": 1, "dtype": "f4"}),
    "bitround": ("f4", {"keepbits": 3}),
    "astype": ("f4", {"encode_dtype": "f2", "decode_dtype": "f4"}),
    "delta": ("f4", {"dtype": "f4"}),
    "delta into a narrower type": ("i4", {"dtype": "i4", "astype": "i1"}),
}


def filtered(name, array, kind, settings, layout):
    v3 = {"name": f"numcodecs.{kind}", "configuration": settings}
    options = {
        "v2": {"zarr_format": 2, "filters": [numcodecs.get_codec({"id": kind} | settings)]},
        "v3": {"filters": [v3]},
        "shards": {"filters": [v3], "shards": (4,)},
    }
    zarr.create_array(name, data=array, chunks=(2,), **options[layout])


@pytest.mark.parametrize("layout", ["v2", "v3", "shards"])
@pytest.mark.parametrize("codec", LOSSY)
def test_no_update_in_place_goes_through_a_lossy_codec(codec, layout):
    (dtype, settings), kind = LOSSY[codec], codec.split()[0]
    filtered("q.zarr", np.full(4, 30, dtype), kind, settings, layout)
    update = np.array([5, 500, 5, 5], dtype)
    with refused("q.zarr", kind, "use output"):
        xentcli.update("q.zarr", update, op="add", in_place=True)
    xentcli.update("q.zarr", update, op="add", output="sum.zarr")
    assert forms.read("sum.zarr").tolist() == [35, 530, 35, 35]


@pytest.mark.parametrize("layout", ["v2", "v3"])
def test_differences_of_integers_are_exact(layout):
    filtered("q.zarr", np.array([-128, 120, 0, 1], "i1"), "delta", {"dtype": "i1"}, layout)
    xentcli.update("q.zarr", np.full(4, 7, "i1"), op="add", in_place=True)
    assert zarr.open_array("q.zarr")[...].tolist() == [-121, 127, 7, 8]


@pytest.mark.parametrize("write", [forms.write_v2, forms.write_v3])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fill_value_keeps_the_sign_of_its_zero(write, dtype):
    write("x.zarr", array := sample((1,), dtype), [1])
    forms.edit_json("x.zarr/.zarray" if write is forms.write_v2 else "x.zarr/zarr.json", fill_value=-0.0)
    os.remove("x.zarr/0" if write is forms.write_v2 else "x.zarr/c/0")
    assert forms.values("x.zarr", array).tobytes() == bytes(array.itemsize - 1) + b"\x80"
