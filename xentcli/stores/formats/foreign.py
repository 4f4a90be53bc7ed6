"""Files that xent does not read, and how to turn each into one that it does."""

import os

from xentcli.errors import BadInputError
from xentcli.stores.formats.table import FORMATS
from xentcli.stores.paths import suffix

PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
# Endings: what such a file is, the module that reads it, and the expression that gives its array.
CONVERSIONS = {
    (".txt", ".dat", ".tsv", ".txt.gz", ".tsv.gz"): ("text", "", "numpy.loadtxt({name!r}{header})"),
    (".csv", ".csv.gz"): ("CSV", "", "numpy.loadtxt({name!r}, delimiter=','{header})"),
    (".tif", ".tiff"): ("TIFF", "tifffile", "tifffile.imread({name!r})"),
    (".nii", ".nii.gz"): ("NIfTI", "nibabel", "numpy.asarray(nibabel.load({name!r}).dataobj)"),
}


def _starts_with_headings(path: str) -> bool:
    if suffix(path) == ".gz" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        words = file.readline(256).replace(b",", b" ").split()
    try:
        float(words[0] if words else 0)
    except ValueError:
        return True
    return False


def unread_file(name: str, path: str) -> BadInputError:
    if suffix(name) in PICKLES:
        return BadInputError(
            f"{name} is pickled data, which is never loaded; save it with safetensors.torch.save_file "
            "or numpy.save"
        )
    for endings, (kind, module, expression) in CONVERSIONS.items():
        if ending := next(filter(name.lower().endswith, endings), None):
            header = ", skiprows=1" if not module and _starts_with_headings(path) else ""
            array, target = expression.format(name=name, header=header), f"{name[: -len(ending)]}.npy"
            modules = ", ".join(filter(None, ("numpy", module)))
            return BadInputError(
                f"{name} is {kind}, which xent does not read; convert it in Python: "
                f"import {modules}; numpy.save({target!r}, {array})"
            )
    return BadInputError(f"{name} is of no known format; use {', '.join(each.title for each in FORMATS)}")


def unread_folder(name: str, path: str) -> BadInputError:
    if os.path.exists(os.path.join(path, "pytorch_model.bin")):
        return BadInputError(f"{name} holds pickled weights, which are never loaded; save it as safetensors")
    if suffix(name) == ".zarr":
        return BadInputError(f"{name} has no Zarr metadata; name an array inside it, or save it again")
    return BadInputError(
        f"{name} is a folder with no Zarr metadata and no model.safetensors; name a tensor, "
        f"or a quoted pattern such as '{name}/*.npy'"
    )
