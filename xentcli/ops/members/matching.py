"""Which member of another input goes with which member of PARAMS."""

import heapq
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.inputs import listing
from xentcli.stores.protocol import Container

# To find a hint among very many names, these many give prefixes, are tried, and judge them.
HINT_SAMPLES, HINT_CANDIDATES, HINT_JUDGES = 8, 32, 1000


class Matches(NamedTuple):
    # The other input's name for each member of PARAMS that it has, and that is not excluded.
    names: dict[str, str]
    # Not excluded, and in PARAMS alone or in the other input alone.
    alone: list[str]
    extra: list[str]
    # The `--strip-prefix` options that would pair the extra members, if any would.
    hint: str = ""


def is_excluded(patterns: Sequence[str], *names: str) -> bool:
    return any(name and fnmatchcase(name, pattern) for pattern in patterns for name in names)


def shortened(name: str, prefixes: Sequence[str]) -> str:
    """Without the longest prefix that it has."""
    return min(map(name.removeprefix, prefixes), key=len) if prefixes else name


def _by_short_name(container: Container, prefixes: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in container.chosen:
        if (short := shortened(name, prefixes)) in names:
            raise BadInputError(
                f"{container.name}: {names[short]} and {name} are the same after --strip-prefix; "
                "use a longer prefix"
            )
        names[short] = name
    return names


def _check_named(container: Container, other: Container) -> None:
    if not container.chosen:
        raise BadInputError(f"{container.name} holds no arrays; check the path")
    if len(container.chosen) > 1 and "" in other.members:
        names = list(container.chosen)
        raise BadInputError(
            f"{container.name} holds {len(names)} arrays ({listing(names)}) but {other.name} is one "
            f"without a name; name one, as in {container.name}/{names[0]}"
        )


def match(params: Container, other: Container, exclude: Sequence[str], prefixes: Sequence[str]) -> Matches:
    _check_named(params, other)
    _check_named(other, params)
    ours, theirs = _by_short_name(params, prefixes), _by_short_name(other, prefixes)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    names, alone = {}, {}
    for short, name in ours.items():
        own = theirs.pop(short, None)
        if exclude and is_excluded(exclude, short, name, own or ""):
            continue
        if own is None:
            alone[short] = name
        else:
            names[name] = own
    extra = {short: name for short, name in theirs.items() if not is_excluded(exclude, short, name)}
    hint = _prefix_hint(params, alone, other, extra, len(names)) if extra and alone else ""
    return Matches(names, list(alone.values()), list(extra.values()), hint)


def _prefix_hint(
    params: Container, alone: Mapping[str, str], other: Container, extra: Mapping[str, str], matched: int
) -> str:
    """The prefixes whose removal would pair the most members, if that is more than are paired now."""
    shorts = list(extra)
    candidates: set[tuple[str, str]] = set()
    for name in shorts[:: max(1, len(shorts) // HINT_SAMPLES)]:
        # Each ending that starts at a component, such as `weight` and `wte.weight`.
        for start in (0, *(found.end() for found in re.finditer(r"[./](?=.)", name[:200]))):
            ending = name[start:]
            heads = (ours.removesuffix(ending) for ours in alone if ours.endswith(ending))
            whole = (head for head in heads if not head[-1:].isalnum())
            candidates |= {(name[:start], head) for head in heapq.nsmallest(HINT_CANDIDATES, whole, key=len)}
    judges = shorts[:: max(1, len(shorts) // HINT_JUDGES)]

    def is_paired(short: str, prefixes: tuple[str, str]) -> bool:
        rest = short.removeprefix(prefixes[0])
        ours = alone.get(prefixes[1] + rest) or alone.get(rest)
        return ours is not None and params.members[ours].shape == other.members[extra[short]].shape

    def paired(prefixes: tuple[str, str]) -> float:
        return sum(is_paired(short, prefixes) for short in judges) * len(shorts) / len(judges)

    shortest = sorted(candidates, key=lambda pair: (len("".join(pair)), pair))[:HINT_CANDIDATES]
    best = max(shortest, key=paired, default=None)
    # Two models' different heads also have a `weight` and a `bias` each, but do not belong together.
    if best is None or paired(best) <= matched:
        return ""
    return " ".join(f"--strip-prefix {prefix}" for prefix in best if prefix)
