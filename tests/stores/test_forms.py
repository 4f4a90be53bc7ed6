"""Every way to store a tensor gives what the array itself gives."""

import os
from pathlib import Path

import numpy as np
import oracle
import pytest
from stores import forms
from stores.forms import FORMS, refused, sample

import xentcli
from xentcli.ops.info import info

each_form = pytest.mark.parametrize("form", FORMS)
# These differ from another form only in how they are named.
RENAMED = (
    "npy in capitals",
    "npy with brackets",
    "model",
    "model member",
    "zarr member",
    "zarr zipped member",
)
SHAPE, ROWS = (5, 3, 7), (5, 3)
LABELS = np.arange(15).reshape(ROWS) % 7


INPUTS = {
    "logits": sample(SHAPE),
    "other": sample(SHAPE, seed=1),
    "dense": oracle.stored(oracle.softmax(sample(SHAPE, seed=2)), "float32"),
    "labels": LABELS.astype(np.int16),
    "mask": LABELS != 3,
    "weights": np.abs(sample(ROWS, "float64")),
    "classes": np.abs(sample((7,), "float16")),
}


def results(logits, other, dense, labels, mask, weights, classes):
    weighted = {"mask": mask, "sample_weights": weights, "class_weights": classes, "reduction": "mean"}
    sparse = xentcli.loss(logits, labels, output=True, backprop=True, shift=True, **weighted)
    compared = xentcli.compare(logits, other, labels=labels, mask=mask, output=True)
    return [
        xentcli.softmax(logits, output=True).output,
        *(sparse.output, sparse.backprop, sparse.loss_mean),
        xentcli.loss(logits, dense, backprop=True, **weighted).backprop,
        *(compared.output, compared.candidate_perplexity),
        xentcli.update(logits, other, op="lerp", scale=0.3, output=True).output,
    ]


@pytest.fixture(scope="module")
def results_of_arrays():
    return results(**INPUTS)


@each_form
def test_every_input_of_every_command(form, results_of_arrays):
    names = {key: FORMS[form](key, array) for key, array in INPUTS.items()}
    for actual, expected in zip(results(**names), results_of_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("form", [form for form in FORMS if form not in RENAMED])
def test_every_dtype_is_read_bit_for_bit(form):
    for dtype in ("bfloat16", "float16", "float64", "complex64", "int64", "uint8"):
        bits = np.random.default_rng(0).integers(0, 120, (3, 2, 16), np.uint8)
        array = bits.view(oracle.FLOATS.get(dtype, dtype))
        assert forms.values(FORMS[form](dtype, array), array).tobytes() == array.tobytes()


@each_form
def test_info(form):
    (tensor,) = info([FORMS[form]("x", sample(SHAPE, "bfloat16"))])["tensors"]
    assert (tensor["shape"], tensor["dtype"]) == (list(SHAPE), "bfloat16")
    assert (tensor["chunks"] is not None) == ("zarr" in form or "hdf5 compressed" in form)


@pytest.fixture(scope="module")
def large_logits():
    """With their softmax along each axis."""
    logits = sample((40, 130, 110))
    return logits, [xentcli.softmax(logits, axis=axis, output=True).output for axis in range(3)]


# One form for each way in which a flat file's bytes are reached.
@pytest.mark.parametrize(
    "form", ["npy", "npy fortran", "hdf5", "npz member", "npz compressed", "pattern of npy"]
)
def test_flat_files_stream_in_blocks_along_any_axis(form, large_logits):
    name = FORMS[form]("x", large_logits[0])
    for axis, expected in enumerate(large_logits[1]):
        result = xentcli.softmax(name, axis=axis, output=True, memory="2MiB", threads=2, as_given=True)
        assert result.blocks > 1
        np.testing.assert_allclose(result.output, expected, 2e-5)


def test_a_void_npy_is_bfloat16():
    header = b"{'descr': '<V2', 'fortran_order': False, 'shape': (4,)}\n"
    start = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header
    Path("x.npy").write_bytes(start + bytes.fromhex("0000803F00404040"))
    assert forms.values("x.npy", np.zeros(4)).tolist() == [0, 1, 2, 3]


def test_fortran_order_is_honoured():
    np.save("x.npy", np.asfortranarray(np.arange(12.0).reshape(3, 4)))
    assert forms.values("x.npy", np.zeros((3, 4)))[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, array := sample(SHAPE), version)
    np.testing.assert_array_equal(forms.values("x.npy", array), array)


def test_labels_as_people_save_them():
    logits = sample(SHAPE)
    expected = oracle.loss(logits, LABELS)
    integers = [f"{order}{kind}{size}" for order in "<>" for kind in "iu" for size in (1, 2, 4, 8)]
    plain = [LABELS.astype(dtype) for dtype in integers] + [oracle.stored(LABELS, f) for f in oracle.FLOATS]
    one_hot = [np.eye(7, dtype=dtype)[LABELS] for dtype in (bool, "u1", "i8", "f2", "f8")]
    for labels in (*plain, *(labels[..., None] for labels in plain[-6:]), *one_hot):
        np.save("labels.npy", labels)
        result = xentcli.loss(logits, "labels.npy", output=True, backprop=True)
        oracle.assert_close(result.output, expected.output)
        oracle.assert_close(result.backprop, expected.backprop)
        compared = xentcli.compare(logits, logits, labels="labels.npy")
        assert compared.reference_perplexity == pytest.approx(float(expected.perplexity), 1e-5)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("u1", 156), ("i1", -1), ("u8", 2**64 - 100), ("f4", 1.5), ("f4", np.nan), ("i8", 2**32)],
)
def test_a_label_is_judged_by_its_value_not_its_bits(dtype, value):
    labels = LABELS.astype(dtype)
    labels[3, 1] = value
    np.save("labels.npy", labels)
    with refused("labels.npy", f"label {value} at [3, 1]"):
        xentcli.loss(sample(SHAPE), "labels.npy", output="loss.npy")


@pytest.mark.parametrize(
    "write", [forms.write_npz, forms.write_safetensors, forms.write_model, forms.write_group]
)
def test_a_container_lists_its_members(write):
    ending = {forms.write_npz: ".npz", forms.write_safetensors: ".safetensors"}.get(write, "")
    name = write(f"x{ending}", {"first": sample(SHAPE), "second": sample(SHAPE)})
    with refused(name, "first, second", f"{name}/first"):
        xentcli.softmax(name, output=True)
    with refused(name, "no member third", "first, second"):
        xentcli.softmax(f"{name}/third", output=True)


def test_what_is_no_tensor_is_refused_with_a_remedy():
    np.save("objects.npy", np.array([[1], [1, 2]], object))
    np.savez("mixed.npz", objects=np.array([{}]), text=np.array(["a"]), x=sample(SHAPE))
    for folder in ("folder", "bare.zarr", "old"):
        os.mkdir(folder)
    for file in ("x.pt", "x.xyz", "old/pytorch_model.bin"):
        Path(file).write_text("1")
    os.mkfifo("pipe.npy")
    remedies = {
        "objects.npy": "never loaded",
        "mixed.npz/objects": "never loaded",
        "mixed.npz/text": "convert",
        "x.pt": "save_file",
        "old": "safetensors",
        "x.xyz": "no known format",
        "folder": "folder/*.npy",
        "bare.zarr": "no Zarr metadata",
        "pipe.npy": "not a regular file",
        "absent.npy": "does not exist",
        forms.write_npy("x.CSV", np.ones(2)): "numpy.save",
        "absent_*.npy": "matches nothing",
    }
    for name, remedy in remedies.items():
        with refused(name, remedy):
            xentcli.softmax(name, output="out.npy")
    assert xentcli.softmax("mixed.npz/x", output=True).rows == 15


@pytest.mark.parametrize("name", ["it's.ome.tif", "x.nii.gz"])
def test_a_foreign_file_gets_a_line_that_converts_it(name):
    array = sample((3, 4), "float64")
    if name.endswith(".tif"):
        pytest.importorskip("tifffile").imwrite(name, array)
    else:
        pytest.importorskip("nibabel").Nifti1Image(array, np.eye(4)).to_filename(name)
    with pytest.raises(xentcli.XentError, match="does not read") as caught:
        xentcli.softmax(name, output=True)
    exec(str(caught.value).partition("Python: ")[2], {})
    oracle.assert_same_bits(forms.values("*.npy", array), array)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_flat_outputs_open_elsewhere(dtype):
    logits = sample(SHAPE, dtype)
    expected = xentcli.loss(logits, LABELS, output=True, backprop=True)
    xentcli.loss(logits, LABELS, output="a/b/loss.safetensors", backprop="backprop.safetensors")
    oracle.assert_same_bits(forms.read("a/b/loss.safetensors")["loss"], expected.output)
    oracle.assert_same_bits(forms.read("backprop.safetensors")["backprop"], expected.backprop)
    xentcli.loss(logits, LABELS, backprop="backprop.NPY")
    oracle.assert_same_bits(forms.read("backprop.NPY"), expected.backprop)


@pytest.mark.parametrize("name", ["out.npz", "out.pt", "out", "out.safetensors/member"])
def test_an_output_needs_a_format_that_is_written(name):
    with refused(name):
        xentcli.softmax(sample(SHAPE), output=name)
