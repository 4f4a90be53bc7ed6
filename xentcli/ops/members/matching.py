"""Which member of UPDATE goes with which member of PARAMS."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape
from xentcli.stores.inputs import listing
from xentcli.stores.protocol import Container, Source


class Matches(NamedTuple):
    # By the name in PARAMS.
    updates: dict[str, Source]
    # In PARAMS alone, and not excluded.
    alone: list[str]


def _stripped(container: Container, prefixes: Sequence[str]) -> dict[str, str]:
    """Each member's name, under what is left of it without the longest prefix that it has."""
    names: dict[str, str] = {}
    for name in container.chosen:
        short = min((name.removeprefix(prefix) for prefix in prefixes), key=len, default=name)
        if short in names:
            raise BadInputError(
                f"{container.name}: {names[short]} and {name} are the same after --strip-prefix; "
                "use a longer prefix"
            )
        names[short] = name
    return names


def _prefix_hint(extra: dict[str, Shape], unmatched: dict[str, Shape], matched: int) -> str:
    """The prefixes whose removal would pair the most members, if that is more than are paired now."""
    candidates: set[tuple[str, str]] = set()
    for name in list(extra)[:: max(1, len(extra) // 8)]:
        # Each ending that starts at a component, such as `weight` and `wte.weight`.
        for start in (0, *(found.end() for found in re.finditer(r"[./](?=.)", name))):
            ending = name[start:]
            heads = (other.removesuffix(ending) for other in unmatched if other.endswith(ending))
            candidates |= {(name[:start], head) for head in heads if not head[-1:].isalnum()}

    def paired(prefixes: tuple[str, str]) -> int:
        ours, theirs = (
            {(name.removeprefix(prefix), shape) for name, shape in members.items()}
            for prefix, members in zip(prefixes, (extra, unmatched), strict=True)
        )
        return len(ours & theirs)

    shortest = sorted(candidates, key=lambda pair: (len("".join(pair)), pair))[:32]
    best = max(shortest, key=paired, default=None)
    # Two models' different heads also have a `weight` and a `bias` each, but do not belong together.
    if best is None or paired(best) <= matched:
        return ""
    return f"try {' '.join(f'--strip-prefix {prefix}' for prefix in best if prefix)}, or "


def match(params: Container, update: Container, exclude: Sequence[str], prefixes: Sequence[str]) -> Matches:
    def excluded(*names: str) -> bool:
        return any(name and fnmatchcase(name, pattern) for name in names for pattern in exclude)

    for container, other in ((params, update), (update, params)):
        names = list(container.chosen)
        if not names:
            raise BadInputError(f"{container.name} holds no arrays; check the path")
        if len(names) > 1 and "" in other.members:
            raise BadInputError(
                f"{container.name} holds {len(names)} arrays ({listing(names)}) but {other.name} is one "
                f"without a name; name one, as in {container.name}/{names[0]}"
            )
    ours, theirs = _stripped(params, prefixes), _stripped(update, prefixes)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    wanted = {short: name for short, name in ours.items() if not excluded(short, name, theirs.get(short, ""))}
    alone = [short for short in wanted if short not in theirs]
    if extra := [short for short, name in theirs.items() if short not in ours and not excluded(short, name)]:
        hint = _prefix_hint(
            {short: update.members[theirs[short]].shape for short in extra},
            {short: params.members[ours[short]].shape for short in alone},
            len(wanted) - len(alone),
        )
        raise BadInputError(
            f"{update.name} has members that {params.name} lacks: "
            f"{listing([theirs[short] for short in extra], 3)}; {hint}leave them out with --exclude"
        )
    updates = {name: update.members[theirs[short]] for short, name in wanted.items() if short in theirs}
    return Matches(updates, [ours[short] for short in alone])
