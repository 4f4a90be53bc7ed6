"""One argument or option: how it is spelt, parsed and explained."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from xentcli.options import values
from xentcli.tensors import Destination, Tensor

T = TypeVar("T")
D = TypeVar("D")
# "outputs" is a table of outputs by name; "many" is a value that may be repeated.
Kind: TypeAlias = Literal["argument", "input", "output", "outputs", "flag", "value", "many"]


class HelpGroup(Enum):
    """The groups of --help, most used first. In a class of options, each applies to those below it."""

    MAIN = "Main options"
    ROWS = "Which rows count"
    HEADS = "Logits from hidden states"
    LOGITS = "What the logits mean"
    SCORE = "What is computed"
    REPORTS = "Further figures and outputs"
    FILES = "Output files"
    CHECKS = "Checks"
    RUNNING = "Running"


@dataclass(eq=False)
class Option(Generic[T]):
    """An attribute of an `Options` class. On an instance it reads as the value given, or the default."""

    kind: Kind
    parse: Callable[[Any], T]
    default: Any
    metavar: str = ""
    help: str = ""
    # The words that it takes, or for a table of outputs its names.
    choices: tuple[str, ...] = ()
    # An argument or input that may be a list of tensors.
    takes_several: bool = False

    def __set_name__(self, owner: type, name: str) -> None:
        above = takewhile(lambda attribute: attribute is not self, vars(owner).values())
        self.name, self.help_group = name, [HelpGroup.MAIN, *(a for a in above if type(a) is HelpGroup)][-1]

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...

    @overload
    def __get__(self, options: object, owner: type) -> T: ...

    def __get__(self, options: object, owner: type) -> Any:
        # A value that was given lies in the instance's dictionary, where Python looks first.
        return self if options is None else self.default

    @property
    def is_path(self) -> bool:
        return self.kind in ("argument", "input", "output")

    @property
    def repeats(self) -> bool:
        """Whether each mention on a command line is kept. Of any other option the last one counts."""
        return self.kind in ("many", "outputs", "input")

    @property
    def spelling(self) -> str:
        return self.name.upper() if self.kind == "argument" else "--" + self.name.replace("_", "-")


def argument() -> Option[Tensor]:
    return Option("argument", values.tensor, None)


def tensor_input(help: str) -> Option[Tensor | None]:
    return Option("input", values.tensor, None, "TENSOR", help)


def tensor_output(help: str) -> Option[Destination | None]:
    return Option("output", values.destination, None, "OUT", help)


def picture(help: str) -> Option[str | None]:
    return Option("output", values.picture, None, "FILE", f"{help}: PNG, SVG or PDF.")


def named_outputs(*names: str) -> Option[Mapping[str, Destination]]:
    help = f"Write more outputs, by name: {', '.join(names)}."
    return Option("outputs", values.destinations(names), {}, "NAME=OUT", help, names)


def flag(help: str) -> Option[bool]:
    return Option("flag", values.flag, False, help=help)


def value(parse: Callable[[Any], T], metavar: str, help: str, default: D) -> Option[T | D]:
    return Option("value", parse, default, metavar, help)


def choice(choices: Iterable[T], help: str, default: D) -> Option[T | D]:
    by_word = {str(each): each for each in choices}
    return Option("value", values.choice(by_word), default, "|".join(by_word), help, tuple(by_word))


def many(parse: Callable[[Any], T], metavar: str, help: str) -> Option[tuple[T, ...]]:
    return Option("many", values.many(parse), (), metavar, help)


def several(option: Option[Any], parse: Callable[[Any], T]) -> Option[T]:
    option.parse, option.takes_several = parse, True
    return option
