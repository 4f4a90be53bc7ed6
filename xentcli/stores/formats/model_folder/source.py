"""A model folder as a container. The members of a subfolder are named `subfolder/tensor`."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.formats.model_folder.files import LeadingFile, all_files, components, read_json_text
from xentcli.stores.formats.safetensors.header import MAX_TENSORS, too_many_tensors
from xentcli.stores.formats.safetensors.json_cursor import JSON_ERRORS, JsonCursor
from xentcli.stores.formats.safetensors.source import SafetensorsFile, ShardMembers
from xentcli.stores.formats.weight_files import holds_weights
from xentcli.stores.paths import ZARR_MARKERS
from xentcli.stores.protocol import Container


class Component(NamedTuple):
    """The weights in one folder. Paths are relative to the model's."""

    folder: str
    index_file: str | None
    shards: dict[str, SafetensorsFile]


def read_index(name: str, path: str) -> dict[str, str]:
    """The file of each tensor that an index lists."""
    cursor = JsonCursor(read_json_text(name, path))
    listed: dict[str, str] = {}
    files: dict[str, str] = {}
    try:
        for key in cursor.keys():  # noqa: SIM118
            if key != "weight_map":
                cursor.value(1 << 20)
                continue
            for count, tensor in enumerate(cursor.keys()):
                if count == MAX_TENSORS:
                    raise too_many_tensors(name)
                file = cursor.value()
                listed[tensor] = files.setdefault(file, file)
        cursor.expect_end()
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
    for file in (prefix + each for each in (sorted(set(listed.values())) or [leading.name])):
        if not os.path.isfile(os.path.join(path, file)):
            raise BadInputError(f"{name}/{file} is missing; download or save the model again")
        shards[file] = SafetensorsFile(f"{name}/{file}", os.path.join(path, file), prefix)
        keys = shards[file].shard.table.rows
        if twice := seen.intersection(keys):
            raise BadInputError(f"{name}: {prefix}{min(twice)} is in two shards; save the model again")
        seen.update(keys)
        if len(seen) > room:
            raise too_many_tensors(name)
    if (key := min((key for key in listed if key not in seen), default=None)) is not None:
        raise BadInputError(
            f"{name}/{prefix}{listed[key]} lacks {key}, which the index lists; save the model again"
        )
    return Component(folder, index, shards)


class ModelFolder(Container):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, {}, path)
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
        for file in all_files(self.path):
            if file in self.shards or os.path.dirname(file).startswith((".git", ".cache")):
                continue
            if holds_weights(file):
                yield file
            elif os.path.basename(file) in ZARR_MARKERS:
                yield file.partition("/")[0]
