"""Detecting, mostly from names, checkpoints that would come out broken though their shapes agree."""

import re
from collections.abc import Collection, Iterable, Iterator

from xentcli.errors import BadInputError
from xentcli.ops.members.formula import Formula
from xentcli.stores.inputs import listing
from xentcli.stores.protocol import Container, Source

# How GPTQ, AWQ, bitsandbytes, compressed-tensors, quanto, MLX and float8 models name a weight and its scale.
WEIGHT_ENDINGS = ("weight", "qweight", "weight_packed", "packed", "blocks", "kernel", "data", "w", "q")
SCALE = r"(.*?)[._/]*(?:scale(?:s|_inv|_weight)?|absmax|SCB)"
PLAIN_WEIGHT = r"(?:weight|weight_packed|kernel)$"
# Buffers that are stored as bytes, and are no weights.
MASK = r"(?:bias|mask|ids|index|indices)$"
LOW_RANK_FACTOR = r"(?<![a-z])(?:lora[._](?:embedding_)?|(?:lokr|hada)_w[12]_)([ABab]|down|up)(?:$|[./])"
OTHER_ADAPTER = r"ia3_l|vera_lambda|oft_[rR]\b|prompt_embeddings"
EMBEDDINGS = r"embed|wte|shared|tok_emb|word_emb"
HEAD = r"(?:lm_head|decoder|embed_out|proj_out|output)\.weight$"


def _is_coded(source: Source) -> bool:
    """Whether its values may be quantised weights, which mean something only with a scale."""
    if source.opaque:
        return re.match(r"(?i)f(loat)?[468]", source.opaque) is not None
    return source.dtype.kind in "iu" and (source.dtype.itemsize == 1 or len(source.shape) > 1)


def _scaled_weights(names: Iterable[str], coded: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields the name of each quantised member that has a scale, and that scale's name."""
    for name in names:
        if found := re.fullmatch(SCALE, name[-200:]):
            stem = name[:-200] + found[1]
            layer = stem.removesuffix("weight").rstrip("._/")
            starts = (
                [each + mark for each in (layer, stem) for mark in (".", "_", "/", "._")] if layer else [""]
            )
            spellings = [stem, *(start + ending for start in starts for ending in WEIGHT_ENDINGS)]
            yield from ((key, name) for key in dict.fromkeys(spellings) if key in coded and key != name)


def refuse_quantised(checkpoint: Container, combined: Collection[str], formula: Formula) -> None:
    """Weights and their scales must be left alone together, or replaced together."""
    coded = {key for key, source in checkpoint.chosen.items() if _is_coded(source)}
    replaces = formula.op == "assign" and not formula.is_scaled
    touched: dict[str, str] = {}
    for weight, scale in _scaled_weights(checkpoint.chosen if coded else (), coded):
        chosen = weight in combined, scale in combined
        if any(chosen) and not (replaces and all(chosen)):
            touched[weight] = f"{weight} (with {scale})"
    for key in sorted(coded) if formula.is_scaled else ():
        if re.search(PLAIN_WEIGHT, key) and key in combined:
            touched.setdefault(key, key)
    if touched:
        raise BadInputError(
            f"{checkpoint.name} holds quantised weights, whose stored codes cannot be combined: "
            f"{listing(list(touched.values()), 3)}; dequantise the checkpoints first, or keep each weight "
            "and its scale with --exclude"
        )


def may_be_weight(key: str, integers: Source) -> bool:
    """Whether these integers look like a weight, and not like a counter, a mask or a table of positions."""
    is_narrow = integers.dtype.kind in "iu" and integers.dtype.itemsize <= 2
    return is_narrow and len(integers.shape) > 1 and not re.search(MASK, key)


def coordinates(checkpoint: Container) -> set[str]:
    """The members that label the axes of others, as xarray stores them. A sum of them would mean nothing."""
    found = set()
    for key, source in checkpoint.chosen.items():
        group, slash, name = key.rpartition("/")
        if source.dimension_names == (name,):
            found.add(key)
        if source.zarr and isinstance(listed := source.zarr.attributes.get("coordinates"), str):
            found.update(group + slash + each for each in listed.split())
    return found


def is_of_adapter(key: str) -> bool:
    return re.search(f"{LOW_RANK_FACTOR}|{OTHER_ADAPTER}", key) is not None


def multiplied_factors(keys: Iterable[str]) -> list[str]:
    """Lists low-rank adapters' factors if both sides are present. Averaging one side alone is sound."""
    sides = {key: found[1] for key in keys if (found := re.search(LOW_RANK_FACTOR, key))}
    return list(sides) if len(set(sides.values())) > 1 else []


def tied_copy(holder: Container, names: Iterable[str]) -> tuple[str, list[str]] | None:
    """Finds among `names` a head that may be tied, and returns it with the embeddings of its shape."""
    members = holder.chosen
    for name in names:
        if re.search(HEAD, name):
            shape = members[name].shape
            alike = [key for key in members if re.search(EMBEDDINGS, key) and members[key].shape == shape]
            if len(shape) == 2 and (alike := [key for key in alike if key != name]):
                return name, alike
    return None
