"""Summaries as plain tables for people. Importing rich for them would double a short job's time."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from xentcli.backends.schema import DIVERGENCES
from xentcli.engine.job import Summary
from xentcli.ops.wording import REAL_DIFFERENCE, ranking, size
from xentcli.printable import printable
from xentcli.stores.inputs import listing

LONGEST_CELL = 500
# What a cell holds where there is nothing to say.
BLANK = "-"


class Figure(NamedTuple):
    """How a person is shown one of the summary's keys. Keys without one are for --json alone."""

    label: str
    form: str = ".7g"
    # Empty is 0, null or an empty list.
    hidden_if_empty: bool = False


FIGURES = {
    "rows": Figure("rows"),
    "classes": Figure("classes"),
    "features": Figure("features"),
    "l2": Figure("l2", "g"),
    "passes": Figure("passes"),
    "converged": Figure("converged"),
    "objective": Figure("objective"),
    "ignored": Figure("ignored", hidden_if_empty=True),
    "nonfinite": Figure("non-finite", hidden_if_empty=True),
    "temperature": Figure("fitted temperature", ".4g"),
    "loss_mean": Figure("mean loss"),
    "loss_stderr": Figure("standard error", ".2g", hidden_if_empty=True),
    "loss_sum": Figure("total loss"),
    "perplexity": Figure("perplexity"),
    "accuracy": Figure("accuracy", ".2%"),
    "validation_loss_mean": Figure("validation loss", hidden_if_empty=True),
    "validation_accuracy": Figure("validation accuracy", ".2%", hidden_if_empty=True),
    "top_k_accuracy": Figure("top-k accuracy", ".2%"),
    "recall_mean": Figure("mean recall", ".2%"),
    "dice_mean": Figure("mean Dice, pooled", ".2%"),
    "foreground_dice": Figure("foreground Dice, by file", ".2%"),
    "iou_mean": Figure("mean IoU", ".2%"),
    "ece": Figure("calibration error", ".2%"),
    "brier": Figure("Brier score", ".4g"),
    "entropy_mean": Figure("mean entropy", ".4g"),
    **{
        f"{own.key}_{name}": figure
        for own in DIVERGENCES.values()
        for name, figure in {
            "mean": Figure(f"mean {own.label}"),
            "stderr": Figure("standard error", ".2g"),
            "median": Figure(f"median {own.label}", ".3g"),
            "p99": Figure("99th percentile", ".3g"),
            "max": Figure(f"maximum {own.label}"),
        }.items()
    },
    "top1_agreement": Figure("top-1 agreement", ".2%"),
    "covered_mass": Figure("mass in the top k", ".2%"),
    # Null against a top k, whose classes may not include the label.
    "reference_perplexity": Figure("reference perplexity", hidden_if_empty=True),
    "candidate_perplexity": Figure("candidate perplexity"),
    "perplexity_ratio": Figure("perplexity ratio", ".5f", hidden_if_empty=True),
    "inputs": Figure("inputs"),
    "weights": Figure("weights", ".4g"),
    "tensors": Figure("tensors updated"),
    "elements": Figure("elements"),
    "missing_chunks": Figure("missing chunks", hidden_if_empty=True),
    "blocks_resumed": Figure("blocks resumed", hidden_if_empty=True),
    "kept": Figure("kept", hidden_if_empty=True),
}
# With more classes than this, only the most frequent and the worst are shown.
MOST_CLASSES, CLASSES_AT_EACH_END = 30, 10
MOST_DICE_COLUMNS = 8
PER_CLASS_COLUMNS = {
    "class": Figure("class", "d"),
    "rows": Figure("rows"),
    "predicted": Figure("predicted"),
    "loss_mean": Figure("mean loss", ".4f"),
    "precision": Figure("precision", ".2%"),
    "recall": Figure("recall", ".2%"),
    "dice": Figure("Dice", ".2%"),
    "iou": Figure("IoU", ".2%"),
}


def _table(lines: Iterable[Sequence[str]], align_right: bool = False) -> str:
    """Aligns the cells, and leaves out any column that is blank below the header."""
    # One string for each line takes a fifth of the memory of its cells, which counts for --worst 100000.
    joined: list[str] = []
    widths: dict[int, int] = {}
    filled: set[int] = set()
    for line in lines:
        cells = [printable(cell, LONGEST_CELL) for cell in line]
        for column, cell in enumerate(cells):
            widths[column] = max(widths.get(column, 0), len(cell))
            if joined and cell != BLANK:
                filled.add(column)
        joined.append("\t".join(cells))
    shown = sorted(filled or widths)
    pad = str.rjust if align_right else str.ljust
    split = (line.split("\t") for line in joined)
    return "\n".join("  ".join(pad(cells[each], widths[each]) for each in shown).rstrip() for cells in split)


def _number(value: object, form: str = ".7g", absent: str = "undefined") -> str:
    """`form` applies to floats. The form "d" prints an integer without thousands' separators."""
    if isinstance(value, float) or form == "d":
        return format(value, form)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return absent if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _columns(entries: Iterable[Summary], figures: dict[str, Figure], align_right: bool = True) -> str:
    """Makes a table with a line for each entry and a column for each figure."""
    lines = ([_number(entry.get(key), f.form, BLANK) for key, f in figures.items()] for entry in entries)
    return _table(chain([[figure.label for figure in figures.values()]], lines), align_right)


def _figures(summary: Summary) -> Iterator[tuple[str, str]]:
    for key, (label, form, hidden_if_empty) in FIGURES.items():
        # A fit to dense labels has no accuracy.
        if key == "accuracy" and summary.get("command") == "fit" and summary.get(key) is None:
            continue
        if key in summary and ((value := summary[key]) or not hidden_if_empty):
            text = listing(
                [_number(each, form) for each in (value if isinstance(value, list) else [value])], 5
            )
            is_error = key.endswith("_stderr") and value is not None
            yield label, f"{text} over {summary.get('stderr_unit', 'row')}s" if is_error else text


def _per_class(entries: list[Summary]) -> str:
    if len(entries) <= MOST_CLASSES:
        return f"per class:\n{_columns(entries, PER_CLASS_COLUMNS)}"
    few = CLASSES_AT_EACH_END
    by_rows = heapq.nsmallest(few, entries, key=lambda entry: -entry["rows"])
    # Of the many classes that are never right, the most frequent come first.
    judged = (entry for entry in entries if entry["dice"] is not None)
    by_dice = heapq.nsmallest(few, judged, key=lambda entry: (entry["dice"], -entry["rows"]))
    return (
        f"the {few} classes with the most rows, of {len(entries):,} seen:\n"
        f"{_columns(by_rows, PER_CLASS_COLUMNS)}\n\n"
        f"the {few} with the lowest Dice (--json lists all):\n{_columns(by_dice, PER_CLASS_COLUMNS)}"
    )


def _calibration(bins: list[Summary]) -> str:
    figures = {
        "bin": Figure("confidence"),
        "rows": FIGURES["rows"],
        "confidence": Figure("its mean", ".2%"),
        "accuracy": FIGURES["accuracy"],
    }
    named = (
        each | {"bin": f"{i / len(bins):.0%} to {(i + 1) / len(bins):.0%}"} for i, each in enumerate(bins)
    )
    return "calibration:\n" + _columns((each for each in named if each["rows"]), figures)


def _worst(entries: list[Summary]) -> str:
    header = [key.replace("_", " ") for key in entries[0]]
    # Whole numbers here are classes, which take no thousands' separator.
    lines = ([str(v) if type(v) is int else _number(v) for v in entry.values()] for entry in entries)
    return f"worst rows:\n{_table(chain([header], lines))}"


def _files(entries: list[Summary]) -> str:
    figures = {"file": Figure("file")} | {
        key: Figure(label.removesuffix(", pooled"), form.replace(".7g", ".4g"))
        for key, (label, form, _) in FIGURES.items()
        if key in entries[0] and key not in ("ignored", "loss_sum")
    }
    classes = len(entries[0].get("dice", ()))
    dice = [f"Dice {each}" for each in range(classes if classes <= MOST_DICE_COLUMNS else 0)]
    figures |= {label: Figure(label, ".2%") for label in dice}
    spread = (entry | dict(zip(dice, entry.get("dice", ()), strict=False)) for entry in entries)
    return f"per file:\n{_columns(spread, figures, align_right=False)}"


def _candidates(summary: Summary) -> Iterator[str]:
    ranked = ranking(summary)
    # The divergence's figures come first.
    key = next(key for key in ranked[0][2] if key.endswith("_mean")).removesuffix("_mean")
    figures = {
        "name": Figure("candidate"),
        f"{key}_mean": Figure(FIGURES[f"{key}_mean"].label, ".4g"),
        f"{key}_stderr": Figure("error", ".2g"),
        "difference": Figure("difference", ".3g"),
        "difference_stderr": Figure("error", ".2g"),
        "verdict": Figure("verdict"),
        **{name: FIGURES[name] for name in (f"{key}_p99", "top1_agreement")},
        "candidate_perplexity": Figure("perplexity", ".5g"),
    }
    judged = (entry | {"name": name, "verdict": verdict} for name, verdict, entry in ranked)
    yield (
        f"{_columns(judged, figures, align_right=False)}\n"
        f"Errors are standard errors over {summary['stderr_unit']}s. "
        f"Worse means a difference of over {REAL_DIFFERENCE} times its error."
    )
    for name, _, entry in ranked:
        yield from (f"{printable(name)}, {table}" for table in _lists(entry))


def _lists(summary: Summary) -> Iterator[str]:
    return filter(None, (show(summary[key]) for key, show in LISTS.items() if summary.get(key)))


def _sweep(fits: list[Summary]) -> str:
    keys = ("l2", "passes", "converged", "objective", "validation_loss_mean", "validation_accuracy")
    return f"sweep:\n{_columns(fits, {key: FIGURES[key] for key in keys})}" if len(fits) > 1 else ""


# Lists that get a table of their own, below the figures.
LISTS: dict[str, Callable[[list[Summary]], str]] = {
    "per_class": _per_class,
    "files": _files,
    "calibration": _calibration,
    "worst": _worst,
    "sweep": _sweep,
}


def _tensors(tensors: list[Summary]) -> str:
    def cell(tensor: Summary, key: str) -> str:
        value = tensor.get(key)
        if value is None:
            return BLANK
        if key == "dimension_names":
            return ", ".join(name or "-" for name in value)
        return " x ".join(map(str, value)) or "scalar" if isinstance(value, list | tuple) else str(value)

    columns = {"name": "tensor", "shape": "shape", "dtype": "dtype", "chunks": "chunks"}
    columns |= {"shards": "shards", "dimension_names": "dimensions", "fill_value": "fill value"}
    return _table([list(columns.values()), *([cell(tensor, key) for key in columns] for tensor in tensors)])


def _plan(summary: Summary) -> str:
    plan = summary["plan"]
    if "after" in plan:
        return f"reads what {printable(plan['after'])} writes, so it is planned when it runs"
    lines = [
        ("would read", size(plan["input_bytes"])),
        ("blocks", _number(summary["blocks"])),
        ("threads", _number(plan["threads"])),
        ("buffers", size(plan["memory"])),
        ("backend", f"{summary['backend']} ({summary['device']})"),
    ]
    return _table(lines) + (f"\n\nwould write:\n{_tensors(plan['tensors'])}" if plan["tensors"] else "")


def _heads(summary: Summary) -> Iterator[tuple[str, str]]:
    for option, tensor in summary.get("heads", {}).items():
        yield (label := option.replace("_", " ")), tensor
        if len(steps := summary.get("head_steps", {}).get(option, ())) > 1:
            yield f"{label} steps", ", ".join(steps).replace("_", " ")


def _job(summary: Summary) -> str:
    if "plan" in summary:
        return _plan(summary)
    moved = (f", {size(count)} {way}" for way in ("read", "written") if (count := summary[f"bytes_{way}"]))
    time = f"{summary['seconds']:.2f} s on {summary['backend']} ({summary['device']}){''.join(moved)}"
    overview = _table([*_figures(summary), *_heads(summary), *summary["outputs"].items(), ("time", time)])
    return "\n\n".join([overview, *(_candidates if "candidates" in summary else _lists)(summary)])


def render(summary: Summary) -> str:
    if "steps" in summary:
        return "\n\n".join(
            f"{number}. {printable(step.get('name', step['command']))}\n{_job(step)}"
            for number, step in enumerate(summary["steps"], 1)
        )
    if "backends" in summary:
        backends = ({"backend": name} | each for name, each in summary["backends"].items())
        return _columns(backends, {key: Figure(key) for key in ("backend", "available", "detail")}, False)
    return _job(summary) if "command" in summary else _tensors(summary["tensors"])
