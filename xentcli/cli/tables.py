"""Plain text tables. Importing rich for them would double a short job's time."""

from collections.abc import Iterable, Sequence

from xentcli.printable import printable

LONGEST_CELL = 500
MOST_LISTED = 5


def table(rows: Iterable[Sequence[str]], align_right: bool = False) -> str:
    cells = [[printable(cell, LONGEST_CELL) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pad = str.rjust if align_right else str.ljust
    return "\n".join("  ".join(map(pad, row, widths)).rstrip() for row in cells)


def number(value: object, form: str = ".7g", absent: str = "undefined") -> str:
    """`form` is for floats."""
    if isinstance(value, float):
        return format(value, form)
    return absent if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def first_few(words: Sequence[str]) -> str:
    more = len(words) - MOST_LISTED
    return ", ".join(words[:MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
