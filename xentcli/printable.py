"""Names come from files that anyone may have written, so text is made safe before a person sees it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

ENTRIES_AT_ONCE = 1000
# Control codes, line separators, overrides of the writing direction, and the bytes of a name that are
# not UTF-8. Everything else is some language's ordinary text.
UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
LONGEST_WORD, LONGEST_MESSAGE = 512, 2000
# `user:password@`, where a password may hold a slash but is no port, and on the web also `token@`.
USER = r"(?i)(?:(?<=://)[^\s/:@\[]*:(?!\d+/)[^\s@]*@|(?:(?<=http://)|(?<=https://))[^\s/?@]+@)(?:[^\s/@]*@)*"
QUERY = r"""(?i)(https?://[^\s?]*\?)(?:\\.|[^\s"'\\])*[^\s"'\\:;,.)]"""


def redacted(text: str) -> str:
    """Replaces the credentials and the query of each URL with `***`. JSON stays valid."""
    return re.sub(QUERY, r"\1***", re.sub(USER, "***@", text)) if "://" in text else text


def printable(text: str, most: int = LONGEST_MESSAGE) -> str:
    """Makes one safe line of up to `most` characters. It cuts the middle, since the remedy comes last."""
    text = redacted(text)
    if not text.isprintable():
        text = re.sub(UNSAFE, lambda found: found[0].encode("unicode_escape").decode(), text)
    if len(text) > LONGEST_WORD:
        text = " ".join(_cut(word, 120) if len(word) > LONGEST_WORD else word for word in text.split(" "))
    return _cut(text, most)


def _cut(text: str, most: int) -> str:
    kept = (most - 5) // 2
    return text if len(text) <= most else f"{text[:kept]}[...]{text[-kept:]}"


def json_pieces(value: Any, allow_nan: bool = True) -> Iterator[str]:
    """Yields redacted JSON in pieces, so that a large summary is never held whole as text."""
    import json

    if not isinstance(value, dict | list) or not value:
        yield redacted(json.dumps(value, allow_nan=allow_nan))
        return
    is_dict = isinstance(value, dict)
    entries, opening = iter(value.items() if isinstance(value, dict) else value), "{" if is_dict else "["
    if len(value) > ENTRIES_AT_ONCE:
        while some := list(islice(entries, ENTRIES_AT_ONCE)):
            yield opening + redacted(json.dumps(dict(some) if is_dict else some, allow_nan=allow_nan))[1:-1]
            opening = ", "
    for entry in entries:
        yield opening + (f"{redacted(json.dumps(entry[0]))}: " if is_dict else "")
        yield from json_pieces(entry[1] if is_dict else entry, allow_nan)
        opening = ", "
    yield "}" if is_dict else "]"
