"""What a statistic is: something that is gathered band by band, merged, and reported."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

from xentcli.backends.protocol import RowMath, TiledRows, Totals
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.engine.results import added
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.stores.boxes import Box, Shape

if TYPE_CHECKING:
    from xentcli.backends.products.protocol import BandProducts, Span

V = TypeVar("V")
# The result of a band, block or pass: the kernels' "totals", and each statistic's value under its name.
Tally: TypeAlias = dict[str, Any]


class Findings(NamedTuple):
    """All that is known once every block is done."""

    pieces: Sequence[Piece]
    math: RowMath
    rows: int
    totals: Totals
    # The statistics' merged values, keyed by their names.
    tally: Tally
    # What the statistics before this one have reported.
    summary: Summary
    context: Context

    @property
    def live_rows(self) -> int:
        return self.rows - int(self.totals.ignored)


class Statistic(Generic[V]):
    """Some keys of the summary, a check of the inputs, or an output that sums over rows.

    Each band may give a value of type V, which is part of its pass's result. A statistic that needs only
    the kernels' totals has no name and no value: it has just `report`.
    """

    # The key of its value in the journal, so it must never change.
    name = ""
    # The numbers that it adds to the summary, for the operation's `FAIL_IF_KEYS`.
    keys: tuple[str, ...] = ()
    # Those of `schema.COLUMNS` that `of` uses.
    columns: tuple[str, ...] = ()
    # The memory that `of` takes for each row of a band, and that its values hold for each row of a block.
    row_bytes = block_row_bytes = 0
    # A subclass sets these if it overrides `see_gradient` or `see_state`.
    sees_gradient = sees_state = False

    def prepare(self, band: Band) -> None:
        """Is called before the kernels run, and may ask them for sums over segments of the rows."""

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        """Is shown each tile, keyed by role. It may leave notes for `of` in `band.notes`."""

    def see_gradient(self, band: Band, class_range: "Span", products: "BandProducts") -> None:
        """Is shown each tile of a head's products in order, once its gradient buffer is filled."""

    def see_state(self, band: Band, state: TiledRows) -> None:
        """Is shown the rows once all their tiles are reduced, and before any is emitted."""

    def of(self, band: Band) -> V | None:
        return None

    def merge(self, earlier: Any, later: Any) -> Any:
        """Merges two values. It may change `earlier` and return that."""
        return added(earlier, later)

    def report(self, value: V | None, findings: Findings) -> Summary:
        """Returns keys for the summary. `value` is None if no band gave one."""
        return {}

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        """Is called during planning. A statistic with an output of its own opens it here."""

    def block_unit(self, piece: int) -> Shape | None:
        """Every block of that piece must hold whole boxes of this shape."""
        return None

    def after_block(self, value: V | None, piece: int, block: Box, space: Workspace) -> V | None:
        """May write what a block has completed. Returns what is to be merged."""
        return value

    def write_outputs(self, value: V | None, findings: Findings) -> None:
        """Is called once every statistic has reported."""


class Statistics:
    """The statistics that share a tally: a pass's, one candidate's or one file's."""

    def __init__(self, reporting: Sequence[Statistic[Any]]) -> None:
        """The statistics report in the order given."""
        self.reporting, self.named = reporting, [each for each in reporting if each.name]

    def prepare(self, band: Band) -> None:
        for statistic in self.named:
            statistic.prepare(band)

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        for statistic in self.named:
            statistic.see(band, tiles)

    def of(self, band: Band) -> Tally:
        found = {each.name: value for each in self.named if (value := each.of(band)) is not None}
        return found | {"totals": band.totals}

    def merge(self, earlier: Tally, later: Tally) -> Tally:
        if not earlier:
            earlier |= later
            return earlier
        earlier["totals"] = earlier["totals"].plus(later["totals"])
        for each in self.named:
            if (name := each.name) in later:
                earlier[name] = each.merge(earlier[name], later[name]) if name in earlier else later[name]
        return earlier

    def after_block(self, tally: Tally, piece: int, block: Box, space: Workspace) -> None:
        for each in self.named:
            if (value := each.after_block(tally.pop(each.name, None), piece, block, space)) is not None:
                tally[each.name] = value

    def report(self, findings: Findings) -> Summary:
        """Adds to the findings' summary, and returns it."""
        for each in self.reporting:
            findings.summary.update(each.report(findings.tally.get(each.name), findings))
        for each in self.named:
            each.write_outputs(findings.tally.get(each.name), findings)
        return findings.summary
