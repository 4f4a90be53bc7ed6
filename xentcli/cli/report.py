"""Summaries as text for people."""

from xentcli.cli.figures import LISTS, figures
from xentcli.cli.tables import number, table
from xentcli.engine.job import Summary
from xentcli.ops.wording import size
from xentcli.printable import printable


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
    return table([list(columns.values()), *([cell(tensor, key) for key in columns] for tensor in tensors)])


def _plan(summary: Summary) -> str:
    plan = summary["plan"]
    if "after" in plan:
        return f"reads what {printable(plan['after'])} writes, so it is planned when it runs"
    rows = [
        ("would read", size(plan["input_bytes"])),
        ("blocks", number(summary["blocks"])),
        ("threads", number(plan["threads"])),
        ("buffers", size(plan["memory"])),
        ("backend", f"{summary['backend']} ({summary['device']})"),
    ]
    return table(rows) + (f"\n\nwould write:\n{_tensors(plan['tensors'])}" if plan["tensors"] else "")


def _job(summary: Summary) -> str:
    if "plan" in summary:
        return _plan(summary)
    heads = ((option.replace("_", " "), tensor) for option, tensor in summary.get("heads", {}).items())
    moved = f"{size(summary['bytes_read'])} read, {size(summary['bytes_written'])} written"
    time = f"{summary['seconds']:.2f} s on {summary['backend']} ({summary['device']}), {moved}"
    overview = table([*figures(summary), *heads, *summary["outputs"].items(), ("time", time)])
    return "\n\n".join([overview, *(show(summary[key]) for key, show in LISTS.items() if summary.get(key))])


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
        return table([("backend", "available", "detail"), *rows])
    return _job(summary) if "command" in summary else _tensors(summary["tensors"])
