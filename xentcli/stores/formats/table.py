"""Every format that xent reads or writes. A new one is a module and a row here."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.paths import suffix
from xentcli.stores.protocol import Container, Output, OutputSpec


def _load(function: str) -> Any:
    module, _, name = function.partition(":")
    return getattr(import_module(f"xentcli.stores.{module}"), name)


class Format(NamedTuple):
    """Its functions are given as `module:name` within `xentcli.stores`, and imported only when used."""

    title: str
    # Of a file in this format; none if it is a folder.
    suffixes: tuple[str, ...]
    # (name, path) -> Container
    reader: str
    # (OutputSpec) -> Output; None if the format is only read.
    writer: str | None = None
    # (path) -> whether that folder is in this format
    folder_test: str | None = None

    def open(self, name: str, path: str) -> Container:
        read: Callable[[str, str], Container] = _load(self.reader)
        return read(name, path)

    def plan(self, spec: OutputSpec) -> Output:
        write: Callable[[OutputSpec], Output] = _load(str(self.writer))
        output = write(spec)
        for tensor in spec.wanted.values():
            like = tensor.like
            # Only Zarr of the input's own version gets all that says how its numbers are packed.
            if like.packing and tensor.kept and not (like.zarr and like.zarr.format == output.format):
                output.doubts += (
                    f"{like.name} {like.packing}, which {spec.name} would not say; save it unpacked",
                )
        return output

    def claims_folder(self, path: str) -> bool:
        return self.folder_test is not None and _load(self.folder_test)(path)


ZARR = Format(
    "Zarr",
    (),
    "formats.zarr.tree:open_zarr",
    "formats.zarr.output:ZarrOutput",
    "paths:is_zarr_folder",
)
MODEL_FOLDER = Format(
    "a model folder",
    (),
    "formats.model_folder.source:ModelFolder",
    "formats.model_folder.output:ModelFolderOutput",
    "formats.model_folder.files:is_model_folder",
)
HDF5 = Format("HDF5", (".h5", ".hdf5"), "formats.hdf5:open_hdf5")
FORMATS = (
    Format(".npy", (".npy",), "formats.npy:open_npy", "formats.npy:NpyOutput"),
    Format(".npz", (".npz",), "formats.npz:open_npz"),
    Format(
        ".safetensors",
        (".safetensors",),
        "formats.safetensors:SafetensorsFile",
        "formats.safetensors:SafetensorsOutput",
    ),
    HDF5,
    ZARR,
    Format("zipped Zarr", (".zip",), "formats.zarr.zipped:open_zipped_zarr"),
    MODEL_FOLDER,
)
PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
SAVE_NUMBERS = "load its numbers in Python, and save them with numpy.save"
# By their endings, files that are not read: what each is, and the module and the call that give its array.
CONVERSIONS = {
    (".txt", ".dat", ".tsv", ".txt.gz", ".tsv.gz"): ("text", "", ""),
    (".csv", ".csv.gz"): ("CSV", "", ""),
    (".nc",): ("classic NetCDF", "", ""),
    (".tif", ".tiff"): ("TIFF", "tifffile", "tifffile.imread({name!r})"),
    (".nii", ".nii.gz"): ("NIfTI", "nibabel", "numpy.asarray(nibabel.load({name!r}).dataobj)"),
}


def file_format(name: str) -> Format | None:
    return next((each for each in FORMATS if suffix(name) in each.suffixes), None)


def folder_format(path: str) -> Format | None:
    return next((each for each in FORMATS if each.claims_folder(path)), None)


def refuse_pointer(name: str, start: bytes) -> None:
    """`start` is the first bytes of a file that could not be read."""
    if start.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{name} is a Git LFS pointer, not the data; fetch that with git lfs pull")


def input_format(name: str, path: str) -> Format:
    """The format of a file or folder that exists. Raises, with a way to convert it, if it has none."""
    if os.path.isdir(path):
        if (found := folder_format(path)) is None:
            raise BadInputError(_unread_folder(name, path))
        return found
    if not os.path.isfile(path):
        raise BadInputError(f"{name} is not a regular file; save the tensor to one")
    with open(path, "rb", buffering=0) as file:
        refuse_pointer(name, start := file.read(64))
        if found := file_format(name):
            return found
        # HDF5 goes by many suffixes, and may follow a block of the user's. MATLAB's has its axes reversed.
        starts = (os.pread(file.fileno(), 8, offset) for offset in (0, *(512 << n for n in range(12))))
        if b"\x89HDF\r\n\x1a\n" in starts and not start.startswith(b"MATLAB"):
            return HDF5
    raise BadInputError(_unread_file(name))


def _unread_file(name: str) -> str:
    if suffix(name) in PICKLES:
        return (
            f"{name} is pickled data, which is never loaded; save it with safetensors.torch.save_file "
            "or numpy.save"
        )
    for endings, (kind, module, call) in CONVERSIONS.items():
        if ending := next(filter(name.lower().endswith, endings), None):
            target = f"{name[: -len(ending)]}.npy"
            code = f"import numpy, {module}; numpy.save({target!r}, {call.format(name=name)})"
            remedy = f"convert it in Python: {code}" if module else SAVE_NUMBERS
            return f"{name} is {kind}, which xent does not read; {remedy}"
    return f"{name} is of no known format; use {', '.join(each.title for each in FORMATS)}"


def _unread_folder(name: str, path: str) -> str:
    if os.path.exists(os.path.join(path, "pytorch_model.bin")):
        return f"{name} holds pickled weights, which are never loaded; save it as safetensors"
    if suffix(name) == ".zarr":
        return f"{name} has no Zarr metadata; name an array inside it, or save it again"
    return (
        f"{name} is a folder with no Zarr metadata and no model.safetensors; name a tensor, "
        f"or a quoted pattern such as '{name}/*.npy'"
    )
