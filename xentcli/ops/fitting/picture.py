"""The picture of `fit --plot`: the objective by pass, and a sweep's validation figures."""

from functools import partial
from typing import Any

from xentcli.engine.job import Summary
from xentcli.ops.statistics.plot import BLUE, Picture


def draw_fit(picture: Picture, title: str, curve: list[list[float]], sweep: list[Summary], l2: float) -> None:
    """`curve` has lines of (L, pass, objective), and `l2` is the L that was chosen."""
    panels = [partial(_objectives, curve=curve)]
    for key, label in (("validation_accuracy", "accuracy"), ("validation_loss_mean", "loss")):
        known = sorted((fit["l2"], fit[key]) for fit in sweep if fit[key] is not None)
        if len(known) > 1:
            panels.append(partial(_by_penalty, known=known, label=label, chosen=l2))
    picture.draw(title, list(panels))


def _objectives(axes: Any, curve: list[list[float]]) -> None:
    for l2 in dict.fromkeys(line[0] for line in curve):
        own = [line[1:] for line in curve if line[0] == l2]
        axes.plot(*zip(*own, strict=True), marker=".", label=f"L = {l2:g}")
    axes.set(xlabel="pass", ylabel="objective", yscale="log")
    axes.xaxis.get_major_locator().set_params(integer=True)
    if curve:
        axes.legend(loc="upper right", framealpha=0.9, edgecolor="none")


def _by_penalty(axes: Any, known: list[tuple[float, float]], label: str, chosen: float) -> None:
    axes.plot(*zip(*known, strict=True), color=BLUE, marker="o")
    axes.axvline(chosen, color="#222222", linestyle=":", label="written")
    axes.set(xlabel="L", ylabel=f"validation {label}", xscale="log")
    axes.legend(loc="best", framealpha=0.9, edgecolor="none")
