"""A model folder written anew: the same shards with new values, and copies of its other files."""

import json
import os
import re
from collections import Counter
from math import prod

from xentcli.dtypes import FLOATS, dtype_name, is_float
from xentcli.stores.formats.model_folder.files import (
    CONFIG,
    all_files,
    components,
    is_model_folder,
    read_json_text,
    walk,
)
from xentcli.stores.formats.model_folder.source import Component, ModelFolder, read_index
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
        self.source, self.carries = str(spec.origin.path), spec.layout.carries
        self.layouts: dict[str, FileLayout] = {}
        # By file: what an index is the index of, and the new dtype for a config to name.
        self.indexed: dict[str, list[str]] = {}
        self.config_dtypes: dict[str, str] = {}
        for component in spec.origin.components:
            self._plan_component(component, spec.wanted)

    def _plan_component(self, component: Component, wanted: dict[str, Wanted]) -> None:
        tensors: list[Wanted] = []
        for file, old in component.shards.items():
            inside = {key: wanted[old.shard.prefix + key] for key in old.shard.table.rows}
            layout = self.layouts[file] = FileLayout(self.name, self.place, file, inside, old.metadata)
            self.sinks |= {old.shard.prefix + key: sink for key, sink in layout.sinks.items()}
            tensors += inside.values()
        if component.index_file:
            self.indexed[component.index_file] = list(component.shards)
        config = os.path.join(component.folder, CONFIG)
        if (dtype := _new_dtype(tensors)) and os.path.isfile(os.path.join(self.source, config)):
            self.config_dtypes[config] = dtype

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
        for file, shards in self.indexed.items():
            old, index = (json.loads(self._original(file)) for _ in range(2))
            for shard in shards:
                index["weight_map"] |= dict.fromkeys(self.layouts[shard].sinks, os.path.basename(shard))
            if isinstance(index.get("metadata"), dict):
                index["metadata"]["total_size"] = sum(self.layouts[shard].data_bytes for shard in shards)
            if index != old:
                self._rewrite(file, json.dumps(index, indent=2).encode())
        for file, dtype in self.config_dtypes.items():
            self._rewrite(file, re.sub(CONFIG_DTYPE, rf'\1"{dtype}"'.encode(), self._original(file)))

    def _original(self, file: str) -> bytes:
        return read_json_text(path := os.path.join(self.source, file), path)

    def _rewrite(self, file: str, text: bytes) -> None:
        # Removed first: it has its original's mode, which may be read-only.
        remove_file(path := os.path.join(self.place.root, file))
        with open(path, "wb") as stream:
            stream.write(text)
        copy_mode(os.path.join(self.source, file), path)

    def obstacle(self, path: str) -> str | None:
        if not is_model_folder(path):
            return "it is a folder of other files"
        replaceable = set(all_files(self.source, self.carries))
        for folder, leading in components(path):
            file = os.path.join(folder, leading.name)
            shards = read_index(f"{self.name}/{file}", os.path.join(path, file)) if leading.is_index else {}
            if any(os.path.dirname(ours) == folder for ours in self.layouts):
                replaceable |= {file, *(os.path.join(folder, shard) for shard in shards.values())}
        lost = set(all_files(path)) - replaceable
        return f"it holds other files, such as {min(lost)}" if lost else None
