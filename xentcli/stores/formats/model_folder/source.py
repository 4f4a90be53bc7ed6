"""A model folder as a container. The members of a subfolder are named `subfolder/tensor`."""

import json
import os
import re
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.formats.model_folder.files import (
    LeadingFile,
    components,
    part_folders,
    read_json_text,
    walk,
)
from xentcli.stores.formats.safetensors import (
    MAX_TENSORS,
    SafetensorsFile,
    ShardMembers,
    has_too_many_values,
    too_many_tensors,
)
from xentcli.stores.io.headers import note_file
from xentcli.stores.paths import holds_weights, is_zarr_folder
from xentcli.stores.protocol import Container

# What makes the name of a file of weights the name of an index of such files.
INDEX_ENDING = r"(\.(?!bin|safetensors|h5|msgpack)\w+)?\.index(\.\w+)?\.json$"


class Component(NamedTuple):
    """The weights in one folder. Paths are relative to the model's."""

    folder: str
    index_file: str | None
    shards: dict[str, SafetensorsFile]


def read_index(name: str, path: str) -> dict[str, str]:
    """The file of each tensor that an index lists."""
    if has_too_many_values(text := read_json_text(name, path)):
        raise too_many_tensors(name)
    try:
        listed: dict[str, str] = json.loads(text)["weight_map"]
        files = set(listed.values())
        if not files or any(os.path.basename(file) != file or "\0" in file for file in files):
            raise ValueError
    except JSON_ERRORS:
        raise BadInputError(f"{name} is damaged; download or save the model again") from None
    return listed


def _open_component(name: str, path: str, folder: str, leading: LeadingFile, room: int) -> Component:
    """`room` is how many more tensors the model may have."""
    prefix = f"{folder}/" if folder else ""
    index = prefix + leading.name if leading.is_index else None
    listed = read_index(f"{name}/{index}", os.path.join(path, index)) if index else {}
    shards: dict[str, SafetensorsFile] = {}
    seen: set[str] = set()
    # Backwards, since transformers takes a tensor from the last shard that has it, whatever the index says.
    for file in (prefix + each for each in (sorted(set(listed.values()), reverse=True) or [leading.name])):
        if not os.path.isfile(os.path.join(path, file)):
            raise BadInputError(f"{name}/{file} is missing; download or save the model again")
        shards[file] = SafetensorsFile(f"{name}/{file}", os.path.join(path, file), prefix)
        shard = shards[file].shard
        if not seen.isdisjoint(shard.table.rows):
            # Files of one layout share their table.
            table = copy(shard.table)
            table.rows = {key: row for key, row in table.rows.items() if key not in seen}
            shards[file].shard = shard._replace(table=table)
        seen.update(shard.table.rows)
        if len(seen) > room:
            raise too_many_tensors(name)
    if (key := min((key for key in listed if key not in seen), default=None)) is not None:
        raise BadInputError(
            f"{name}/{prefix}{listed[key]} lacks {key}, which the index lists; save the model again"
        )
    return Component(folder, index, dict(reversed(shards.items())))


class ModelFolder(Container):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, {}, path)
        for entry in filter(os.DirEntry.is_file, os.scandir(path)):
            note_file(entry.path)
        self.components: list[Component] = []
        self.shards: dict[str, SafetensorsFile] = {}
        for folder, leading in components(path):
            self.components.append(
                _open_component(name, path, folder, leading, MAX_TENSORS - len(self.members))
            )
            self.shards |= self.components[-1].shards
            self.members = ShardMembers([file.shard for file in self.shards.values()])
        if not self.components:
            raise BadInputError(
                f"{name} holds no weights in safetensors files; save the model as safetensors"
            )
        self.metadata = next(iter(self.shards.values())).metadata

    def unread_weights(self) -> Iterator[str]:
        assert self.path is not None
        indexes = {component.index_file for component in self.components}
        for folder, files in walk(self.path, lambda path: not path.startswith(".") and "/." not in path):
            if folder and is_zarr_folder(os.path.join(self.path, folder)):
                yield folder.partition("/")[0]
                continue
            others = (file for file in files if file not in self.shards and file not in indexes)
            yield from (file for file in others if holds_weights(re.sub(INDEX_ENDING, "", file)))

    def depends_on(self, unread: str) -> bool:
        assert self.path is not None
        folder, file = os.path.split(unread)
        is_read = any(component.folder == folder for component in self.components)
        is_weights = folder or file.startswith("pytorch_model")
        return bool(is_weights) and not is_read and folder in part_folders(self.path)
