"""The operations, by command. The engine knows none by name."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from xentcli.errors import UsageError
from xentcli.options.common import Options, unknown
from xentcli.options.jobs import JOBS

COMMON_NUMBERS = ("seconds", "bytes_read", "bytes_written", "blocks", "blocks_resumed", "missing_chunks")


@cache
def operation(command: str) -> ModuleType:
    """The module that is named after the command. It is imported only now, which keeps start-up short.

    Its `plan(options, context)` opens the inputs and returns a `Plan`. Its `NUMBERS` has the numbers in its
    summary, each with the option without which it is not reported, or None.
    """
    return import_module(f"xentcli.ops.{command}")


def numbers_of(command: str) -> dict[str, str | None]:
    """The keys that --fail-if can ask about, each with the option that it needs, or None."""
    return dict.fromkeys(COMMON_NUMBERS) | dict(operation(command).NUMBERS)


def parse_options(command: str, given: Mapping[str, Any]) -> Options:
    options = JOBS[command](given)
    for condition in options.fail_if:
        numbers = numbers_of(command)
        if condition.key not in numbers:
            raise unknown("--fail-if key", condition.key, numbers)
        if (needed := numbers[condition.key]) and not options.is_set(needed):
            raise UsageError(f"--fail-if on {condition.key} needs {options.declared()[needed].spelling}")
    return options
