"""The pictures of `--plot`: how the rows' values are spread, their mean by position, a ranking, a fit."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from xentcli.dtypes import Array
from xentcli.engine.job import Summary
from xentcli.errors import XentError
from xentcli.ops.context import Context
from xentcli.ops.rows.band import Band
from xentcli.ops.rows.piece import Piece
from xentcli.ops.statistics.spread import Spread, ValueSpread, add_by_key
from xentcli.ops.statistics.statistic import Findings, Statistic
from xentcli.ops.wording import REAL_DIFFERENCE, ranking
from xentcli.stores.boxes import without
from xentcli.stores.io.failures import named_failure
from xentcli.stores.paths import suffix
from xentcli.stores.protocol import Output

BARS = 60
BLUE = "#4878a8"
QUANTILES = ((0.5, "median", "#222222", "-"), (0.9, "90 %", "#d08a1d", "--"), (0.99, "99 %", "#c03a2b", ":"))
# Of several candidates, only the best so many get curves, each in a colour of its own.
MOST_CURVES, LONGEST_LABEL = 10, 40
Panel = Callable[[Any], None]
# In longer sequences, neighbouring positions are averaged together.
MOST_POSITIONS = 2048
SPATIAL_NAMES = {"x", "y", "z", "width", "height", "depth", "lat", "lon", "latitude", "longitude"}


class Picture(Output):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        if find_spec("matplotlib") is None:
            raise XentError("--plot needs matplotlib; install xent's plot extra, or pip install matplotlib")

    def create(self) -> None:
        open(self.place.root, "wb").close()

    def draw(self, title: str, panels: list[Panel], inches_high: float = 0) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(2 + 4.5 * len(panels), max(4, inches_high)), dpi=120, layout="constrained")
        axes = figure.subplots(1, len(panels), squeeze=False)[0]
        figure.suptitle(_shortened(title, 100), parse_math=False)
        for draw_panel, panel in zip(panels, axes, strict=True):
            draw_panel(panel)
            panel.spines[["top", "right"]].set_visible(False)
            if panel.get_legend_handles_labels()[0]:
                panel.legend(framealpha=0.9, edgecolor="none")
        with named_failure(self.name):
            figure.savefig(self.place.root, format=suffix(self.name)[1:])

    def draw_fit(self, title: str, curve: list[list[float]], sweep: list[Summary], l2: float) -> None:
        """`curve` has entries of (l2, pass, objective), and `l2` is the penalty that was chosen."""
        panels: list[Panel] = [partial(_objectives, curve=curve)]
        for key, label in (("validation_accuracy", "accuracy"), ("validation_loss_mean", "loss")):
            known = sorted((fit["l2"], fit[key]) for fit in sweep if fit[key] is not None)
            if len(known) > 1:
                panels.append(partial(_by_penalty, known=known, label=label, chosen=l2))
        self.draw(title, panels)


class Plot(Statistic[Array]):
    """Its value is lines of (position, a sum for each scored input, count). It needs a `ValueSpread`."""

    name = "positions"
    columns = ("value",)

    def __init__(self, path: str, title: str, quantity: str, unit: str = "nats") -> None:
        self.picture, self.title, self.quantity, self.unit = Picture(path), title, quantity, unit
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
        live = np.arange(band.rows) if band.live is None else np.flatnonzero(band.live)
        positions = self.labelling.positions(band.input_box)
        steps = positions[live % len(positions)] // self.step
        counts, sums = np.bincount(steps), [np.bincount(steps, b.live_column("value")) for b in band.scored]
        return np.column_stack([np.arange(len(counts)), *sums, counts])[counts > 0] if len(live) else None

    def merge(self, earlier: Array, later: Array) -> Array:
        return add_by_key(earlier, later)

    def write_outputs(self, value: Array | None, findings: Findings) -> None:
        panels: list[Panel] = [
            partial(_distribution, self.quantity, self.unit, findings.tally.get(ValueSpread.name))
        ]
        panels += self._by_position(value, {0: BLUE})
        if (bins := findings.summary.get("calibration")) is not None:
            panels.append(partial(_reliability, bins))
        self.picture.draw(self.title, panels)

    def _by_position(self, value: Array | None, colours: dict[int, str]) -> list[Panel]:
        """`colours` maps the number of each scored input to draw to its colour."""
        if value is None or not self.step:
            return []
        curves = {colour: value[:, 1 + at] / value[:, -1] for at, colour in colours.items()}
        return [partial(_by_position, self.quantity, self.unit, value[:, 0] * self.step, curves)]


class RankingPlot(Plot):
    """Several candidates together. The ranking serves as the other panels' legend."""

    def __init__(self, path: str, title: str, quantity: str, unit: str, key: str) -> None:
        super().__init__(path, title, quantity, unit)
        self.key = key

    def write_outputs(self, value: Array | None, findings: Findings) -> None:
        entries = [entry | {"number": at} for at, entry in enumerate(findings.summary["candidates"])]
        ranked = ranking({"candidates": entries, "heads": findings.context.heads})
        colours = {entry["number"]: f"C{place}" for place, (*_, entry) in enumerate(ranked[:MOST_CURVES])}
        tallies = findings.tally.get("candidates") or [{}] * len(entries)
        spreads = {colour: tallies[at].get(ValueSpread.name) for at, colour in colours.items()}
        panels: list[Panel] = [
            partial(_ranking, self.quantity, self.key, ranked, colours),
            partial(_distributions, self.quantity, spreads),
        ]
        self.picture.draw(self.title, panels + self._by_position(value, colours), 1.5 + 0.45 * len(ranked))


def _are_sequences(piece: Piece) -> bool:
    """True of a batch of sequences; false of an image or a volume, as far as shape and names tell."""
    logits = piece.logits
    if piece.labelling.shift:
        return True
    names = {name.lower() for name in logits.source.dimension_names or () if name}
    return len(logits.shape) == 3 and logits.axis > 0 and not names & SPATIAL_NAMES


def _distribution(quantity: str, unit: str, spread: Spread | None, axes: Any) -> None:
    axes.set(xlabel=f"{quantity} of a row ({unit})", ylabel="rows")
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


def _ranking(
    quantity: str, key: str, ranked: list[tuple[str, str, dict[str, Any]]], colours: dict[int, str], axes: Any
) -> None:
    from matplotlib.transforms import offset_copy

    above_line = offset_copy(axes.get_yaxis_transform(), axes.figure, x=4, y=7, units="points")
    means = [entry[f"{key}_mean"] for *_, entry in ranked]
    for place, ((_, verdict, entry), mean) in enumerate(zip(ranked, means, strict=True)):
        if mean is not None:
            colour = colours.get(entry["number"], "#888888")
            axes.errorbar(mean, place, xerr=entry[f"{key}_stderr"], color=colour, marker="o", capsize=3)
        if place and entry["difference_stderr"] is not None:
            verdict = f"{entry['difference']:+.3g} ± {entry['difference_stderr']:.2g}: {verdict}"
        axes.text(0, place, verdict, transform=above_line, fontsize=9)
    labels = [_shortened(name, LONGEST_LABEL) for name, *_ in ranked]
    axes.set_yticks(range(len(ranked)), labels, parse_math=False)
    axes.set(xlabel=f"mean {quantity}, with its standard error", ylim=(len(ranked) - 0.5, -0.7))
    axes.set_title(f"worse: over {REAL_DIFFERENCE} paired standard errors from the best", fontsize=9)
    axes.grid(axis="y", color="#e4e4e4")
    if _spans_decades(np.array(means, float)):
        axes.set_xscale("log")


def _distributions(quantity: str, spreads: dict[str, Spread | None], axes: Any) -> None:
    """Draws, for each colour, the share of rows that reach each value, which shows the tails well."""
    for colour, spread in spreads.items():
        if spread is not None and (shown := (spread.centres > 0) & np.isfinite(spread.centres)).any():
            reaching = spread.bins[::-1, 1].cumsum()[::-1] / spread.rows
            shown &= spread.centres >= np.nan_to_num(spread.quantile(0.05))
            axes.loglog(spread.centres[shown], reaching[shown], color=colour, drawstyle="steps-pre")
    axes.set(xlabel=f"{quantity} of a row", ylabel="share of the rows that reach it")


def _spans_decades(values: Array) -> bool:
    values = values[np.isfinite(values)]
    return len(values) > 1 and 0 < 20 * values.min() < values.max()


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"...{text[3 - length :]}"


def _by_position(quantity: str, unit: str, positions: Array, curves: dict[str, Array], axes: Any) -> None:
    for colour, means in curves.items():
        axes.plot(positions, means, color=colour, marker="." if len(positions) < 40 else "")
    axes.set(xlabel="position", ylabel=f"mean {quantity} ({unit})")
    if _spans_decades(np.array([means.mean() for means in curves.values()])):
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.xaxis.get_major_locator().set_params(integer=True)


def _reliability(bins: list[dict[str, Any]], axes: Any) -> None:
    filled, total = [each for each in bins if each["rows"]], max(1, sum(each["rows"] for each in bins))
    centres, shares = (np.arange(len(bins)) + 0.5) / len(bins), [each["rows"] / total for each in bins]
    axes.bar(centres, shares, 0.95 / len(bins), color="#d5dde6", label="share of the rows")
    axes.plot([0, 1], [0, 1], color="#222222", linestyle=":", label="calibrated")
    confidence, accuracy = ([each[key] for each in filled] for key in ("confidence", "accuracy"))
    axes.plot(confidence, accuracy, color=BLUE, marker="o", label="accuracy", clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))


def _objectives(axes: Any, curve: list[list[float]]) -> None:
    for l2 in dict.fromkeys(line[0] for line in curve):
        own = [line[1:] for line in curve if line[0] == l2]
        axes.plot(*zip(*own, strict=True), marker=".", label=f"L = {l2:g}")
    axes.set(xlabel="pass", ylabel="objective", yscale="log")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _by_penalty(axes: Any, known: list[tuple[float, float]], label: str, chosen: float) -> None:
    axes.plot(*zip(*known, strict=True), color=BLUE, marker="o")
    axes.axvline(chosen, color="#222222", linestyle=":", label="written")
    axes.set(xlabel="L", ylabel=f"validation {label}", xscale="log")
