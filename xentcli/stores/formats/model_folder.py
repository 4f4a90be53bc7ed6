"""Hugging Face model folders: `model.safetensors`, or an index of shards, among other files."""

import json
import os
import shutil
from typing import Any

from xentcli.errors import BadInputError
from xentcli.stores.formats.safetensors import FileLayout, SafetensorsFile
from xentcli.stores.protocol import Container, Output, OutputSpec, Wanted

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def is_model_folder(path: str) -> bool:
    return any(os.path.lexists(os.path.join(path, file)) for file in (SINGLE, INDEX))


def _read_index(name: str, path: str) -> tuple[Any, dict[str, str]]:
    """The index, if it is what counts, and each listed tensor's shard."""
    # transformers too prefers the single file.
    if os.path.lexists(os.path.join(path, SINGLE)):
        return None, {}
    with open(os.path.join(path, INDEX), "rb") as file:
        try:
            index = json.load(file)
            listed = dict(index["weight_map"])
            if any(os.path.basename(shard) != shard or "\0" in shard for shard in listed.values()):
                raise ValueError
        except (ValueError, TypeError, LookupError, RecursionError):
            raise BadInputError(f"{name}/{INDEX} is damaged; download or save the model again") from None
    return index, listed


class ModelFolder(Container):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, {}, path)
        self.index, listed = _read_index(name, path)
        self.shards: dict[str, SafetensorsFile] = {}
        for file in sorted(set(listed.values())) if self.index else [SINGLE]:
            if not os.path.isfile(os.path.join(path, file)):
                raise BadInputError(f"{name}/{file} is missing; download or save the model again")
            shard = self.shards[file] = SafetensorsFile(f"{name}/{file}", os.path.join(path, file))
            if twice := shard.members.keys() & self.members.keys():
                raise BadInputError(f"{name}: {min(twice)} is in two shards; save the model again")
            self.members |= shard.members
        if absent := listed.keys() - self.members.keys():
            key = min(absent)
            raise BadInputError(
                f"{name}/{listed[key]} lacks {key}, which the index lists; save the model again"
            )
        self.metadata = next((shard.metadata for shard in self.shards.values()), None)


def _files(folder: str) -> set[str]:
    return {
        os.path.relpath(os.path.join(parent, file), folder)
        for parent, _, files in os.walk(folder, followlinks=True)
        for file in files
    }


class ModelFolderOutput(Output):
    is_folder = True

    def __init__(self, name: str, wanted: dict[str, Wanted], model: ModelFolder) -> None:
        super().__init__(name)
        self.source, self.index = str(model.path), model.index
        self.layouts = {
            file: FileLayout(
                name, self.place, file, {key: wanted[key] for key in shard.members}, shard.metadata
            )
            for file, shard in model.shards.items()
        }
        self.sinks = {key: sink for layout in self.layouts.values() for key, sink in layout.sinks.items()}
        self.resized = any(tensor.dtype != tensor.like.dtype for tensor in wanted.values())

    def create(self) -> None:
        # Contents without modes: a model cache's files are read-only.
        for parent, _, files in os.walk(self.source, followlinks=True):
            folder = os.path.normpath(os.path.join(self.place.root, os.path.relpath(parent, self.source)))
            os.mkdir(folder)
            for file in files:
                if parent != self.source or file not in self.layouts:
                    shutil.copyfile(os.path.join(parent, file), os.path.join(folder, file))
        for file, layout in self.layouts.items():
            layout.create(os.path.join(self.place.root, file))
        if self.resized and self.index and isinstance(self.index.get("metadata"), dict):
            total = {"total_size": sum(layout.data_bytes for layout in self.layouts.values())}
            with open(os.path.join(self.place.root, INDEX), "w") as index:
                json.dump(self.index | {"metadata": self.index["metadata"] | total}, index, indent=2)

    def obstacle(self, path: str) -> str | None:
        if not is_model_folder(path):
            return "it is a folder of other files"
        weights = {SINGLE, INDEX, *_read_index(self.name, path)[1].values()}
        lost = _files(path) - _files(self.source) - weights
        return f"it holds other files, such as {min(lost)}" if lost else None


def plan_model_folder(spec: OutputSpec) -> Output:
    assert isinstance(spec.origin, ModelFolder)
    return ModelFolderOutput(spec.name, spec.wanted, spec.origin)
