"""What a statistic is, and the tally in which the values of all of a job's statistics are merged."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from xentcli.backends.protocol import RowMath, Totals
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.engine.work import Partial, Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.opening import Operands
from xentcli.ops.rows.piece import Piece
from xentcli.stores.boxes import Box, Shape

V = TypeVar("V", bound=Partial)


class Findings(NamedTuple):
    """All that is known once every block is done."""

    pieces: Sequence[Piece]
    rows: int
    totals: Totals
    # Of the statistics that keep one, by name.
    values: Mapping[str, Any]
    # What the statistics before this one have reported.
    summary: Summary
    # Of bytes and absent chunks.
    counts: Counter[str]
    context: Context

    @property
    def live_rows(self) -> int:
        return self.rows - int(self.totals.ignored)

    @property
    def math(self) -> RowMath:
        return self.pieces[0].math


class Statistic(Generic[V]):
    """Some keys of the summary, or a warning.

    Each band gives a value of type V, whose `plus` merges it with the next and whose `to_json` puts it
    in the journal. A statistic that needs only the kernels' totals keeps no value: it has just `report`.
    """

    # The key of its value in the journal, so it must never change; empty if it keeps no value.
    name = ""
    # The numbers that it adds to the summary, for the operation's `NUMBERS`.
    keys: tuple[str, ...] = ()
    # Those of `schema.COLUMNS` that `of` uses.
    columns: tuple[str, ...] = ()
    # The memory that `of` takes for each row of a band, and that its values hold for each row of a block.
    row_bytes = block_row_bytes = 0
    # True if it only checks the inputs, so that a journal from before it existed may do without it.
    only_checks = False

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        """Is shown each tile, by role, as it passes. It may leave notes for `of` in `band.notes`."""

    def of(self, band: Band) -> V | None:
        return None

    def from_json(self, stored: Any) -> V:
        raise NotImplementedError

    def report(self, value: V | None, findings: Findings) -> Summary:
        """`value` is None if no band gave one."""
        return {}

    # The rest is for a statistic with an output of its own.

    def plan_outputs(self, operands: Sequence[Operands], context: Context) -> None:
        pass

    def block_unit(self, piece: int) -> Shape | None:
        """Every block of that piece must hold whole boxes of this shape."""
        return None

    def after_block(self, value: V | None, piece: int, block: Box, space: Workspace) -> V | None:
        """May write what a block has completed. Returns what is to be merged."""
        return value


class Tally(NamedTuple):
    """What blocks contribute to the summary. Its size does not grow with the number of rows."""

    totals: Totals
    values: Mapping[str, Partial | None]

    def plus(self, other: "Tally") -> "Tally":
        values = dict(self.values)
        for name, value in other.values.items():
            earlier = values.get(name)
            values[name] = value if earlier is None else earlier if value is None else earlier.plus(value)
        return Tally(self.totals.plus(other.totals), values)

    def to_json(self) -> dict[str, Any]:
        values = {name: None if value is None else value.to_json() for name, value in self.values.items()}
        return {"totals": self.totals._asdict()} | values

    @classmethod
    def from_json(
        cls, stored: Mapping[str, Any], statistics: Iterable[Statistic[Any]], math: RowMath
    ) -> "Tally":
        """A statistic that the journal does not know is left out of `values`."""
        totals = dict(stored["totals"])
        # In a format 1 journal, compare's `nll_sum` is the reference's and the other the candidate's.
        if (second := totals.pop("other_nll_sum", None)) is not None and math.target == "reference":
            totals |= {"nll_sum": second, "reference_nll_sum": totals["nll_sum"]}
        known = [each for each in statistics if each.name in stored]
        values = {s.name: None if stored[s.name] is None else s.from_json(stored[s.name]) for s in known}
        return cls(Totals(**totals), values)
