"""Which parts of the inputs and outputs belong together when some are patterns."""

import os
from math import prod
from typing import Any, NamedTuple

from xentcli.dtypes import Array
from xentcli.errors import BadInputError, UsageError
from xentcli.ops.inputs.shapes import is_dense, is_per_row
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.inputs import Parts
from xentcli.stores.paths import natural_order, suffix
from xentcli.stores.patterns import Joined, filled
from xentcli.stores.protocol import Source

LABELLING = ("labels", "mask", "label_mask", "sample_weights")
# Files of fewer rows than this share bands, since a band has a cost of its own, above all with a head.
FEW_ROWS = 2048


class Pairing(NamedTuple):
    sources: dict[str, Source]
    # Keyed by option. A list has a path for each file of the leading input.
    outputs: dict[str, Any]
    # The part of the leading input that the outputs cover, and where it starts on axis 0.
    part: Source
    start: int = 0
    # If the rows are `(positions, classes)` files joined end to end, the row at which each begins.
    document_starts: Array | None = None

    def part_of(self, role: str) -> Source:
        """Returns that input's file that holds exactly these rows, or else the leading input's."""
        source = self.sources[role]
        if self.part is next(iter(self.sources.values())):
            return source
        part, start = source.locate(self.start) if isinstance(source, Joined) else (source, 0)
        return part if (start, part.shape[0]) == (self.start, self.part.shape[0]) else self.part


def refuse_patterns(lead: str, outputs: list[Any]) -> None:
    for name in outputs:
        if isinstance(name, str) and "*" in name and not os.path.exists(name):
            raise UsageError(f"{name} is a pattern, but {lead} is not; give a plain name")


def unlike_names(lead: Parts, other: Parts) -> str | None:
    """Returns a doubt if two patterns match partly the same names, which suggests a missing file."""
    if not lead.stems or not other.stems or lead.stems == other.stems or len(lead.stems) != len(other.stems):
        return None
    # Numbers are compared by value, so that 007 is 7.
    ours, theirs = (
        [str(natural_order("/".join(s))[0]) for s in stems] for stems in (lead.stems, other.stems)
    )
    if ours == theirs or set(ours).isdisjoint(theirs):
        return None
    first = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
    return (
        f"{lead.name} and {other.name} match different sets of names, so {lead.sources[first].name} is "
        f"paired with {other.sources[first].name}; check that no file is missing"
    )


def pair_rows(
    inputs: dict[str, Parts], outputs: dict[str, Any], axis: int
) -> tuple[dict[str, Parts], list[Pairing], int]:
    """Pairs a row job's files. Returns the inputs, perhaps reshaped, the pairings and the class axis."""
    lead = next(iter(inputs.values()))
    sizes = list(map(prod, [source.shape for source in lead.sources]))
    # A flat output can be written in any box of rows.
    are_flat = all(isinstance(n, str) and suffix(n) in (".npy", ".safetensors") for n in outputs.values())
    are_small = sum(sizes) < FEW_ROWS * len(sizes) * lead.sources[0].shape[axis]
    shares_bands = lead.stems is not None and axis > 0 and are_flat and are_small
    if shares_bands and lead.ragged and axis == 2 and (documents := _as_documents(inputs)):
        inputs, axis = documents, 1
    return inputs, pair(inputs, outputs, axis == 0 and _are_cases(inputs, outputs), shares_bands), axis


def _are_cases(inputs: dict[str, Parts], outputs: dict[str, Any]) -> bool:
    """Whether each file of a class-first pattern is a whole case, rather than some classes of one."""
    lead = next(iter(inputs.values()))
    if lead.stems is None:
        return False
    if lead.ragged or any(isinstance(name, str) and "*" in name for name in outputs.values()):
        return True
    shape = lead.joined().shape

    def fits(parts: Parts) -> bool:
        if parts.ragged or not (parts.sources[0].shape or len(parts.sources) == 1):
            return False
        return is_per_row(joined := parts.joined().shape, shape, 0) or is_dense(joined, shape, 0)

    return any(
        parts.stems is not None and not fits(parts) for role, parts in inputs.items() if role in LABELLING
    )


def _as_documents(inputs: dict[str, Parts]) -> dict[str, Parts] | None:
    """Drops the first axis of `(1, positions, classes)` files, if all inputs can then be joined."""
    lead = next(iter(inputs.values()))
    lengths, documents = [source.shape[:2] for source in lead.sources], {}
    if len(lead.sources[0].shape) != 3 or {batch for batch, _ in lengths} != {1}:
        return None
    for role, parts in inputs.items():
        flat = [each for each in parts.sources if isinstance(each, FlatSource) and not each.fortran]
        if [each.shape[:2] for each in flat] != lengths or len({each.shape[2:] for each in flat}) > 1:
            return None
        documents[role] = parts._replace(
            sources=[each.reshaped(each.shape[1:]) for each in flat], dropped=(1,)
        )
    return documents


def pair(
    inputs: dict[str, Parts], outputs: dict[str, Any], by_file: bool = False, shares_bands: bool = False
) -> list[Pairing]:
    """Pairs inputs with outputs, led by the first input. Parts are joined if possible, unless `by_file`."""
    lead_role, lead = next(iter(inputs.items()))
    starred = [name for name in outputs.values() if isinstance(name, str) and "*" in name]
    if lead.stems is None:
        refuse_patterns(lead.name, starred)
    by_file = by_file or lead.ragged
    joined = {} if by_file else {role: parts.joined() for role, parts in inputs.items()}
    if joined and not (starred and lead.stems) and not (lead.dropped and outputs):
        return [Pairing(joined, outputs, joined[lead_role])]

    reason = "have their classes first" if by_file else "are written one by one"
    reason = "differ in shape" if lead.ragged or lead.dropped else reason
    assert lead.stems is not None
    for option, name in outputs.items():
        if not isinstance(name, str) or name.count("*") != len(lead.stems[0]) or not lead.stems[0]:
            raise UsageError(
                f"the parts of {lead.name} {reason}, so {option} must be a pattern with as many * "
                f"as that has, such as '{option}_*.npy'"
            )
    names = [{option: filled(name, stems) for option, name in outputs.items()} for stems in lead.stems]
    if joined:
        starts = getattr(whole := joined[lead_role], "starts", [0])
        if shares_bands and isinstance(whole, Joined):
            return [Pairing(joined, {option: [each[option] for each in names] for option in outputs}, whole)]
        return [Pairing(joined, *entry) for entry in zip(names, lead.sources, starts, strict=False)]
    for parts in inputs.values():
        if len(parts.sources) != len(lead.sources):
            raise BadInputError(
                f"the {len(lead.sources)} parts of {lead.name} {reason}, so they are paired file by "
                f"file, but {parts.name} has {len(parts.sources)}; give a pattern with as many"
            )
    return [
        Pairing({role: parts.sources[i] for role, parts in inputs.items()}, names[i], part)
        for i, part in enumerate(lead.sources)
    ]
