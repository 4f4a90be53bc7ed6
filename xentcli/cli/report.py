"""Summaries as text for people. Plain, because importing rich would double a short job's time."""

from collections.abc import Sequence
from typing import Any

from xentcli.engine.job import Summary
from xentcli.ops.wording import size
from xentcli.printable import printable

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
LONGEST_CELL = 500


def _number(value: Any, key: str = "") -> str:
    if isinstance(value, float):
        return format(value, FORMATS.get(key, ".7g"))
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[printable(cell, LONGEST_CELL) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _tensors(tensors: list[Summary]) -> str:
    """A column that is empty for every tensor is left out, but for the first four."""

    def cell(tensor: Summary, key: str) -> str:
        value = tensor.get(key)
        if value is None:
            return "-"
        if key == "dimension_names":
            return ", ".join(name or "-" for name in value)
        return " x ".join(map(str, value)) or "scalar" if isinstance(value, list | tuple) else str(value)

    columns = {"name": "tensor", "shape": "shape", "dtype": "dtype", "chunks": "chunks"}
    further = {"shards": "shards", "dimension_names": "dimensions", "fill_value": "fill value"}
    columns |= {key: title for key, title in further.items() if any(t.get(key) is not None for t in tensors)}
    return _table([list(columns.values()), *([cell(tensor, key) for key in columns] for tensor in tensors)])


def _plan(summary: Summary) -> str:
    plan = summary["plan"]
    if "after" in plan:
        return f"reads what {printable(plan['after'])} writes, so it is planned when it runs"
    rows = [
        ("would read", size(plan["input_bytes"])),
        ("blocks", _number(summary["blocks"])),
        ("threads", _number(plan["threads"])),
        ("buffers", size(plan["memory"])),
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
    moved = f"{size(summary['bytes_read'])} read, {size(summary['bytes_written'])} written"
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
            f"{number}. {printable(step.get('name', step['command']))}\n{_job(step)}"
            for number, step in enumerate(summary["steps"], 1)
        )
    if "backends" in summary:
        rows = [
            (name, "yes" if b["available"] else "no", b["detail"]) for name, b in summary["backends"].items()
        ]
        return _table([("backend", "available", "detail"), *rows])
    return _job(summary) if "command" in summary else _tensors(summary["tensors"])
