"""Checks that several models' configs and vocabularies agree, so that their weights can be combined.

Libraries add, drop and move keys between versions. So each file is first brought to one flat form, and
then mostly only the keys that both files have are compared.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.formats.model_folder.files import CONFIG, part_folders
from xentcli.stores.protocol import Source

# Keys that say how a model was saved, is trained or is run, and not what it computes.
INCIDENTAL = (
    r"(^|\.)_|version|dtype|path|name_or|revision|architectures|auto_map|\.model_type|label2id|task|problem"
    r"|drop|init|use_cache|checkpointing|loss|mask_(time|feature)|spec_augment|jitter|noise|summary_"
    r"|token_id$|(bos|eos|pad)_(id|index)|suppress|forced_|unsloth|pretraining_tp|implementation|flash"
    r"|(^|\.)(max|min)_(length|new_tokens|position_embeddings|window_layers)|sample_size|force_upcast"
    r"|(^|\.)(do_sample|temperature|top_[kp]|early_stopping|no_repeat_ngram_size)$|beam|_penalty|chunk_size_"
    r"|output_(attentions|hidden|scores|router|past)|return_|inference_mode|target_modules|modules_to_save"
    r"|transformers(_weights|\.js)|torchscript|use_bfloat16"
)
# Versions of transformers write these keys differently, so they are compared only within a version.
BY_VERSION = r"layer_types|block_type|tie_word_embeddings"
# Within a version, these keys differ even if only one file has them, as the other uses the default.
WEIGHTY = r"rope|rotary|hidden_act|activation|_eps|scal(e|ing)|softcap|sliding_window"
SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "su": "longrope"}
SYNONYMS |= {"mrope": "default", "axial": "default"}
# A class or a token with such a name has no meaning of its own yet.
PLACEHOLDER = r"(?i)^LABEL_\d+$|^[<\[].*(reserved|unused|dummy|special_\d|control_\d)"
# The files that are compared, each with a pattern for the keys that matter.
SETTINGS = {
    CONFIG: "",
    "adapter_config.json": "^r$|alpha|rank_pattern|use_[a-z]+ora|fan_in_fan_out",
    "params.json": "rope|norm_eps|heads|sliding_window",
    "preprocessor_config.json": "image_mean|image_std|do_normalize|sampling_rate",
    "scheduler_config.json": "prediction_type",
}
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "added_tokens.json")


def first_conflict(
    folders: Sequence[tuple[str, str]], members: Mapping[str, Source], combined: Collection[str]
) -> str | None:
    """Describes the first conflict. `folders` has each input's name and path; `members` are the first's."""
    parts = {key.rpartition("/")[0] for key in combined}
    untouched = {key.rpartition("/")[0] for key in members} - parts - {""}
    for part in (each for each in part_folders(folders[0][1]) if each not in untouched):
        for file in (os.path.join(part, each) for each in (*SETTINGS, *VOCABULARIES)):
            copies = [(os.path.join(name, file), os.path.join(path, file)) for name, path in folders]
            for key, classes, conflict in _conflicts([each for each in copies if os.path.isfile(each[1])]):
                # Class names do not matter if the classifier is not among the combined tensors.
                if "id2label" not in key or any(members[each].shape[:1] == (classes,) for each in combined):
                    return conflict
    return None


def _conflicts(copies: list[tuple[str, str]]) -> Iterator[tuple[str, int, str]]:
    """Yields each key on which copies of a file disagree, the first's number of classes, and a message."""
    from filecmp import cmp

    others = [(name, path) for name, path in copies[1:] if not cmp(copies[0][1], path, shallow=False)]
    if not others:
        return
    first = _read(*copies[0])
    classes = sum("id2label." in key for key in first)
    # For each key, the first file that gives it a value, and that value.
    known = {key: (copies[0][0], value) for key, value in first.items() if not _is_placeholder(value)}
    for name, path in others:
        own = _read(name, path)
        version = own.get("transformers_version")
        same_version = version == first.get("transformers_version")
        if version and same_version:
            for key in (key for key in first.keys() ^ own.keys() if re.search(WEIGHTY, key)):
                known.setdefault(key, (copies[0][0], None))
                own.setdefault(key, None)
        for key, value in own.items():
            if _is_placeholder(value):
                continue
            holder, theirs = known.setdefault(key, (name, value))
            if theirs == value or re.search(INCIDENTAL, key):
                continue
            if same_version or not re.search(BY_VERSION, key):
                one, two = (json.dumps(each, ensure_ascii=False)[:60] for each in (theirs, value))
                yield key, classes, f"{key} is {one} in {holder} but {two} in {name}"


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and re.search(PLACEHOLDER, value) is not None


def _read(name: str, path: str) -> dict[str, Any]:
    file = os.path.basename(path)
    with open(path, "rb") as stream:
        data = stream.read()
    try:
        if file in VOCABULARIES:
            return {f"token {number}": token for number, token in _tokens(file, data)}
        # transformers 5 writes {"__float__": "Infinity"} where 4 wrote Infinity.
        settings = json.loads(data, parse_constant=str, object_hook=lambda each: each.get("__float__", each))
        return {key: value for key, value in _flattened(settings).items() if re.search(SETTINGS[file], key)}
    except JSON_ERRORS:
        raise BadInputError(f"{name} is damaged; download or save the model again") from None


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Flattens settings to dotted keys, without nulls. Keys that transformers moved get their old names."""
    settings = dict(settings)
    text = settings.pop("text_config", None) or {}
    rope = dict(settings.pop("rope_parameters", None) or settings.pop("rope_scaling", None) or {})
    rope |= rope.pop("full_attention", None) or {}
    if kind := rope.pop("type", "default" if "rope_theta" in settings else None):
        rope.setdefault("rope_type", kind)
    flat: dict[str, Any] = {}
    for key, value in (settings | rope).items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in _flattened(value).items()}
        elif value is not None:
            flat[key] = SYNONYMS.get(value, value) if isinstance(value, str) else value
    inner = _flattened(text) if text else {}
    return flat | {
        key: value for key, value in inner.items() if key != "model_type" and "id2label" not in key
    }


def _tokens(file: str, data: bytes) -> Iterator[tuple[int, str]]:
    if file == "vocab.txt":
        yield from enumerate(line.decode() for line in data.splitlines())
        return
    vocabulary = _entry(data, b"vocab") if file == "tokenizer.json" else json.loads(data)
    if isinstance(vocabulary, list):
        # A unigram model lists each token with its score.
        yield from enumerate(token for token, _ in vocabulary)
    else:
        yield from ((number, token) for token, number in vocabulary.items() if type(number) is int)
    if file == "tokenizer.json":
        yield from ((token["id"], token["content"]) for token in _entry(data, b"added_tokens"))


def _entry(data: bytes, key: bytes) -> Any:
    """Parses one entry of a tokenizer.json. It skips the merges, which would take hundreds of MB."""
    if (start := re.search(rb'"%s"\s*:\s*(?=[\[{])' % key, data)) is None:
        return []
    merges = re.compile(rb'"merges"\s*:\s*\[').search(data, start.end())
    return json.JSONDecoder().raw_decode(data[start.end() : merges.start() if merges else None].decode())[0]
