"""Every format that xent reads or writes. A new one is a module and a row here."""

import os
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, cast

from xentcli.errors import BadInputError
from xentcli.stores.paths import is_zarr_folder, suffix
from xentcli.stores.protocol import Container, Output, OutputSpec


@cache
def _load(function: str) -> Any:
    module, _, name = function.partition(":")
    return getattr(import_module(f"xentcli.stores.formats.{module}"), name)


class Format(NamedTuple):
    """A format's functions are given as `module:name` within this package, and imported only when used."""

    title: str
    # Empty if the format is a folder.
    suffixes: tuple[str, ...]
    # (name, path) -> Container
    reader: str
    # (OutputSpec) -> Output; None if the format is only read.
    writer: str | None = None

    def open(self, name: str, path: str) -> Container:
        return cast(Container, _load(self.reader)(name, path))

    def plan(self, spec: OutputSpec) -> Output:
        return cast(Output, _load(str(self.writer))(spec))


ZARR = Format("Zarr", (), "zarr.tree:open_zarr", "zarr.output:ZarrOutput")
MODEL_FOLDER = Format(
    "a model folder", (), "model_folder.source:ModelFolder", "model_folder.output:ModelFolderOutput"
)
HDF5 = Format("HDF5", (".h5", ".hdf5"), "hdf5:open_hdf5")
FORMATS = (
    Format(".npy", (".npy",), "npy:open_npy", "npy:NpyOutput"),
    Format(".npz", (".npz",), "npz:open_npz"),
    Format(
        ".safetensors", (".safetensors",), "safetensors:open_safetensors", "safetensors:SafetensorsOutput"
    ),
    HDF5,
    ZARR,
    Format("zipped Zarr", (".zip",), "zarr.zipped:open_zipped_zarr"),
    MODEL_FOLDER,
)
BY_SUFFIX = {ending: each for each in FORMATS for ending in each.suffixes}
PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
# Image formats that xent does not read, with the module and call that convert them, for the message.
CONVERSIONS = {
    (".tif", ".tiff"): ("tifffile", "tifffile.imread({!r})"),
    (".nii", ".nii.gz"): ("nibabel", "numpy.asarray(nibabel.load({!r}).dataobj)"),
}


def file_format(name: str) -> Format | None:
    return BY_SUFFIX.get(suffix(name))


def folder_format(path: str) -> Format | None:
    if is_zarr_folder(path):
        return ZARR
    from xentcli.stores.formats.model_folder.files import is_model_folder

    return MODEL_FOLDER if is_model_folder(path) else None


def refuse_pointer(name: str, start: bytes) -> None:
    """Raises if `start`, the first bytes of a file that could not be read, shows a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{name} is a Git LFS pointer, not the data; fetch that with git lfs pull")


def open_file(name: str, path: str) -> Container:
    """Opens a file of any known format. For another, the error says how to convert it."""
    try:
        if found := file_format(name) or (_is_hdf5(path) and HDF5):
            return found.open(name, path)
        raise BadInputError(_why_unread(name))
    except BadInputError:
        with open(path, "rb") as file:
            refuse_pointer(name, file.read(64))
        raise


def _is_hdf5(path: str) -> bool:
    """Looks for HDF5's signature, which may follow a user block. MATLAB's files have reversed axes."""
    with open(path, "rb") as file:
        starts = [os.pread(file.fileno(), 8, offset) for offset in (0, *(512 << n for n in range(12)))]
    return b"\x89HDF\r\n\x1a\n" in starts and not starts[0].startswith(b"MATLAB")


def _why_unread(name: str) -> str:
    if suffix(name) in PICKLES:
        return (
            f"{name} is pickled data, which is never loaded; save it with safetensors.torch.save_file "
            "or numpy.save"
        )
    for endings, (module, call) in CONVERSIONS.items():
        if ending := next(filter(name.lower().endswith, endings), None):
            target = f"{name[: -len(ending)]}.npy"
            code = f"import numpy, {module}; numpy.save({target!r}, {call.format(name)})"
            return f"{name} is an image that xent does not read; convert it in Python: {code}"
    return (
        f"{name} is of no known format, as text, CSV and classic NetCDF are not read; save its numbers with "
        f"numpy.save, or use {', '.join(each.title for each in FORMATS[1:])}"
    )


def open_tensor_folder(name: str, path: str) -> Container:
    if found := folder_format(path):
        return found.open(name, path)
    if os.path.exists(os.path.join(path, "pytorch_model.bin")):
        raise BadInputError(f"{name} holds pickled weights, which are never loaded; save it as safetensors")
    if suffix(name) == ".zarr":
        raise BadInputError(f"{name} has no Zarr metadata; name an array inside it, or save it again")
    raise BadInputError(
        f"{name} is a folder with no Zarr metadata and no model.safetensors; name a tensor, "
        f"or a quoted pattern such as '{name}/*.npy'"
    )
