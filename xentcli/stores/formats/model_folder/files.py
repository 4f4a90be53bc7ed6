"""Which files of a folder are its model's weights."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from xentcli.errors import BadInputError

# What transformers, diffusers, PEFT and Mistral call their weights. Of several, the first counts.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model", "consolidated")
# A variant's name, such as fp16, may stand before or after `safetensors`, or after `index`.
_VARIANT = r"(?:\.(?!safetensors|index)(\w+))?"
_LEADING_FILE = rf"({'|'.join(STEMS)}){_VARIANT}\.safetensors(?:{_VARIANT}(\.index){_VARIANT}\.json)?"
# These list the subfolders that are parts of one model, for diffusers and for sentence-transformers.
PIPELINE, MODULES = "model_index.json", "modules.json"
MAX_JSON_BYTES = 32 << 20


class LeadingFile(NamedTuple):
    """A file of weights, or the index of their shards. They sort in the order that loaders prefer."""

    has_variant: bool
    stem: int
    # The most precise variant comes first.
    is_narrow: bool
    is_index: bool
    name: str


def leading_file(folder: str) -> LeadingFile | None:
    found = []
    for name in os.listdir(folder):
        if name.startswith(STEMS) and (match := re.fullmatch(_LEADING_FILE, name)):
            variant = match[2] or match[3] or match[5]
            found.append(
                LeadingFile(bool(variant), STEMS.index(match[1]), variant != "fp32", bool(match[4]), name)
            )
    return min(found, default=None)


def is_model_folder(path: str) -> bool:
    if os.path.lexists(os.path.join(path, "model.safetensors")) or os.path.isfile(
        os.path.join(path, PIPELINE)
    ):
        return True
    return os.path.isdir(path) and os.access(path, os.R_OK) and leading_file(path) is not None


def read_json_text(name: str, path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise BadInputError(f"{name} is past the limit of 32 MiB; download or save the model again")
        return file.read()


def components(path: str) -> Iterator[tuple[str, LeadingFile]]:
    """The folder itself as "", and the subfolders that it lists, where these hold weights."""
    listed = {entry for entry in _listed_subfolders(path) if isinstance(entry, str)}
    for folder in ["", *sorted(listed.intersection(os.listdir(path)))]:
        if os.path.isdir(inner := os.path.join(path, folder)) and (file := leading_file(inner)):
            yield folder, file


def _listed_subfolders(path: str) -> list[Any]:
    """A list that cannot be read lists nothing. Those subfolders are then reported as unread weights."""
    found: list[Any] = []
    for file in (PIPELINE, MODULES):
        try:
            with open(os.path.join(path, file), "rb") as stream:
                listing = json.loads(stream.read(1 << 20))
            found += list(listing) if file == PIPELINE else [module["path"] for module in listing]
        except (OSError, ValueError, TypeError, LookupError, RecursionError):
            continue
    return found


def all_files(folder: str) -> Iterator[str]:
    """Relative paths, through links too, since a model cache is made of them."""
    for parent, _, files in os.walk(folder, followlinks=True):
        prefix = "" if parent == folder else os.path.relpath(parent, folder)
        yield from (os.path.join(prefix, file) for file in files)
