"""One xent command that is measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.processes import Summary


@dataclass(frozen=True)
class Job:
    title: str
    command: str
    inputs: tuple[Path, ...]
    # Raises AssertionError if the summary or an output is wrong.
    check: Callable[["Job", Summary], None]
    # Both by their names in the Python call. A path among the options is one more input.
    outputs: dict[str, Path] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    # It writes as many bytes as its first input holds, so its floor is a copy and not a read.
    writes_everything: bool = False

    @property
    def all_inputs(self) -> tuple[Path, ...]:
        return *self.inputs, *(value for value in self.options.values() if isinstance(value, Path))

    @property
    def keywords(self) -> dict[str, Any]:
        """For the Python call."""
        return self.outputs | self.options

    @property
    def arguments(self) -> list[object]:
        """For the command line."""
        flags = (word for name, value in self.keywords.items() for word in as_flags(name, value))
        return [self.command, *self.inputs, *flags]


def as_flags(name: str, value: object) -> Iterator[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        yield flag
    elif isinstance(value, dict):
        yield from (f"{flag}={key}={each}" for key, each in value.items())
    else:
        yield from (f"{flag}={each}" for each in (value if isinstance(value, list) else [value]))
