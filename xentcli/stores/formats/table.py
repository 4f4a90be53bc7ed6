"""Every format that xent reads or writes. A new one is a module and a row here."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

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
        return write(spec)

    def claims_folder(self, path: str) -> bool:
        return self.folder_test is not None and _load(self.folder_test)(path)


ZARR = Format(
    "Zarr",
    (),
    "formats.zarr.tree:open_zarr",
    "formats.zarr.writing.output:ZarrOutput",
    "paths:is_zarr_folder",
)
MODEL_FOLDER = Format(
    "a model folder",
    (),
    "formats.model_folder.source:ModelFolder",
    "formats.model_folder.output:ModelFolderOutput",
    "formats.model_folder.files:is_model_folder",
)
FORMATS = (
    Format(".npy", (".npy",), "formats.npy:open_npy", "formats.npy:NpyOutput"),
    Format(".npz", (".npz",), "formats.zip.npz:open_npz"),
    Format(
        ".safetensors",
        (".safetensors",),
        "formats.safetensors.source:SafetensorsFile",
        "formats.safetensors.output:plan_safetensors",
    ),
    Format("HDF5", (".h5", ".hdf5"), "formats.hdf5:Hdf5File"),
    ZARR,
    Format("zipped Zarr", (".zip",), "formats.zip.zarr:open_zipped_zarr"),
    MODEL_FOLDER,
)


def file_format(name: str) -> Format | None:
    return next((each for each in FORMATS if suffix(name) in each.suffixes), None)


def folder_format(path: str) -> Format | None:
    return next((each for each in FORMATS if each.claims_folder(path)), None)
