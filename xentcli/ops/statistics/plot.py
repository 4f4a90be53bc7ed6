"""The picture of `--plot`: how the rows' values are spread, their mean by position, and calibration."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import XentError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.ops.rows.statistic import Findings, Statistic
from xentcli.ops.statistics.spread import Spread, ValueSpread, add_by_key
from xentcli.stores.boxes import without
from xentcli.stores.io.failures import named_failure
from xentcli.stores.paths import suffix
from xentcli.stores.protocol import Output

BARS = 60
BLUE = "#4878a8"
QUANTILES = ((0.5, "median", "#222222", "-"), (0.9, "90 %", "#d08a1d", "--"), (0.99, "99 %", "#c03a2b", ":"))
# In longer sequences, neighbouring positions are averaged together.
MOST_POSITIONS = 2048
SPATIAL_NAMES = {"x", "y", "z", "width", "height", "depth", "lat", "lon", "latitude", "longitude"}


class Plot(Statistic[Array]):
    """Its value is lines of (position, sum, count). The job must have a `ValueSpread` too."""

    name = "positions"
    columns = ("value",)

    def __init__(self, path: str, title: str, quantity: str) -> None:
        self.picture, self.title, self.quantity = Picture(path), title, quantity
        # How many positions are averaged together; 0 if the rows are no sequences.
        self.step = 0

    def plan_outputs(self, pieces: Sequence[Piece], context: Context) -> None:
        context.stage(self.picture.name, self.picture)
        if _are_sequences(pieces[0]):
            longest = max(without(each.pairing.part.shape, each.logits.axis)[-1] for each in pieces)
            self.labelling = pieces[0].labelling
            if (starts := self.labelling.document_starts) is not None:
                longest = int(np.diff(starts, append=self.labelling.shape[0]).max())
            self.step = -(-longest // MOST_POSITIONS)

    @np.errstate(all="ignore")
    def of(self, band: Band) -> Array | None:
        if not self.step:
            return None
        rows = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
        positions = self.labelling.positions(band.input_box)
        steps = positions[rows % len(positions)] // self.step
        counts, sums = np.bincount(steps), np.bincount(steps, band.live_column("value"))
        present = np.flatnonzero(counts)
        return np.column_stack([present, sums[present], counts[present]]) if len(rows) else None

    def merge(self, earlier: Array, later: Array) -> Array:
        return add_by_key(earlier, later)

    def write_outputs(self, value: Array | None, findings: Findings) -> None:
        by_position = None
        if value is not None and self.step:
            steps, sums, counts = value.T
            by_position = steps * self.step, sums / counts
        spread, bins = findings.tally.get(ValueSpread.name), findings.summary.get("calibration")
        self.picture.draw(self.title, self.quantity, spread, by_position, bins)


def _are_sequences(piece: Piece) -> bool:
    """True of a batch of sequences; false of an image or a volume, as far as shape and names tell."""
    logits = piece.logits
    if piece.labelling.shift:
        return True
    names = {name.lower() for name in logits.source.dimension_names or () if name}
    return len(logits.shape) == 3 and logits.axis > 0 and not names & SPATIAL_NAMES


def _distribution(axes: Any, quantity: str, spread: Spread | None) -> None:
    axes.set(xlabel=f"{quantity} of a row (nats)", ylabel="rows")
    centres, counts = (spread.centres, spread.bins[:, 1]) if spread else (np.zeros(0), np.zeros(0))
    shown = (centres > 0) & np.isfinite(centres)
    if hidden := int(counts[~shown].sum()):
        axes.set_title(
            f"{hidden:,} of {int(counts.sum()):,} rows are 0 or not finite", loc="right", fontsize=9
        )
    if spread is None or not shown.any():
        axes.text(0.5, 0.5, "no row has a positive value", ha="center", transform=axes.transAxes)
        return
    edges = np.geomspace(centres[shown].min() / 1.1, centres[shown].max() * 1.1, BARS + 1)
    axes.stairs(np.histogram(centres[shown], edges, weights=counts[shown])[0], edges, fill=True, color=BLUE)
    axes.set_xscale("log")
    for share, label, colour, style in QUANTILES:
        if 0 < (value := spread.quantile(share)) < np.inf:
            axes.axvline(value, color=colour, linestyle=style, label=f"{label}: {value:.3g}")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", framealpha=0.9, edgecolor="none")


def _by_position(axes: Any, quantity: str, curve: tuple[Array, Array]) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.plot(*curve, color=BLUE, marker="." if len(curve[0]) < 40 else "")
    axes.set(xlabel="position", ylabel=f"mean {quantity} (nats)")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _reliability(axes: Any, bins: list[dict[str, Any]]) -> None:
    filled, total = [each for each in bins if each["rows"]], max(1, sum(each["rows"] for each in bins))
    centres, shares = (np.arange(len(bins)) + 0.5) / len(bins), [each["rows"] / total for each in bins]
    axes.bar(centres, shares, 0.95 / len(bins), color="#d5dde6", label="share of the rows")
    axes.plot([0, 1], [0, 1], color="#222222", linestyle=":", label="calibrated")
    confidence, accuracy = ([each[key] for each in filled] for key in ("confidence", "accuracy"))
    axes.plot(confidence, accuracy, color=BLUE, marker="o", label="accuracy", clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="upper left", framealpha=0.9, edgecolor="none")


class Picture(Output):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        if find_spec("matplotlib") is None:
            raise XentError("--plot needs matplotlib; install xent's plot extra, or pip install matplotlib")

    def create(self) -> None:
        open(self.place.root, "wb").close()

    def draw(
        self,
        title: str,
        quantity: str,
        spread: Spread | None,
        by_position: tuple[Array, Array] | None,
        calibration: list[dict[str, Any]] | None,
    ) -> None:
        """The last two each add a panel."""
        from matplotlib.figure import Figure

        panels = [partial(_distribution, quantity=quantity, spread=spread)]
        if by_position is not None:
            panels.append(partial(_by_position, quantity=quantity, curve=by_position))
        if calibration is not None:
            panels.append(partial(_reliability, bins=calibration))
        figure = Figure(figsize=(2 + 4.5 * len(panels), 4), dpi=120, layout="constrained")
        axes = figure.subplots(1, len(panels), squeeze=False)[0]
        figure.suptitle(title if len(title) <= 100 else f"...{title[-97:]}", parse_math=False)
        for draw_panel, panel in zip(panels, axes, strict=True):
            draw_panel(panel)
            panel.spines[["top", "right"]].set_visible(False)
        with named_failure(self.name):
            figure.savefig(self.place.root, format=suffix(self.name)[1:])
