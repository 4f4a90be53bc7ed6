"""The picture of `--plot`: how the rows' values are spread, and their mean by position."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from xentcli.errors import XentError
from xentcli.ops.statistics.tally import Spread, Tally
from xentcli.stores.io.failures import named_failure
from xentcli.stores.paths import suffix
from xentcli.stores.protocol import Output

BARS = 60
BLUE = "#4878a8"
QUANTILES = ((0.5, "median", "#222222", "-"), (0.9, "90 %", "#d08a1d", "--"), (0.99, "99 %", "#c03a2b", ":"))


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


class Picture(Output):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        if find_spec("matplotlib") is None:
            raise XentError("--plot needs matplotlib; install xent's plot extra, or pip install matplotlib")

    def create(self) -> None:
        open(self.place.root, "wb").close()

    def draw(self, title: str, quantity: str, tally: Tally, position_step: int) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        panels = 1 if tally.positions is None else 2
        figure = Figure(figsize=(6.5 if panels == 1 else 11, 4), dpi=120, layout="constrained")
        axes = figure.subplots(1, panels, squeeze=False)[0]
        figure.suptitle(title if len(title) <= 100 else f"...{title[-97:]}", parse_math=False)
        _distribution(axes[0], quantity, tally.spread)
        if tally.positions is not None:
            steps, sums, counts = tally.positions.T
            axes[1].plot(
                steps * position_step, sums / counts, color=BLUE, marker="." if len(steps) < 40 else ""
            )
            axes[1].set(xlabel="position", ylabel=f"mean {quantity} (nats)")
            axes[1].set_ylim(bottom=min(0, axes[1].get_ylim()[0]))
            axes[1].xaxis.set_major_locator(MaxNLocator(integer=True))
        for panel in axes:
            panel.spines[["top", "right"]].set_visible(False)
        with named_failure(self.name):
            figure.savefig(self.place.root, format=suffix(self.name)[1:])
