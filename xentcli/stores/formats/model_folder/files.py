"""Which files of a folder are its model's weights."""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xentcli.errors import JSON_ERRORS, BadInputError

# What transformers, diffusers, PEFT and Mistral call their weights. Of several, the first counts.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model", "consolidated")
# A variant's name, such as fp16, may stand before or after `safetensors`, or after `index`.
_VARIANT = r"(?:\.(?!safetensors|index)(\w+))?"
_LEADING_FILE = rf"({'|'.join(STEMS)}){_VARIANT}\.safetensors(?:{_VARIANT}(\.index){_VARIANT}\.json)?"
# These list the subfolders that are parts of one model, for diffusers and for sentence-transformers.
PIPELINE, MODULES = "model_index.json", "modules.json"
CONFIG = "config.json"
MAX_JSON_BYTES = 32 << 20


class LeadingFile(NamedTuple):
    """A file of weights, or the index of their shards. They sort in the order that loaders prefer."""

    has_variant: bool
    stem: int
    # False for the variant fp32, so that it comes before fp16.
    is_narrow: bool
    is_index: bool
    name: str


def leading_file(folder: str) -> LeadingFile | None:
    names = os.listdir(folder)
    if CONFIG in names and (named := _named_in_config(folder)):
        return LeadingFile(False, 0, True, named.endswith(".index.json"), named)
    found = []
    for name in names:
        if name.startswith(STEMS) and (match := re.fullmatch(_LEADING_FILE, name)):
            variant = match[2] or match[3] or match[5]
            found.append(
                LeadingFile(bool(variant), STEMS.index(match[1]), variant != "fp32", bool(match[4]), name)
            )
    return min(found, default=None)


def _named_in_config(folder: str) -> str | None:
    """The file that transformers loads in place of the usual ones, if the config names one."""
    path = os.path.join(folder, CONFIG)
    try:
        text = read_json_text(path, path)
        named = json.loads(text).get("transformers_weights") if b"transformers_weights" in text else None
    except (OSError, *JSON_ERRORS):
        return None
    if named is None:
        return None
    file = os.path.normpath(str(named))
    if not re.fullmatch(r"(?!/|\.\./)[^\0]*\.safetensors(\.index\.json)?", file):
        raise BadInputError(
            f"{path} has transformers_weights {named}, which is no safetensors file in its folder; "
            "save the model again as safetensors"
        )
    return file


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
    """The parts that hold weights."""
    for folder in part_folders(path):
        if os.path.isdir(inner := os.path.join(path, folder)) and (file := leading_file(inner)):
            yield folder, file


def part_folders(path: str) -> list[str]:
    """The folder itself as "", and the subfolders that it lists. A list that cannot be read lists none."""
    found: list[Any] = []
    for file in (PIPELINE, MODULES):
        try:
            with open(os.path.join(path, file), "rb") as stream:
                listing = json.loads(stream.read(1 << 20))
            found += list(listing) if file == PIPELINE else [module["path"] for module in listing]
        except (OSError, *JSON_ERRORS):
            continue
    return ["", *(entry for entry in sorted(os.listdir(path)) if entry in found)]


def walk(folder: str, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, list[str]]]:
    """Each wanted folder with its wanted files, as relative paths. A model cache's links are followed."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        prefix = "" if parent == folder else os.path.relpath(parent, folder)
        folders[:] = [each for each in folders if is_wanted(os.path.join(prefix, each))]
        yield prefix, list(filter(is_wanted, (os.path.join(prefix, file) for file in files)))


def all_files(folder: str, is_wanted: Callable[[str], bool] = bool) -> Iterator[str]:
    return (file for _, files in walk(folder, is_wanted) for file in files)
