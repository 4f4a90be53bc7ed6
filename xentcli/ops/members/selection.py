"""Which members of PARAMS are combined with those of the other inputs, and which are kept."""

from collections.abc import Callable, Sequence

from xentcli.dtypes import dtype_name
from xentcli.errors import BadInputError
from xentcli.ops.context import Context
from xentcli.ops.members import hazards
from xentcli.ops.members.formula import Formula
from xentcli.ops.members.matching import Matches, is_excluded, match, shortened
from xentcli.ops.members.member import Input
from xentcli.ops.wording import counted
from xentcli.options.members import MemberOptions
from xentcli.stores.inputs import listing, require_numbers
from xentcli.stores.protocol import Container, Source


def check_pair(formula: Formula, params: Source, other: Source, lone: bool) -> None:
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
    whole_numbers = ours.kind in "biu"
    lossy = (whole_numbers and theirs.kind not in "biu") or (theirs.kind == "c" and ours.kind != "c")
    if lossy or (ours.kind == "b" and theirs.kind != "b"):
        raise BadInputError(
            f"{other.name} is {dtype_name(theirs)}, which the {dtype_name(ours)} of {params.name} "
            f"cannot hold; convert one of them{skip}"
        )
    if whole_numbers and formula.is_scaled:
        raise BadInputError(
            f"{params.name} is {dtype_name(ours)}, which cannot take {formula.words.factor}; "
            "convert it to floats"
        )
    if ours.kind == "b" and formula.op != "assign":
        raise BadInputError(f"{params.name} is bool, which only --op assign covers; convert it{skip}")


class Selection:
    """Takes the other inputs one by one, and keeps of each only the way to its members."""

    def __init__(self, params: Container, formula: Formula, options: MemberOptions, context: Context) -> None:
        self.params, self.formula, self.options, self.context = params, formula, options, context
        self.inputs = [Input(params.chosen, {})]
        # The members that every input so far has, and that are not excluded.
        self._matched: dict[str, None] = dict.fromkeys(params.chosen)
        self._is_lone = len(params.chosen) == 1
        self._unread: dict[str, str] = {}
        if params.selected is None or options.rewritten is not None:
            self._note_unread(params)

    def add(self, other: Container) -> None:
        found = match(self.params, other, self.options.exclude, self.options.strip_prefix)
        self._is_lone &= len(other.chosen) == 1
        if not self._is_lone:
            if len(self.inputs) == 1:
                self._refuse_quantised(self.params, found.names.__contains__)
            self._refuse_quantised(other, {*found.names.values(), *found.extra}.__contains__)
        self._report_unmatched(other, found)
        self._matched = {key: None for key in self._matched if key in found.names}
        own_names = {key: name for key, name in found.names.items() if name != key}
        # Inputs that are named alike share one table.
        earlier = self.inputs[-1].own_names
        self.inputs.append(Input(other.chosen, earlier if earlier == own_names else own_names))
        if other.selected is None:
            self._note_unread(other)

    def finish(self) -> dict[str, None]:
        """Checks what is to be combined, says what will not be, and returns the names of the former."""
        combined: dict[str, None] = {}
        suspect = []
        for key in self._matched:
            ours, *theirs = (each.source(key) for each in self.inputs)
            if self.formula.is_scaled and not self._is_lone and ours.dtype.kind in "biu" and not ours.opaque:
                if hazards.may_be_weight(key, ours) or any(each.dtype.kind not in "biu" for each in theirs):
                    suspect.append(key)
                continue
            for other in theirs or [ours]:
                check_pair(self.formula, ours, other, self._is_lone)
            combined[key] = None
        if suspect:
            self.context.warn(
                f"{self.params.name} has {counted(len(suspect), 'member')} of integers that may be weights "
                f"but cannot be scaled, kept unchanged: {listing(suspect, 3)}; convert them to floats, or "
                "say with --exclude that this is meant"
            )
        averages = self.formula.mixes and self.formula.copied is None
        if averages and (warning := hazards.low_rank_warning(self.params, combined)):
            self.context.warn(warning)
        return combined

    def report_unread(self, copies_other_files: bool) -> None:
        if self._unread:
            copied_from = self.params.name if copies_other_files else None
            self.context.warn(hazards.unread_warning(self._unread, copied_from))

    def _note_unread(self, container: Container) -> None:
        for file in sorted(container.unread_weights()):
            if not is_excluded(self.options.exclude, file, shortened(file, self.options.strip_prefix)):
                self._unread.setdefault(file, container.name)

    def _refuse_quantised(self, checkpoint: Container, is_chosen: Callable[[str], bool]) -> None:
        replaces = self.formula.op == "assign" and not self.formula.is_scaled
        hazards.refuse_quantised(checkpoint, is_chosen, self.formula.is_scaled, replaces)

    def _report_unmatched(self, other: Container, found: Matches) -> None:
        params = self.params
        if found.extra:
            hint = f"try {found.hint}, or " if found.hint else ""
            tied = None if hint else hazards.tied_copy(other, found.extra)
            cause = f"; {params.name} probably has {tied} tied to its embeddings" if tied else ""
            raise BadInputError(
                f"{other.name} has members that {params.name} lacks: {listing(found.extra, 3)}{cause}; "
                f"{hint}leave them out with --exclude"
            )
        if not found.alone:
            return
        lacking = f"{params.name} has {counted(len(found.alone), 'member')} that {other.name} lacks"
        names, remedy = listing(found.alone, 3), self._remedy_if_tied(other, found.alone)
        if self.formula.needs_every_member:
            raise BadInputError(f"{lacking}: {names}; {remedy or 'keep them unchanged with --exclude'}")
        self.context.warn(
            f"{lacking}, kept unchanged: {names}; {remedy or '--exclude says that this is meant'}"
        )

    def _remedy_if_tied(self, other: Container, alone: Sequence[str]) -> str | None:
        if (tied := hazards.tied_copy(self.params, alone)) is None:
            return None
        return (
            f"{other.name} probably has {tied} tied to its embeddings, and a stale copy of it would be "
            f"loaded untied; save {self.params.name} without it"
        )
