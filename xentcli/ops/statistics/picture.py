"""The picture of `--plot`: how the rows' values are spread, their mean by position, and calibration."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.errors import XentError
from xentcli.ops.statistics.spread import Spread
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
