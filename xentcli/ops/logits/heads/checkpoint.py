"""The model folder that `--head` points into, and its `config.json`."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.formats.model_folder import files
from xentcli.stores.io.failures import named_failure
from xentcli.stores.protocol import Container, Source, Unreadable


class ModelConfig(NamedTuple):
    # The file's name for messages, and its absolute path.
    name: str
    path: str
    settings: Mapping[str, Any]

    @property
    def model_type(self) -> str | None:
        return str(name) if (name := self.settings.get("model_type")) else None

    @property
    def vocabulary(self) -> int | None:
        size = self.section("text_config").settings.get("vocab_size", self.settings.get("vocab_size"))
        return size if type(size) is int else None

    def section(self, key: str) -> Self:
        """The settings under that key. Older configs of the same models have them at the top."""
        part = self.settings.get(key)
        return self._replace(settings=part) if isinstance(part, dict) else self

    def is_tied(self, section: str, default: bool) -> bool:
        """Multimodal models set tie_word_embeddings at the top, or among their language model's settings."""
        said = [each.settings.get("tie_word_embeddings") for each in (self, self.section(section))]
        return default if said == [None, None] else any(said)

    def positive(self, keys: str) -> float | None:
        """The value of the first of these keys that is not absent or null."""
        for key in keys.split():
            if (value := self.settings.get(key)) is None:
                continue
            if not (type(value) in (int, float) and 1e-30 <= value <= 1e30):
                raise BadInputError(
                    f"{self.name} has {key} {value!r}, which is no positive number; correct it"
                )
            return float(value)
        return None


class Checkpoint(NamedTuple):
    """The model that `--head` names. Naming one of its files brings in the members of the others too."""

    name: str
    members: Mapping[str, Source]
    # The member that was named, or that is the only one.
    selected: str | None
    config: ModelConfig
    is_adapter: bool = False


def checkpoint_of(given: Container) -> Checkpoint:
    name, path, members = given.name, given.path or "", given.members
    selected = next(iter(given.chosen)) if len(given.chosen) == 1 else None
    if os.path.isfile(path) and (whole := _with_other_files(given, path)):
        name, path, members = os.path.dirname(name) or ".", os.path.dirname(path), whole
    elif not (path and files.is_model_folder(path)):
        return Checkpoint(name, members, selected, ModelConfig(name, "", {}))
    config = _read_config(os.path.join(name, files.CONFIG), os.path.join(path, files.CONFIG))
    is_adapter = os.path.exists(os.path.join(path, "adapter_config.json")) or any(
        ".lora_" in key for key in members
    )
    return Checkpoint(name, members, given.selected if config.model_type else selected, config, is_adapter)


def _with_other_files(given: Container, path: str) -> Mapping[str, Source] | None:
    """If this file holds some of a model's weights, returns all of that model's members."""
    name, (folder, file) = os.path.dirname(given.name) or ".", os.path.split(path)
    if not (file.endswith(".safetensors") and os.access(folder, os.R_OK)):
        return None
    from xentcli.stores.formats.model_folder.source import ModelFolder, read_index

    leading = files.leading_file(folder)
    listed = read_index(f"{name}/{leading}", os.path.join(folder, leading)) if leading else {}
    if file not in listed.values():
        # This also accepts a variant, such as model.fp16.safetensors.
        is_whole = re.split("[.-]", file)[0] in files.STEMS or leading == file
        return given.members if is_whole else None
    if all(os.path.isfile(os.path.join(folder, shard)) for shard in set(listed.values())):
        with named_failure(name):
            return ModelFolder(name, folder).members
    # Users often download only the shard that has the head.
    absent = {
        key: Unreadable(key, f"the head needs {key}, from {name}/{shard}; download all of the model")
        for key, shard in listed.items()
    }
    return absent | dict(given.members)


def _read_config(name: str, path: str) -> ModelConfig:
    if not os.path.lexists(path):
        return ModelConfig(name, "", {})
    try:
        return ModelConfig(name, path, {**json.loads(files.read_json_text(name, path))})
    except OSError as error:
        raise BadInputError(f"{name} cannot be read ({error.strerror}); check the file") from None
    except JSON_ERRORS:
        raise BadInputError(f"{name} is damaged; download or save the model again") from None
