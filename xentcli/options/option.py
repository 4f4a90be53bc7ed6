"""One argument or option: how it is spelt, parsed and explained."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from xentcli.options import values
from xentcli.tensors import Destination, Tensor

T = TypeVar("T")
D = TypeVar("D")
# "outputs" is a table of outputs by name; "many" is a value that may be repeated.
Kind: TypeAlias = Literal["argument", "input", "output", "outputs", "flag", "value", "many"]


class Heading(Enum):
    """The groups of --help, the most used first. A class of options names one above the options for it."""

    MAIN = "Main options"
    ROWS = "Which rows count"
    HEADS = "Logits from hidden states"
    LOGITS = "What the logits mean"
    SCORE = "What is computed"
    REPORTS = "Further figures and outputs"
    FILES = "Output files"
    CHECKS = "Checks"
    RUNNING = "Running"


class Option(Generic[T]):
    """An attribute of an `Options` class. On an instance it reads as the value given, or the default."""

    name: str

    def __init__(
        self, kind: Kind, parse: Callable[[Any], T], default: T, metavar: str = "", help: str = ""
    ) -> None:
        self.kind, self.parse, self.default, self.metavar, self.help = kind, parse, default, metavar, help
        self.is_required = kind == "argument"
        # False if an interrupted job may be resumed with another value.
        self.shapes_result = True
        # The words that it takes, or for a table of outputs its names.
        self.choices = tuple(metavar.split("|")) if "|" in metavar else ()
        # An argument or input that may be a list of tensors.
        self.takes_several = False

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...

    @overload
    def __get__(self, options: object, owner: type) -> T: ...

    def __get__(self, options: object, owner: type) -> Self | T:
        # A value that was given lies in the instance's dictionary, where Python looks first.
        return self if options is None else self.default

    @property
    def is_path(self) -> bool:
        return self.kind in ("argument", "input", "output")

    @property
    def repeats(self) -> bool:
        return self.kind in ("many", "outputs") or (self.kind == "input" and self.takes_several)

    @property
    def spelling(self) -> str:
        return self.name.upper() if self.kind == "argument" else "--" + self.name.replace("_", "-")


def argument(parse: Callable[[Any], T]) -> Option[T]:
    missing: Any = None
    return Option("argument", parse, missing)


def tensor_input(help: str) -> Option[Tensor | None]:
    return Option("input", values.tensor, None, "TENSOR", help)


def tensor_output(help: str) -> Option[Destination | None]:
    return Option("output", values.destination, None, "OUT", help)


def named_outputs(names: Iterable[str], help: str) -> Option[Mapping[str, Destination]]:
    names = tuple(names)
    option: Option[Mapping[str, Destination]] = Option(
        "outputs", values.destinations(names), {}, "NAME=OUT", f"{help}: {', '.join(names)}. Repeatable."
    )
    option.choices = names
    return option


def flag(help: str) -> Option[bool]:
    return Option("flag", values.flag, False, help=help)


def value(parse: Callable[[Any], T], metavar: str, help: str, default: D) -> Option[T | D]:
    return Option("value", parse, default, metavar, help)


def choice(choices: Iterable[T], help: str, default: D) -> Option[T | D]:
    choices = tuple(choices)
    return value(values.choice(*choices), "|".join(map(str, choices)), help, default)


def dtype_choice(names: Iterable[str], help: str, default: D) -> Option[str | D]:
    """Python callers may also give NumPy's type."""
    names = tuple(names)
    return value(values.type_name(*names), "|".join(names), help, default)


def many(parse: Callable[[Any], T], metavar: str, help: str) -> Option[tuple[T, ...]]:
    return Option("many", values.many(parse), (), metavar, f"{help} Repeatable.")


def required(option: Option[T | None]) -> Option[T]:
    option.is_required = True
    return option  # type: ignore[return-value]  # It is never left at its default of None.


def several(option: Option[T], parse: Callable[[Any], Any]) -> Option[T]:
    option.parse, option.takes_several = parse, True
    return option


def free_on_resume(option: Option[T]) -> Option[T]:
    option.shapes_result = False
    return option
