"""Which parts of the inputs and outputs belong together when some are patterns."""

import os
from typing import Any, NamedTuple

from xentcli.errors import BadInputError, UsageError
from xentcli.stores.inputs import Parts
from xentcli.stores.patterns import filled
from xentcli.stores.protocol import Source


class Pairing(NamedTuple):
    sources: dict[str, Source]
    outputs: dict[str, Any]
    # What the outputs cover of the leading input, and where along its axis 0 that starts.
    part: Source
    start: int = 0


def refuse_patterns(lead: str, outputs: list[Any]) -> None:
    for name in outputs:
        if isinstance(name, str) and "*" in name and not os.path.exists(name):
            raise UsageError(f"{name} is a pattern, but {lead} is not; give a plain name")


def pair(inputs: dict[str, Parts], outputs: dict[str, Any]) -> list[Pairing]:
    """The first input leads. Parts are joined where they can be, and else taken file by file."""
    lead_role, lead = next(iter(inputs.items()))
    starred = [name for name in outputs.values() if isinstance(name, str) and "*" in name]
    if lead.stems is None:
        refuse_patterns(lead.name, starred)
    ragged = lead.ragged
    if not ragged and not (starred and lead.stems):
        joined = {role: parts.joined() for role, parts in inputs.items()}
        return [Pairing(joined, outputs, joined[lead_role])]

    assert lead.stems is not None
    for option, name in outputs.items():
        if not isinstance(name, str) or name.count("*") != len(lead.stems[0]) or not lead.stems[0]:
            cause = "differ in shape" if ragged else "are written one by one"
            raise UsageError(
                f"the parts of {lead.name} {cause}, so {option} must be a pattern with as many * "
                f"as that has, such as '{option}_*.npy'"
            )
    names = [{option: filled(name, stems) for option, name in outputs.items()} for stems in lead.stems]
    if not ragged:
        joined = {role: parts.joined() for role, parts in inputs.items()}
        starts = getattr(joined[lead_role], "starts", [0])
        return [Pairing(joined, *entry) for entry in zip(names, lead.sources, starts, strict=False)]
    for parts in inputs.values():
        if len(parts.sources) != len(lead.sources):
            raise BadInputError(
                f"the {len(lead.sources)} parts of {lead.name} differ in shape, so they are paired file by "
                f"file, but {parts.name} has {len(parts.sources)}; give a pattern with as many"
            )
    return [
        Pairing({role: parts.sources[i] for role, parts in inputs.items()}, names[i], part)
        for i, part in enumerate(lead.sources)
    ]
