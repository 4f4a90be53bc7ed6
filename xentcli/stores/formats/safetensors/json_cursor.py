"""Walking a large JSON object entry by entry. Parsed whole, it can take thirty times its size."""

import json
import re
from collections.abc import Iterator
from typing import Any

# What all of these raise if the text is not the JSON that was expected.
JSON_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

_decode = json.JSONDecoder().raw_decode
_MARK = re.compile(r"[ \t\n\r]*(.?)[ \t\n\r]*", re.DOTALL)


class JsonCursor:
    def __init__(self, data: bytes) -> None:
        # One byte for each character, whatever they are. Values that need it are decoded again as UTF-8.
        self._text, self._at = data.decode("latin-1"), 0

    def _skip(self, *allowed: str) -> str:
        found = _MARK.match(self._text, self._at)
        if found is None or found[1] not in allowed:
            raise ValueError
        self._at = found.end()
        return found[1]

    def is_at(self, character: str) -> bool:
        return self._text.startswith(character, self._at)

    def keys(self) -> Iterator[str]:
        """Those of the object that comes next. After each, take its value with `value` or `keys`."""
        self._skip("{")
        if self.is_at("}"):
            self._skip("}")
            return
        while True:
            if not self.is_at('"'):
                raise ValueError
            key = self.value()
            self._skip(":")
            yield key
            if self._skip(",", "}") == "}":
                return

    def value(self, most: int = 4096) -> Any:
        """A string, or any other value of no more than `most` bytes."""
        text, start = self._text, self._at
        if self.is_at('"'):
            value, self._at = _decode(text, start)
        else:
            value, length = _decode(text[start : start + most])
            self._at = start + length
        written = text[start : self._at]
        return value if written.isascii() else json.loads(written.encode("latin-1").decode())

    def expect_end(self) -> None:
        self._skip("")
