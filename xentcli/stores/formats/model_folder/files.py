"""Which files of a folder are its model's weights."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from xentcli.errors import JSON_ERRORS, BadInputError

# The file names that transformers, diffusers, PEFT and Mistral give weights, in order of preference.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model", "consolidated")
# A variant's name, such as fp16, may stand before or after `safetensors`, or after `index`.
_VARIANT = r"(?:\.(?!safetensors|index)(\w+))?"
_LEADING_FILE = rf"({'|'.join(STEMS)}){_VARIANT}\.safetensors(?:{_VARIANT}(\.index){_VARIANT}\.json)?"
# These list the subfolders that are parts of one model, for diffusers and for sentence-transformers.
PIPELINE, MODULES = "model_index.json", "modules.json"
CONFIG = "config.json"
MAX_JSON_BYTES = 32 << 20


def leading_file(folder: str) -> str | None:
    """Finds the file that loaders open first: the weights or, if it ends in .json, their index."""
    names = os.listdir(folder)
    if CONFIG in names and (named := _named_in_config(folder)):
        return named
    found = []
    for name in names:
        if name.startswith(STEMS) and (match := re.fullmatch(_LEADING_FILE, name)):
            variant, is_index = match[2] or match[3] or match[5], bool(match[4])
            found.append((bool(variant), STEMS.index(match[1]), variant != "fp32", is_index, name))
    return min(found)[-1] if found else None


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
    if os.path.lexists(f"{path}/model.safetensors") or os.path.isfile(f"{path}/{PIPELINE}"):
        return True
    return os.path.isdir(path) and os.access(path, os.R_OK) and leading_file(path) is not None


def read_json_text(name: str, path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise BadInputError(f"{name} is past the limit of 32 MiB; download or save the model again")
        return file.read()


def leading_files(path: str) -> dict[str, str]:
    """Maps each folder that holds weights to its `leading_file`. All paths are relative to `path`."""
    folders = (each for each in part_folders(path) if os.path.isdir(f"{path}/{each}"))
    return {
        each: os.path.join(each, file) for each in folders if (file := leading_file(os.path.join(path, each)))
    }


def part_folders(path: str) -> list[str]:
    """Lists "" for the folder itself, and the subfolders that a readable PIPELINE or MODULES names."""
    found: list[Any] = []
    for file in (PIPELINE, MODULES):
        with suppress(OSError, *JSON_ERRORS):
            listing = json.loads(read_json_text(file, os.path.join(path, file)))
            found += list(listing) if file == PIPELINE else [module["path"] for module in listing]
    return ["", *(entry for entry in sorted(os.listdir(path)) if entry in found)]


def walk(folder: str, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, list[str]]]:
    """Yields each wanted folder and its wanted files, as relative paths. Links are followed."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        prefix = "" if parent == folder else os.path.relpath(parent, folder)
        folders[:] = [each for each in folders if is_wanted(os.path.join(prefix, each))]
        yield prefix, list(filter(is_wanted, (os.path.join(prefix, file) for file in files)))
