"""A model folder as a container. The members of a subfolder are named `subfolder/tensor`."""

import json
import os
import re
from collections.abc import Iterator

from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.formats.model_folder.files import leading_files, part_folders, read_json_text, walk
from xentcli.stores.formats.safetensors import Shard, ShardMembers, TensorIndex, has_too_many_values
from xentcli.stores.io.headers import note_file
from xentcli.stores.paths import holds_weights, is_zarr_folder
from xentcli.stores.protocol import Container

# Removing this from the name of an index leaves the name of a file of weights.
INDEX_ENDING = r"(\.(?!bin|safetensors|h5|msgpack)\w+)?\.index(\.\w+)?\.json$"
MAX_TENSORS = 250_000
TOO_MANY = f"has over {MAX_TENSORS:,} tensors, the limit; split it into several models"


def read_index(name: str, path: str) -> dict[str, str]:
    """Maps each tensor of an index to its file. It is empty if `path` is not an index."""
    if not path.endswith(".json"):
        return {}
    if has_too_many_values(text := read_json_text(name, path)):
        raise BadInputError(f"{name} {TOO_MANY}")
    try:
        listed: dict[str, str] = json.loads(text)["weight_map"]
        files = set(listed.values())
        if not files or any(os.path.basename(file) != file or "\0" in file for file in files):
            raise ValueError
    except JSON_ERRORS:
        raise BadInputError(f"{name} is damaged; download or save the model again") from None
    return listed


class ModelFolder(Container):
    path: str

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, {}, path)
        for entry in filter(os.DirEntry.is_file, os.scandir(path)):
            note_file(entry.path)
        self.leading = leading_files(path)
        if not self.leading:
            raise BadInputError(
                f"{name} holds no weights in safetensors files; save the model as safetensors"
            )
        # The keys are paths relative to this folder.
        self.shards: dict[str, Shard] = {}
        for folder, file in self.leading.items():
            self.shards |= reversed(list(self._open_shards(os.path.join(folder, ""), file)))
        self.members = ShardMembers(shards := list(self.shards.values()))
        self.metadata = shards[0].metadata

    def _open_shards(self, prefix: str, leading: str) -> Iterator[tuple[str, Shard]]:
        """Opens the last shard first: transformers takes a repeated tensor from it, despite the index."""
        name, seen = self.name, set[str]()
        listed = read_index(f"{name}/{leading}", f"{self.path}/{leading}")
        room = MAX_TENSORS - sum(len(shard.tensors) for shard in self.shards.values())
        for file in sorted({prefix + each for each in listed.values()}, reverse=True) or [leading]:
            if not os.path.isfile(path := f"{self.path}/{file}"):
                raise BadInputError(f"{name}/{file} is missing; download or save the model again")
            shard = Shard(f"{name}/{file}", path, prefix)
            if not seen.isdisjoint(shard.tensors):
                shard.tensors = TensorIndex(item for item in shard.tensors.items() if item[0] not in seen)
            seen.update(shard.tensors)
            if len(seen) > room:
                raise BadInputError(f"{name} {TOO_MANY}")
            yield file, shard
        if (key := min(listed.keys() - seen, default=None)) is not None:
            raise BadInputError(
                f"{name}/{prefix}{listed[key]} lacks {key}, which the index lists; save the model again"
            )

    def unread_weights(self) -> Iterator[str]:
        read = {*self.shards, *self.leading.values()}
        for folder, files in walk(self.path, lambda path: not path.startswith(".") and "/." not in path):
            if folder and is_zarr_folder(os.path.join(self.path, folder)):
                yield folder.partition("/")[0]
            else:
                yield from (f for f in files if f not in read and holds_weights(re.sub(INDEX_ENDING, "", f)))

    def depends_on(self, unread: str) -> bool:
        folder, file = os.path.split(unread)
        is_weights = bool(folder) or file.startswith("pytorch_model")
        return is_weights and folder not in self.leading and folder in part_folders(self.path)
