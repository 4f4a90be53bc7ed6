"""Summaries as text for people. Plain, because importing rich would double a short job's time."""

from collections.abc import Sequence
from typing import Any

from xentcli.engine.job import Summary

LABELS = {
    "rows": "rows",
    "classes": "classes",
    "ignored": "ignored",
    "nonfinite": "non-finite",
    "loss_mean": "mean loss",
    "loss_sum": "total loss",
    "perplexity": "perplexity",
    "accuracy": "accuracy",
    "kl_mean": "mean KL",
    "kl_stderr": "standard error",
    "kl_median": "median KL",
    "kl_p99": "99th percentile",
    "kl_max": "maximum KL",
    "top1_agreement": "top-1 agreement",
    "reference_perplexity": "reference perplexity",
    "candidate_perplexity": "candidate perplexity",
    "tensors": "tensors updated",
    "elements": "elements",
    "missing_chunks": "missing chunks",
    "blocks_resumed": "blocks resumed",
}
HIDDEN_WHEN_ZERO = ("ignored", "nonfinite", "missing_chunks", "blocks_resumed")
FORMATS = {
    "accuracy": ".2%",
    "top1_agreement": ".2%",
    "kl_stderr": ".2g",
    "kl_median": ".3g",
    "kl_p99": ".3g",
}
MOST_LISTED = 5


def _number(value: Any, key: str = "") -> str:
    if isinstance(value, float):
        return format(value, FORMATS.get(key, ".7g"))
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _size(count: float) -> str:
    power = next((power for power in (4, 3, 2, 1) if count >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _tensors(tensors: list[Summary]) -> str:
    def sizes(shape: Sequence[int] | None) -> str:
        return "-" if shape is None else " x ".join(map(str, shape)) or "scalar"

    rows = [(t["name"], sizes(t["shape"]), t["dtype"], sizes(t["chunks"])) for t in tensors]
    return _table([("tensor", "shape", "dtype", "chunks"), *rows])


def _plan(summary: Summary) -> str:
    plan = summary["plan"]
    if "after" in plan:
        return f"reads what {plan['after']} writes, so it is planned when it runs"
    rows = [
        ("would read", _size(plan["input_bytes"])),
        ("blocks", _number(summary["blocks"])),
        ("threads", _number(plan["threads"])),
        ("buffers", _size(plan["memory"])),
        ("backend", f"{summary['backend']} ({summary['device']})"),
    ]
    return _table(rows) + (f"\n\nwould write:\n{_tensors(plan['tensors'])}" if plan["tensors"] else "")


def _job(summary: Summary) -> str:
    if "plan" in summary:
        return _plan(summary)
    rows = [
        (label, _number(summary[key], key))
        for key, label in LABELS.items()
        if key in summary and (summary[key] or key not in HIDDEN_WHEN_ZERO)
    ]
    if kept := summary.get("kept"):
        more = f" and {len(kept) - MOST_LISTED} more" if len(kept) > MOST_LISTED else ""
        rows.append(("kept", ", ".join(kept[:MOST_LISTED]) + more))
    rows += summary["outputs"].items()
    moved = f"{_size(summary['bytes_read'])} read, {_size(summary['bytes_written'])} written"
    rows.append(
        ("time", f"{summary['seconds']:.2f} s on {summary['backend']} ({summary['device']}), {moved}")
    )
    if not (worst := summary.get("worst")):
        return _table(rows)
    header = [key.replace("_", " ") for key in worst[0]]
    entries = [[str(v) if type(v) is int else _number(v) for v in entry.values()] for entry in worst]
    return f"{_table(rows)}\n\nworst rows:\n{_table([header, *entries])}"


def render(summary: Summary) -> str:
    if "steps" in summary:
        return "\n\n".join(
            f"{number}. {step.get('name', step['command'])}\n{_job(step)}"
            for number, step in enumerate(summary["steps"], 1)
        )
    if "backends" in summary:
        rows = [
            (name, "yes" if b["available"] else "no", b["detail"]) for name, b in summary["backends"].items()
        ]
        return _table([("backend", "available", "detail"), *rows])
    return _job(summary) if "command" in summary else _tensors(summary["tensors"])
