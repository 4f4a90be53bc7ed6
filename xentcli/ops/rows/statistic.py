"""What a statistic is: something that is gathered band by band, merged, and reported."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from xentcli.backends.protocol import RowMath, TiledRows, Totals
from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.engine.work import Workspace
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band, Span
from xentcli.ops.rows.piece import Piece
from xentcli.stores.boxes import Box, Shape

if TYPE_CHECKING:
    from xentcli.backends.products.protocol import BandProducts

V = TypeVar("V")


class Findings(NamedTuple):
    """All that is known once every block is done."""

    pieces: Sequence[Piece]
    math: RowMath
    rows: int
    totals: Totals
    # The merged values of the statistics that have one, by name.
    tally: Mapping[str, Any]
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
    # The numbers that it adds to the summary, for the operation's `NUMBERS`.
    keys: tuple[str, ...] = ()
    # Those of `schema.COLUMNS` that `of` uses.
    columns: tuple[str, ...] = ()
    # The memory that `of` takes for each row of a band, and that its values hold for each row of a block.
    row_bytes = block_row_bytes = 0
    # Whether it has the methods of these names.
    sees_gradient = sees_state = False

    def see(self, band: Band, tiles: Mapping[str, Array]) -> None:
        """Is shown each tile, by role, as it passes. It may leave notes for `of` in `band.notes`."""

    def see_gradient(self, band: Band, span: Span, products: "BandProducts") -> None:
        """Is shown each tile of a head's products in order, once its gradient buffer is filled."""

    def see_state(self, band: Band, state: TiledRows) -> None:
        """Is shown the rows once all their tiles are reduced, and before any is emitted."""

    def of(self, band: Band) -> V | None:
        return None

    def merge(self, earlier: Any, later: Any) -> Any:
        """As `Pass.merge`, for two values."""
        return earlier + later

    def restore(self, stored: Any) -> Any:
        """As `Pass.restore`, for a value."""
        return stored

    def report(self, value: V | None, findings: Findings) -> Summary:
        """`value` is None if no band gave one."""
        return {}

    # The rest is for a statistic with an output of its own.

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        pass

    def block_unit(self, piece: int) -> Shape | None:
        """Every block of that piece must hold whole boxes of this shape."""
        return None

    def after_block(self, value: V | None, piece: int, block: Box, space: Workspace) -> V | None:
        """May write what a block has completed. Returns what is to be merged."""
        return value

    def write_outputs(self, value: V | None, findings: Findings) -> None:
        """Once every statistic has reported."""
