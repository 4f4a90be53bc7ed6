"""What HDF5 has beyond the forms that every store is tested in."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
import zarr
from stores import forms
from stores.forms import refused, sample

import xentcli

LOGITS = sample((9, 4, 37))


@pytest.mark.parametrize("settings", [{}, {"compression": "lzf"}, {"fletcher32": True, "dtype": ">f4"}])
def test_chunks_stream_along_any_axis(settings):
    logits = sample((40, 60, 70))
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=logits, chunks=(7, 8, 3), **settings)
    for axis in (0, 2):
        result = xentcli.softmax("x.h5", axis=axis, output=f"{axis}.npy", memory="400KiB", threads=2)
        assert result.blocks > 1
        oracle.assert_close(np.load(f"{axis}.npy"), oracle.softmax(logits, axis=axis))


@pytest.mark.parametrize("fill_time", [h5py.h5d.FILL_TIME_IFSET, h5py.h5d.FILL_TIME_NEVER])
def test_absent_chunks_are_counted(fill_time):
    logits, properties = np.zeros_like(LOGITS), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((2, 4, 20))
    properties.set_fill_time(fill_time)
    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("x", LOGITS.shape, "f4", dcpl=properties)
        assert dataset.id.get_create_plist().get_fill_time() == fill_time
        dataset[2:8] = logits[2:8] = LOGITS[2:8]
        file.create_dataset("unwritten", (9, 4), "i4", fillvalue=2)
    result = xentcli.loss("x.h5/x", "x.h5/unwritten", output=True, missing="fill")
    oracle.assert_close(result.output, oracle.loss(logits, np.full((9, 4), 2)).output)
    assert result.missing_chunks == 4 + 1
    with pytest.raises(xentcli.XentError, match="x lacks chunks"):
        xentcli.loss("x.h5/x", "x.h5/unwritten")


def test_logits_that_were_never_written_are_absent():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", LOGITS.shape, "f4")
    with refused("x.h5/x", "missing"):
        xentcli.softmax("x.h5", output=True)
    assert not xentcli.softmax("x.h5", output=True, missing="skip").output.any()


def test_a_zarr_output_follows_the_chunks_and_the_labels_of_the_axes():
    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("x", data=LOGITS, chunks=(2, 4, 20))
        dataset.dims[0].label = "batch"
        file["time"] = np.arange(4)
        dataset.dims[1].attach_scale(file["time"])
    xentcli.softmax("x.h5/x", output="p.zarr")
    array = zarr.open_array("p.zarr")
    assert (array.chunks, array.metadata.dimension_names[:2]) == ((2, 4, 20), ("batch", "time"))


def test_links_and_odd_members():
    forms.write_hdf5("other.h5", {"x": LOGITS})
    with h5py.File("x.h5", "w") as file:
        file["in/x"], file["text"], file["nothing"] = LOGITS, ["a", "b"], h5py.Empty("f4")
        file["soft"], file["circle"], file["dangling"] = map(h5py.SoftLink, ("/in/x", "/", "/gone"))
        file["loop"], file["back"] = h5py.SoftLink("/back"), h5py.SoftLink("/loop")
        file["outside"] = h5py.ExternalLink("other.h5", "x")
        layout = h5py.VirtualLayout(LOGITS.shape, "f4")
        layout[...] = h5py.VirtualSource("gone.h5", "x", LOGITS.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("exotic", (4, 4), "f4", compression=32_766, allow_unknown_filter=True)
    for member in ("in", "in/x", "soft", "outside"):
        oracle.assert_same_bits(forms.values(f"x.h5/{member}", LOGITS), LOGITS)
    causes = {
        "text": "cannot compute",
        "nothing": "no shape",
        "dangling": "link to nothing",
        "loop": "to itself",
        "virtual": "other files",
        "exotic": "filter 32766",
    }
    for member, cause in causes.items():
        with refused(f"x.h5/{member}", cause):
            xentcli.softmax(f"x.h5/{member}", output=True)
    with refused("x.h5", "cannot write HDF5"):
        xentcli.update("x.h5/in/x", LOGITS, op="add", in_place=True)
    # No file is left open.
    h5py.File("x.h5", "w").close()


@pytest.mark.parametrize("user_block", [0, 1024])
def test_any_suffix_and_scales_that_are_no_members(user_block):
    with h5py.File("x.nc", "w", userblock_size=user_block) as file:
        file["logits"], file["time"] = LOGITS, np.arange(4.0)
        file["logits"].dims[1].attach_scale(file["time"])
    for name in ("x.nc", "x.nc/logits"):
        oracle.assert_close(xentcli.softmax(name, output=True).output, oracle.softmax(LOGITS))
    assert forms.values("x.nc/time", np.zeros(4)).tolist() == [0, 1, 2, 3]
    Path("x.nc").write_bytes(b"CDF\1" + bytes(40))
    with refused("x.nc", "classic NetCDF"):
        xentcli.softmax("x.nc", output=True)


SWMR_WRITER = """
import h5py
with h5py.File("x.h5", "w", libver="latest") as file:
    file.create_dataset("x", data=[[0.0, 2.0], [3.0, 1.0]], maxshape=(None, 2))
    file.swmr_mode = True
    print(flush=True)
    input()
"""


def test_a_file_that_is_still_growing():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SWMR_WRITER], **pipes) as writer:
        writer.stdout.readline()
        with refused("x.h5", "being written"):
            xentcli.softmax("x.h5", indices=True)
        writer.communicate(b"\n")
    assert xentcli.softmax("x.h5", indices=True).indices.tolist() == [1, 0]
