"""Parsers of option values. Each takes a string or a Python value.

Its ValueError holds what was expected, and then the entry at fault if the value has several.
"""

import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xentcli.device_array import on_device
from xentcli.dtypes import dtype_name
from xentcli.tensors import Destination, Tensor

T = TypeVar("T")
ARRAY_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Tensors(tuple[Tensor, ...]):
    """Several inputs under one name. A plain tuple would be one tensor's numbers."""


def shown(value: Any) -> str:
    """Formats a value for a message, as it would be typed rather than as Python prints it."""
    if isinstance(value, list | tuple):
        words = ",".join(map(shown, value[:20])) or "an empty list"
    elif isinstance(value, Mapping):
        words = ",".join(f"{key}={shown(entry)}" for key, entry in value.items()) or "an empty table"
    else:
        words = str(value).lower() if isinstance(value, bool) else str(value) or "empty text"
    return words if len(words) <= 200 else f"{words[:200]}..."


def flag(value: Any) -> bool:
    yes, no = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    if (word := str(value).lower()) not in yes + no:
        raise ValueError("true or false")
    return word in yes


def text(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("text")
    return value


def path(value: Any) -> str:
    with suppress(TypeError, ValueError):
        return os.path.expanduser(text(os.fspath(value)))
    raise ValueError("a path")


def tensor(value: Any) -> Tensor:
    return path(value) if isinstance(value, str | os.PathLike) else value


def one_or_more(rank: int | None = None) -> Callable[[Any], Tensor | Tensors]:
    """Parses a list of paths, or of arrays of that rank, as several tensors, and any other list as one."""

    def is_whole(entry: Any) -> bool:
        return isinstance(entry, str | os.PathLike) or getattr(entry, "ndim", -1) == rank

    def parse(value: Any) -> Tensor | Tensors:
        is_list = isinstance(value, list | tuple) and value and all(map(is_whole, value))
        if not (is_list or isinstance(value, Tensors)):
            return tensor(value)
        return tensor(value[0]) if len(value) == 1 else Tensors(map(tensor, value))

    return parse


def destination(value: Any) -> Destination | None:
    if isinstance(value, bool):
        return True if value else None
    is_array = on_device(value) or any(
        hasattr(type(value), name) or hasattr(value, name) for name in ARRAY_PROTOCOLS
    )
    return value if is_array else path(value)


def destinations(names: tuple[str, ...]) -> Callable[[Any], Mapping[str, Destination]]:
    """Parses a mapping from names to outputs, or entries of the form NAME=OUT."""
    expected = f"NAME=OUT, with NAME one of {', '.join(names)}"

    def parse(value: Any) -> Mapping[str, Destination]:
        table = {}
        for entry in value.items() if isinstance(value, Mapping) else many(str)(value):
            spelt, place = entry.partition("=")[::2] if isinstance(entry, str) else entry
            if (name := str(spelt).replace("-", "_")) not in names or (isinstance(entry, str) and not place):
                raise ValueError(expected, spelt)
            if name in table:
                raise ValueError("given once for each NAME", f"twice for {name}")
            table[name] = None if place is None else destination(place)
        return {name: table[name] for name in names if table.get(name) is not None}  # type: ignore[misc]

    return parse


def integer(least: int = -(2**63), most: int = 2**64 - 1) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", value):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise ValueError(f"a whole number from {least} to {most}" if least >= 0 else "a whole number")
        return int(value)

    return parse


def number(least: float = -math.inf, most: float = math.inf) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        with suppress(ValueError, OverflowError):
            is_number = isinstance(value, str | Real) and not isinstance(value, bool)
            if is_number and math.isfinite(result := float(value)) and least <= result <= most:
                return result
        raise ValueError(f"a number from {least:g} to {most:g}" if least > -math.inf else "a finite number")

    return parse


def choice(by_word: Mapping[str, T]) -> Callable[[Any], T]:
    def parse(value: Any) -> T:
        # For a dtype, Python callers may also give NumPy's type.
        word = dtype_name(np.dtype(value)) if isinstance(value, np.dtype | type) else str(value)
        if word not in by_word:
            raise ValueError(f"one of {', '.join(by_word)}")
        return by_word[word]

    return parse


def axis(value: Any) -> int | str:
    with suppress(ValueError):
        return text(value) if isinstance(value, str) and re.match(r"[^\W\d]", value) else integer()(value)
    raise ValueError("a whole number, or the name of an axis")


def size(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,20}\.?[0-9]*|\.[0-9]+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        amount, unit, binary = match.groups()
        result = int(float(amount) * (1024 if binary else 1000) ** ("kmgt".index(unit) + 1 if unit else 0))
        if result > 0:
            return result
    raise ValueError("a size such as 64MiB, 2GB or 1.5g")


def listed(parse: Callable[[Any], T], expected: str) -> Callable[[Any], tuple[T, ...]]:
    """Parses one or more values: a list, an array, or text with commas."""

    def parse_all(value: Any) -> tuple[T, ...]:
        entries = value.tolist() if hasattr(value, "tolist") else value
        with suppress(ValueError):
            if parsed := many(parse)(entries.split(",") if isinstance(entries, str) else entries):
                return parsed
        raise ValueError(expected)

    return parse_all


def _chunk_length(value: Any) -> int:
    return integer(1)(value) if str(value).strip() != "-1" else -1


chunk_sizes = listed(_chunk_length, "a length for each axis, with -1 for a whole one, such as 64,-1")


def picture(value: Any) -> str:
    name = path(value)
    if os.path.splitext(name)[1].lower() not in (".png", ".svg", ".pdf") or "://" in name:
        raise ValueError("a local .png, .svg or .pdf file")
    return name


class Condition(NamedTuple):
    key: str
    comparison: str
    limit: float

    def met_in(self, summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Returns the candidates that meet it, or the summary if they lack the key. A null meets it."""
        compare = COMPARISONS[self.comparison]
        own = [each for each in summary.get("candidates", ()) if self.key in each]
        return [e for e in own or [summary] if e.get(self.key) is None or compare(e[self.key], self.limit)]

    def __str__(self) -> str:
        return f"{self.key}{self.comparison}{self.limit:g}"


def condition(value: Any) -> Condition:
    if isinstance(value, Condition):
        return value
    with suppress(ValueError):
        if match := re.fullmatch(r"\s*(\w+)\s*([<>]=?)(.+)", text(value)):
            return Condition(match[1], match[2], number()(match[3]))
    raise ValueError("a summary key, one of < <= > >=, and a number, such as 'kl_mean>0.01'")


def many(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    def parse_entry(entry: Any) -> T:
        try:
            return parse(entry)
        except ValueError as error:
            raise ValueError(error, entry) from None

    return lambda value: tuple(map(parse_entry, value if type(value) in (list, tuple) else [value]))
