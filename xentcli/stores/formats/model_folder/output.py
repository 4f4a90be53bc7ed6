"""A model folder written anew: the same shards with new values, and copies of its other files."""

import json
import os
import re
from collections import Counter
from math import prod

from xentcli.dtypes import FLOATS, dtype_name, is_float
from xentcli.stores.formats.model_folder.files import (
    CONFIG,
    is_model_folder,
    leading_files,
    read_json_text,
    walk,
)
from xentcli.stores.formats.model_folder.source import ModelFolder, read_index
from xentcli.stores.formats.safetensors import FileLayout
from xentcli.stores.io.durable import remove_file
from xentcli.stores.io.permissions import copy_mode, copy_with_mode
from xentcli.stores.protocol import Output, OutputSpec, Wanted

# A config is edited as text, so that all else in it stays as it was. Its parts may have their own dtypes.
CONFIG_DTYPE = rf'("(?:torch_)?dtype"\s*:\s*)"(?:{"|".join(FLOATS)})"'.encode()


def _new_dtype(tensors: list[Wanted]) -> str | None:
    """The dtype that most floats have, if any tensor was converted to it."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[dtype_name(tensor.dtype)] += prod(tensor.shape) * is_float(tensor.dtype)
    converted = {dtype_name(tensor.dtype) for tensor in tensors if tensor.dtype != tensor.like.dtype}
    return next((name for name, _ in counts.most_common(1) if name in converted), None)


class ModelFolderOutput(Output):
    is_folder = True

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec.name)
        assert isinstance(spec.origin, ModelFolder)
        self.origin, self.source, self.carries = spec.origin, spec.origin.path, spec.layout.carries
        self.layouts: dict[str, FileLayout] = {}
        # The tensors of each part of the model, keyed by its folder.
        self.tensors: dict[str, list[Wanted]] = {folder: [] for folder in self.origin.leading}
        for file, shard in self.origin.shards.items():
            inside = {key: spec.wanted[shard.prefix + key] for key in shard.tensors}
            layout = self.layouts[file] = FileLayout(self.name, self.place, file, inside, shard.metadata)
            self.sinks |= {shard.prefix + key: sink for key, sink in layout.sinks.items()}
            self.tensors[shard.prefix.rstrip("/")] += inside.values()

    def create(self) -> None:
        for folder, files in walk(self.source, self.carries):
            os.mkdir(new := os.path.join(self.place.root, folder))
            if folder:
                copy_mode(os.path.join(self.source, folder), new)
            for file in files:
                if file not in self.layouts:
                    copy_with_mode(os.path.join(self.source, file), os.path.join(self.place.root, file))
        for file, layout in self.layouts.items():
            layout.create(os.path.join(self.place.root, file))

    def seal(self) -> None:
        for folder, leading in self.origin.leading.items():
            if leading.endswith(".json"):
                self._update_index(leading, folder)
            config = os.path.join(folder, CONFIG)
            if (dtype := _new_dtype(self.tensors[folder])) and os.path.isfile(f"{self.source}/{config}"):
                self._rewrite(config, re.sub(CONFIG_DTYPE, rf'\1"{dtype}"'.encode(), self._original(config)))

    def _update_index(self, file: str, folder: str) -> None:
        old, index = (json.loads(self._original(file)) for _ in range(2))
        layouts = {path: each for path, each in self.layouts.items() if os.path.dirname(path) == folder}
        for path, layout in layouts.items():
            index["weight_map"] |= dict.fromkeys(layout.sinks, os.path.basename(path))
        if isinstance(index.get("metadata"), dict):
            index["metadata"]["total_size"] = sum(layout.data_bytes for layout in layouts.values())
        if index != old:
            self._rewrite(file, json.dumps(index, indent=2).encode())

    def _original(self, file: str) -> bytes:
        return read_json_text(path := os.path.join(self.source, file), path)

    def _rewrite(self, file: str, text: bytes) -> None:
        # Remove the copy first, since it has its original's mode, which may be read-only.
        remove_file(path := os.path.join(self.place.root, file))
        with open(path, "wb") as stream:
            stream.write(text)
        copy_mode(os.path.join(self.source, file), path)

    def obstacle(self, path: str) -> str | None:
        if not is_model_folder(path):
            return "it is a folder of other files"
        lost = {file for _, files in walk(path) for file in files}
        lost -= {file for _, files in walk(self.source, self.carries) for file in files}
        for folder, leading in leading_files(path).items():
            if folder in self.origin.leading:
                shards = read_index(f"{self.name}/{leading}", os.path.join(path, leading)).values()
                lost -= {leading, *(os.path.join(folder, shard) for shard in shards)}
        return f"it holds other files, such as {min(lost)}" if lost else None
