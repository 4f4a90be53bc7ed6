"""Small helpers for summaries and messages."""

import math
from collections.abc import Mapping
from typing import Any

# A gap of this many standard errors is real. It is over the usual 2, as the best is picked among many.
REAL_DIFFERENCE = 3


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity, so the summary has null for both."""
    return float(value) if math.isfinite(value) else None


def counted(count: float, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    power = next((power for power in (5, 4, 3, 2, 1) if count >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def step_label(number: int, name: str | None) -> str:
    return f"step {number}" + ("" if name is None else f" ({name})")


def warnings_of(summary: Mapping[str, Any]) -> list[str]:
    """Lists a job's or a run's warnings. One that several steps share is given once."""
    if "steps" not in summary:
        return list(summary.get("warnings", ()))
    labels: dict[str, list[str]] = {}
    for number, step in enumerate(summary["steps"], 1):
        for warning in step["warnings"]:
            labels.setdefault(warning, []).append(step_label(number, step.get("name")))
    everywhere = len(summary["steps"])
    return [text if len(at) == everywhere else f"{', '.join(at)}: {text}" for text, at in labels.items()]


def ranking(summary: Mapping[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """Lists the candidates, best first, each as its label, its verdict and its figures."""
    entries, heads = summary["candidates"], summary.get("heads", {})
    names = [entry["name"] for entry in entries]
    if len(set(names)) < len(names) and "candidate_head[0]" in heads:
        names = [f"{name} with {heads[f'candidate_head[{at}]']}" for at, name in enumerate(names)]
    differences = [math.inf if each["difference"] is None else each["difference"] for each in entries]
    order = sorted(range(len(entries)), key=differences.__getitem__)
    return [(names[at], _verdict(entries[at], at == order[0]), entries[at]) for at in order]


def _verdict(entry: Mapping[str, Any], is_first: bool) -> str:
    difference, error = entry["difference"], entry["difference_stderr"]
    if difference is None:
        return "no mean"
    if is_first:
        return "best"
    return "worse" if error is not None and difference > REAL_DIFFERENCE * error else "within noise"
