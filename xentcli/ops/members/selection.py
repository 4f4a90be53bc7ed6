"""Which members of PARAMS are combined with those of the other inputs, and which are kept."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from xentcli.device_array import to_host
from xentcli.dtypes import dtype_name
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.members import hazards
from xentcli.ops.members.formula import Formula, InputMembers
from xentcli.ops.wording import counted
from xentcli.options.members import MemberOptions
from xentcli.stores.axes import same_coordinate, unlike_axes
from xentcli.stores.inputs import listing, require_numbers
from xentcli.stores.paths import is_zarr_folder
from xentcli.stores.protocol import Container, Source

# Weights beside a model's that no loader takes for them: an optimiser's state, and a trainer's saved steps.
NO_SECOND_COPY = r"optim[^/]*$|^checkpoint-\d+/"


class Matches(NamedTuple):
    # The other input's name for each member of PARAMS that it has, and that is not excluded.
    names: dict[str, str]
    # Members that are not excluded, and that only PARAMS has, or only the other input.
    alone: list[str]
    extra: list[str]


def _is_excluded(patterns: Sequence[str], *names: str) -> bool:
    return any(name and fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _shortened(name: str, prefixes: Sequence[str]) -> str:
    """The name without the longest of the prefixes that it has."""
    return min(map(name.removeprefix, prefixes), key=len) if prefixes else name


def _by_short_name(container: Container, prefixes: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in container.chosen:
        if (short := _shortened(name, prefixes)) in names:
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


def _match(params: Container, other: Container, exclude: Sequence[str], prefixes: Sequence[str]) -> Matches:
    _check_named(params, other)
    _check_named(other, params)
    ours, theirs = _by_short_name(params, prefixes), _by_short_name(other, prefixes)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    names, alone = {}, []
    for short, name in ours.items():
        own = theirs.pop(short, None)
        if exclude and _is_excluded(exclude, short, name, own or ""):
            continue
        if own is None:
            alone.append(name)
        else:
            names[name] = own
    extra = [name for short, name in theirs.items() if not _is_excluded(exclude, short, name)]
    return Matches(names, alone, extra)


def _prefix_hint(params: Container, other: Container, found: Matches) -> str:
    """The `--strip-prefix` options that would pair the most members, if that is more than are paired now."""
    # There may be 250,000 names, so only samples of them propose prefixes and judge those.
    alone, judges = set(found.alone), _sample(found.extra, 200)

    def prefixes(names: list[str]) -> list[str]:
        ends = ((name, mark.end()) for name in _sample(names, 8) for mark in re.finditer("[./]", name[:100]))
        starts = {"", *(name[:end] for name, end in ends)}
        return sorted(starts, key=lambda prefix: (len(prefix), prefix))[:30]

    def paired(pair: tuple[str, str]) -> float:
        ours = {pair[1] + name.removeprefix(pair[0]): other.members[name].shape for name in judges}
        fitting = sum(name in alone and params.members[name].shape == ours[name] for name in ours)
        return fitting * len(found.extra) / len(judges)

    best = max(product(prefixes(found.extra), prefixes(found.alone)), key=paired)
    # Two models' different heads also have a `weight` and a `bias` each, but do not belong together.
    is_better = paired(best) > len(found.names)
    return " ".join(f"--strip-prefix {prefix}" for prefix in best if prefix and is_better)


def _sample(names: list[str], count: int) -> list[str]:
    return names[:: max(1, len(names) // count)]


def check_pair(formula: Formula, params: Source, other: Source, context: Context, lone: bool) -> None:
    """Raises unless the two can be combined. A `lone` tensor cannot be excluded."""
    skip = "" if lone else ", or keep it with --exclude"
    try:
        ours, theirs = require_numbers(params).dtype, require_numbers(other).dtype
    except BadInputError as error:
        raise BadInputError(f"{error}{skip}") from None
    if params.shape != other.shape:
        raise BadInputError(
            f"{params.name} has shape {params.shape} but {other.name} has {other.shape}; "
            f"make them equal{skip}"
        )
    if params.dimension_names and (doubt := unlike_axes(params, other)):
        context.doubt(doubt)
    whole_numbers = ours.kind in "biu"
    lossy = (whole_numbers and theirs.kind not in "biu") or (theirs.kind == "c" and ours.kind != "c")
    if lossy or (ours.kind == "b" and theirs.kind != "b"):
        raise BadInputError(
            f"{other.name} is {dtype_name(theirs)}, which the {dtype_name(ours)} of {params.name} "
            f"cannot hold; convert one of them{skip}"
        )
    if whole_numbers and formula.is_scaled:
        factor = "weights" if formula.is_merge else "a scale"
        raise BadInputError(
            f"{params.name} is {dtype_name(ours)}, which cannot take {factor}; convert it to floats"
        )
    if ours.kind == "b" and formula.op != "assign":
        raise BadInputError(f"{params.name} is bool, which only --op assign covers; convert it{skip}")


class MemberSelection:
    """Takes the other inputs one by one. It holds on to their members, but not to their containers."""

    def __init__(self, params: Container, formula: Formula, options: MemberOptions, context: Context) -> None:
        self.params, self.formula, self.options, self.context = params, formula, options, context
        self.inputs = [InputMembers(params.chosen, {})]
        # The members that every input so far has, and that are not excluded.
        self._matched: dict[str, None] = dict.fromkeys(params.chosen)
        self._is_lone = len(params.chosen) == 1
        # Each file of weights that is not read, with the first input that holds it.
        self._unread: dict[str, str] = {}
        # The name and the path of the folder that has each input's config files.
        self._folders: list[tuple[str, str]] = []
        if params.selected is None or options.rewritten is not None:
            self._note_other_files(params)

    def add(self, other: Container) -> None:
        found = _match(self.params, other, self.options.exclude, self.options.strip_prefix)
        self._is_lone &= len(other.chosen) == 1
        if not self._is_lone:
            if len(self.inputs) == 1:
                hazards.refuse_quantised(self.params, found.names, self.formula)
            hazards.refuse_quantised(other, {*found.names.values(), *found.extra}, self.formula)
        if len(found.names) < len(other.chosen):
            self._refuse_extra(other, found)
        if len(found.names) < len(self.params.chosen):
            self._check_lacking(other, found)
        self._matched = {key: None for key in self._matched if key in found.names}
        own_names = {key: name for key, name in found.names.items() if name != key}
        # Inputs that are named alike share one table.
        earlier = self.inputs[-1].own_names
        if other.selected is None and len(self.inputs) in self.formula.read:
            self._note_other_files(other)
        self.inputs.append(InputMembers(other.chosen, earlier if earlier == own_names else own_names))

    def finish(self) -> dict[str, None]:
        """Checks what is to be combined, and returns its names."""
        params, formula, doubt = self.params, self.formula, self.context.doubt
        combined: dict[str, None] = {}
        stale = []
        self._check_exclusions()
        coordinates = set() if self._is_lone else hazards.coordinates(params)
        for key in self._matched:
            ours, *theirs = (each.source(key) for each in self.inputs)
            if key in coordinates:
                other = next((each for each in theirs if not same_coordinate(ours, each)), None)
                if other is None:
                    continue
                doubt(f"the coordinates {ours.name} and {other.name} differ; align them")
            # Packed floats would pass for integers below.
            if packed := next((each for each in (ours, *theirs) if each.packing), None):
                doubt(packed.doubts[0])
            if formula.is_scaled and not self._is_lone and ours.dtype.kind in "biu" and not ours.opaque:
                if hazards.may_be_weight(key, ours) or any(each.dtype.kind not in "biu" for each in theirs):
                    stale.append(key)
                continue
            for other in theirs or [ours]:
                check_pair(formula, ours, other, self.context, self._is_lone)
            combined[key] = None
        if stale:
            doubt(
                f"{params.name} has {counted(len(stale), 'member')} of integers that may be weights but "
                f"cannot be scaled: {listing(stale, 3)}; convert them to floats, or keep them with --exclude"
            )
        if not combined:
            doubt(
                f"nothing would be combined: each member of {params.name} is excluded, missing from another "
                "input, or one that is always kept; check the inputs, --exclude and --strip-prefix"
            )
        if formula.mixes and formula.copied is None and (factors := hazards.multiplied_factors(combined)):
            doubt(
                f"{params.name} holds the factors of a low-rank adapter ({listing(factors, 2)}), and the "
                "product of averaged factors is not the average of their products; merge each adapter into "
                "its base model first, or --exclude a factor that is the same in all inputs"
            )
        if len(self._folders) > 1:
            from xentcli.stores.formats.model_folder.settings import first_conflict

            if conflict := first_conflict(self._folders, params.members, combined):
                doubt(f"{conflict}, so their weights mean different things; combine checkpoints of one model")
        return combined

    def settle_unread_weights(self) -> frozenset[str]:
        """Warns of files of weights that are not combined, and returns them, to be left out of the output."""
        in_place = self.options.rewritten is not None
        paths = {file: f"{holder}/{file}" for file, holder in self._unread.items()}
        if in_place and not is_zarr_folder(self.params.path or ""):
            ours = (file for file, holder in self._unread.items() if holder == self.params.name)
            if copies := [paths[file] for file in ours if not re.search(NO_SECOND_COPY, file)]:
                self.context.doubt(
                    f"--in-place would leave the old weights in {listing(copies, 4)}, which a loader may "
                    "prefer; move them away, use -o, or keep them with --exclude"
                )
        if paths:
            fate = "as they are" if in_place else "out of the output"
            self.context.warn(
                f"weights in {counted(len(paths), 'other file')} are not combined, and are left {fate}: "
                f"{listing(list(paths.values()), 8)}; --exclude with their names keeps them unchanged"
            )
        return frozenset(self._unread)

    def _check_exclusions(self) -> None:
        """Refuses a pattern like `lm_head`, which would silently fail to exclude lm_head.weight."""
        for pattern in self.options.exclude:
            missed = (key for key in self._matched if fnmatchcase(f".{key}.", f"*[./]{pattern}[./]*"))
            if (key := next(missed, None)) and not any(
                _is_excluded([pattern], name, _shortened(name, self.options.strip_prefix))
                for each in self.inputs
                for name in each.members
            ):
                self.context.doubt(
                    f"--exclude {pattern} matches no whole name, so {key} would be changed; "
                    f"write '*{pattern}*', or drop it"
                )

    def _note_other_files(self, container: Container) -> None:
        options, name, path = self.options, container.name, container.path or ""
        for file in sorted(container.unread_weights()):
            if _is_excluded(options.exclude, file, _shortened(file, options.strip_prefix)):
                continue
            self._unread.setdefault(file, name)
            if container.depends_on(file):
                self.context.doubt(
                    f"{name}/{file} holds a part of the model, but is no safetensors file of a known name; "
                    "save that part as safetensors, or keep it unchanged with --exclude"
                )
        # A model's one file of weights, named by itself, still has its config beside it.
        if os.path.basename(path) in ("model.safetensors", "adapter_model.safetensors"):
            self._folders.append((os.path.dirname(name), os.path.dirname(path)))
        elif os.path.isdir(path):
            self._folders.append((name, path))

    def _refuse_extra(self, other: Container, found: Matches) -> None:
        """Refuses members of the other input that PARAMS lacks."""
        params = self.params
        adapter = next(filter(hazards.is_of_adapter, other.chosen), None)
        if adapter and not any(map(hazards.is_of_adapter, params.chosen)):
            self.context.doubt(
                f"{other.name} is an adapter (it holds {adapter}), whose tensors are not those of "
                f"{params.name}; merge it into its base model first, as PEFT's merge_and_unload does"
            )
        if found.extra:
            hint = (prefixes := _prefix_hint(params, other, found)) and f"try {prefixes}, or "
            tied = None if hint else hazards.tied_copy(other, found.extra)
            cause = f"; {params.name} probably has {tied[0]} tied to its embeddings" if tied else ""
            raise BadInputError(
                f"{other.name} has members that {params.name} lacks: {listing(found.extra, 3)}{cause}; "
                f"{hint}leave them out with --exclude"
            )

    def _check_lacking(self, other: Container, found: Matches) -> None:
        """Refuses, or warns of, members of PARAMS that the other input lacks."""
        params = self.params
        if head := self._stale_head(found):
            self.context.doubt(
                f"{other.name} probably has {head} tied to its embeddings, and the stale copy from "
                f"{params.name} would be loaded untied; save {params.name} without it"
                + (", or if it is not tied keep it with --exclude" if head in found.alone else "")
            )
        if not found.alone:
            return
        lacking = f"{params.name} has {counted(len(found.alone), 'member')} that {other.name} lacks"
        names = listing(found.alone, 3)
        if self.formula.is_merge:
            raise BadInputError(f"{lacking}: {names}; keep them unchanged with --exclude")
        self.context.warn(f"{lacking}, kept unchanged: {names}; --exclude says that this is meant")

    def _stale_head(self, found: Matches) -> str | None:
        """Finds a head that would stay unchanged while the embeddings that it seems to copy change."""
        members = self.params.chosen
        tied = hazards.tied_copy(self.params, (key for key in members if key not in found.names))
        if tied is None:
            return None
        head, changing = tied[0], [key for key in tied[1] if key in found.names]
        # --exclude says that the head is its own matrix, which is believed unless its values say otherwise.
        if head not in found.alone:
            changing = [key for key in changing if self._first_row(key) == self._first_row(head)]
        return head if changing else None

    def _first_row(self, key: str) -> bytes:
        rows, width = (source := self.params.chosen[key]).shape
        return bytes(to_host(self.context.read_now(source, ((0, min(rows, 1)), (0, width)), key)).tobytes())
