"""Which of a summary's keys a person is shown, and how. The others are for --json alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from xentcli.cli.tables import first_few, number, table
from xentcli.engine.job import Summary


class Figure(NamedTuple):
    label: str
    form: str = ".7g"
    # Empty is 0, null or an empty list.
    hidden_if_empty: bool = False


FIGURES = {
    "rows": Figure("rows"),
    "classes": Figure("classes"),
    "ignored": Figure("ignored", hidden_if_empty=True),
    "nonfinite": Figure("non-finite", hidden_if_empty=True),
    "temperature": Figure("fitted temperature", ".4g"),
    "loss_mean": Figure("mean loss"),
    "loss_sum": Figure("total loss"),
    "perplexity": Figure("perplexity"),
    "accuracy": Figure("accuracy", ".2%"),
    "top_k_accuracy": Figure("top-k accuracy", ".2%"),
    "recall_mean": Figure("mean recall", ".2%"),
    "dice_mean": Figure("mean Dice", ".2%"),
    "iou_mean": Figure("mean IoU", ".2%"),
    "ece": Figure("calibration error", ".2%"),
    "brier": Figure("Brier score", ".4g"),
    "entropy_mean": Figure("mean entropy", ".4g"),
    "kl_mean": Figure("mean KL"),
    "kl_stderr": Figure("standard error", ".2g"),
    "kl_median": Figure("median KL", ".3g"),
    "kl_p99": Figure("99th percentile", ".3g"),
    "kl_max": Figure("maximum KL"),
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
# More classes than fit on a screen are shown by their two most telling ends.
MOST_CLASSES, CLASSES_AT_EACH_END = 30, 10
PER_CLASS_COLUMNS = {
    "rows": Figure("rows"),
    "predicted": Figure("predicted"),
    "loss_mean": Figure("mean loss", ".4f"),
    "precision": Figure("precision", ".2%"),
    "recall": Figure("recall", ".2%"),
    "dice": Figure("Dice", ".2%"),
    "iou": Figure("IoU", ".2%"),
}


def figures(summary: Summary) -> Iterator[tuple[str, str]]:
    for key, (label, form, hidden_if_empty) in FIGURES.items():
        if key in summary and ((value := summary[key]) or not hidden_if_empty):
            is_list = isinstance(value, list)
            yield label, first_few([number(each, form) for each in value]) if is_list else number(value, form)


def _classes(entries: list[Summary]) -> str:
    header = ["class", *(figure.label for figure in PER_CLASS_COLUMNS.values())]
    rows = (
        [str(entry["class"]), *(number(entry[key], f.form, "-") for key, f in PER_CLASS_COLUMNS.items())]
        for entry in entries
    )
    return table([header, *rows], align_right=True)


def _per_class(entries: list[Summary]) -> str:
    if len(entries) <= MOST_CLASSES:
        return f"per class:\n{_classes(entries)}"
    by_rows = sorted(entries, key=lambda entry: -entry["rows"])
    # The sort is stable, so of the many classes that are never right the most frequent come first.
    by_dice = sorted(by_rows, key=lambda entry: entry["dice"])
    few = CLASSES_AT_EACH_END
    return (
        f"the {few} classes with the most rows, of {len(entries):,} seen:\n{_classes(by_rows[:few])}\n\n"
        f"the {few} with the lowest Dice (--json lists all):\n{_classes(by_dice[:few])}"
    )


def _calibration(bins: list[Summary]) -> str:
    rows = [
        (
            f"{index / len(bins):.0%} to {(index + 1) / len(bins):.0%}",
            number(each["rows"]),
            number(each["confidence"], ".2%"),
            number(each["accuracy"], ".2%"),
        )
        for index, each in enumerate(bins)
        if each["rows"]
    ]
    return "calibration:\n" + table([("confidence", "rows", "its mean", "accuracy"), *rows], align_right=True)


def _worst(entries: list[Summary]) -> str:
    header = [key.replace("_", " ") for key in entries[0]]
    # Whole numbers here are classes, which take no thousands' separator.
    rows = ([str(v) if type(v) is int else number(v) for v in entry.values()] for entry in entries)
    return f"worst rows:\n{table([header, *rows])}"


# Lists that get a table of their own, below the figures.
LISTS: dict[str, Callable[[list[Summary]], str]] = {
    "per_class": _per_class,
    "calibration": _calibration,
    "worst": _worst,
}
