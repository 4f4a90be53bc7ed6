"""Parsers of option values. Each takes a string or a Python value, and raises ValueError."""

import math
import operator
import os
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xentcli.dtypes import FLOATS, dtype_name

Parser: TypeAlias = Callable[[Any], Any]
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def flag(value: Any) -> bool:
    words = {
        "true": True,
        "yes": True,
        "on": True,
        "1": True,
        "false": False,
        "no": False,
        "off": False,
        "0": False,
    }
    if str(value).lower() not in words:
        raise ValueError("true or false")
    return words[str(value).lower()]


def text(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("text")
    return value


def path(value: Any) -> str:
    try:
        return os.path.expanduser(text(os.fspath(value)))
    except (TypeError, ValueError):
        raise ValueError("a path") from None


def tensor(value: Any) -> Any:
    return path(value) if isinstance(value, str | os.PathLike) else value


def destination(value: Any) -> Any:
    if isinstance(value, bool):
        return value or None
    if isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__"):
        return value
    return path(value)


def integer(least: int = -(2**63), most: int = 2**64 - 1) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", value):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise ValueError(f"a whole number from {least} to {most}" if least >= 0 else "a whole number")
        return int(value)

    return parse


def number(least: float = -math.inf, most: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        try:
            result = (
                float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
            )
        except (ValueError, OverflowError):
            result = math.nan
        if not (math.isfinite(result) and least <= result <= most):
            raise ValueError(
                f"a number from {least:g} to {most:g}" if least > -math.inf else "a finite number"
            )
        return result

    return parse


def choice(*choices: Any) -> Parser:
    def parse(value: Any) -> Any:
        for option in choices:
            if str(value) == str(option):
                return option
        raise ValueError(f"one of {', '.join(map(str, choices))}")

    return parse


def float_name(value: Any) -> Any:
    if isinstance(value, np.dtype | type):
        value = dtype_name(np.dtype(value))
    return choice(*FLOATS)(value)


def size(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,20}\.?[0-9]*|\.[0-9]+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        amount, unit, binary = match.groups()
        result = int(float(amount) * (1024 if binary else 1000) ** ("kmgt".index(unit) + 1 if unit else 0))
        if result > 0:
            return result
    raise ValueError("a size such as 64MiB, 2GB or 1.5g")


def chunk_sizes(value: Any) -> tuple[int, ...]:
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    try:
        sizes = tuple(integer(-1)(entry) for entry in entries)
    except ValueError:
        sizes = ()
    if not sizes or 0 in sizes:
        raise ValueError("a length for each axis, with -1 for a whole one, such as 64,-1")
    return sizes


def picture(value: Any) -> str:
    name = path(value)
    if os.path.splitext(name)[1].lower() not in (".png", ".svg", ".pdf") or "://" in name:
        raise ValueError("a local .png, .svg or .pdf file")
    return name


class Condition(NamedTuple):
    key: str
    comparison: str
    limit: float

    def holds(self, value: float | None) -> bool:
        return value is None or bool(COMPARISONS[self.comparison](value, self.limit))

    def __str__(self) -> str:
        return f"{self.key}{self.comparison}{self.limit:g}"


def condition(value: Any) -> Condition:
    if isinstance(value, Condition):
        return value
    try:
        if match := re.fullmatch(r"\s*(\w+)\s*([<>]=?)(.+)", text(value)):
            return Condition(match[1], match[2], number()(match[3]))
    except ValueError:
        pass
    raise ValueError("a summary key, one of < <= > >=, and a number, such as 'kl_mean>0.01'")


def many(parse: Parser) -> Parser:
    return lambda value: tuple(map(parse, value if type(value) in (list, tuple) else [value]))
