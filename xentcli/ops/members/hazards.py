"""Checkpoints that would come out broken, though their shapes agree. Mostly there are only names to go by."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from xentcli.errors import BadInputError
from xentcli.ops.wording import counted
from xentcli.stores.inputs import listing
from xentcli.stores.protocol import Container, Source

# How GPTQ, AWQ, bitsandbytes, compressed-tensors, quanto, MLX and float8 models name a weight and its scale.
WEIGHT_ENDINGS = ("weight", "qweight", "weight_packed", "packed", "blocks", "kernel", "data", "w", "q")
SCALE = r"(.*?)[._/]*(?:scale(?:s|_inv|_weight)?|absmax|SCB)"
PLAIN_WEIGHT = r"(?:weight|weight_packed|kernel)$"
# Buffers that are stored as bytes, and are no weights.
MASK = r"(?:bias|mask|ids|index|indices)$"
LOW_RANK_FACTOR = r"(?:lora[._](?:embedding_)?|(?:lokr|hada)_w[12]_)([ABab]|down|up)(?:$|[./])"
EMBEDDINGS = r"embed|wte|shared"


def is_coded(source: Source) -> bool:
    """Its values may be codes for a weight, which mean something only with a scale."""
    if source.opaque:
        return re.match(r"(?i)f(loat)?[468]", source.opaque) is not None
    return source.dtype.kind in "iu" and (source.dtype.itemsize == 1 or len(source.shape) > 1)


def _scaled_weights(names: Iterable[str], coded: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each coded member that has a scale, with that scale."""
    for name in names:
        if found := re.fullmatch(SCALE, name[-200:]):
            stem = name[:-200] + found[1]
            layer = stem.removesuffix("weight").rstrip("._/")
            starts = (
                [each + mark for each in (layer, stem) for mark in (".", "_", "/", "._")] if layer else [""]
            )
            spellings = [stem, *(start + ending for start in starts for ending in WEIGHT_ENDINGS)]
            yield from ((key, name) for key in dict.fromkeys(spellings) if key in coded and key != name)


def refuse_quantised(
    checkpoint: Container, is_chosen: Callable[[str], bool], is_scaled: bool, replaces: bool
) -> None:
    """Weights and their scales must be left alone together, or replaced together."""
    coded = {key for key, source in checkpoint.chosen.items() if is_coded(source)}
    touched: dict[str, str] = {}
    for weight, scale in _scaled_weights(checkpoint.chosen if coded else (), coded):
        chosen = is_chosen(weight), is_chosen(scale)
        if any(chosen) and not (replaces and all(chosen)):
            touched[weight] = f"{weight} (with {scale})"
    for key in sorted(coded) if is_scaled else ():
        if re.search(PLAIN_WEIGHT, key) and is_chosen(key):
            touched.setdefault(key, key)
    if touched:
        raise BadInputError(
            f"{checkpoint.name} holds quantised weights, whose stored codes cannot be combined: "
            f"{listing(list(touched.values()), 3)}; dequantise the checkpoints first, or keep each weight "
            "and its scale with --exclude"
        )


def may_be_weight(key: str, integers: Source) -> bool:
    """As against a counter, a mask or a table of positions."""
    is_narrow = integers.dtype.kind in "iu" and integers.dtype.itemsize <= 2
    return is_narrow and len(integers.shape) > 1 and not re.search(MASK, key)


def low_rank_warning(params: Container, keys: Iterable[str]) -> str | None:
    sides = {key: found[1] for key in keys if (found := re.search(LOW_RANK_FACTOR, key))}
    # With only one side of each product combined, the result is linear in it.
    if len(set(sides.values())) < 2:
        return None
    return (
        f"{params.name} holds the factors of a low-rank adapter ({listing(list(sides), 2)}), and the "
        "product of averaged factors is not the average of their products; merge each adapter into its base "
        "model first, unless one factor is the same in all inputs"
    )


def tied_copy(holder: Container, names: Iterable[str]) -> str | None:
    """Of members that another input lacks, one that it probably ties to its embeddings and so omits."""
    members = holder.chosen
    shapes = {members[key].shape for key in members if re.search(EMBEDDINGS, key)}
    for name in names:
        shape = members[name].shape
        is_head = re.search(r"(?:lm_head|decoder|embed_out|proj_out|output)\.weight$", name)
        if name.endswith("lm_head.weight") or (is_head and len(shape) == 2 and shape in shapes):
            return name
    return None


def _why_unread(file: str) -> str:
    if "optim" in os.path.basename(file):
        return "optimiser state"
    return "in a subfolder that is no part of the model" if "/" in file else "a second copy, or no member"


def unread_warning(holders: Mapping[str, str], copied_from: str | None) -> str:
    """`holders` has, for each file of weights that is not read, the first input that holds it."""
    files = [f"{holder}/{file} ({_why_unread(file)})" for file, holder in holders.items()]
    fate = (
        "the output gets stale copies, which a loader may prefer, so delete them there"
        if copied_from in holders.values()
        else "the output lacks them"
    )
    return (
        f"weights in {counted(len(files), 'other file')} are not combined: {listing(files, 4)}; {fate}; "
        "--exclude with their names says that this is meant"
    )
