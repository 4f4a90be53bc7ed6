"""The commands that run a job: the options of each, and its operation. The engine knows none by name."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from xentcli.errors import UsageError
from xentcli.options.common import Options, unknown
from xentcli.options.fit import FitOptions
from xentcli.options.members import MergeOptions, UpdateOptions
from xentcli.options.rows import CompareOptions, LossOptions, SoftmaxOptions

JOBS: dict[str, type[Options]] = {
    options.command: options
    for options in (SoftmaxOptions, LossOptions, FitOptions, UpdateOptions, MergeOptions, CompareOptions)
}
COMMON_NUMBERS = ("seconds", "bytes_read", "bytes_written", "blocks", "blocks_resumed", "missing_chunks")


def operation(command: str) -> ModuleType:
    """The module that is named after the command. It is imported only now, which keeps start-up short.

    Its `plan(options, context)` opens the inputs and returns a `Plan`. Its `FAIL_IF_KEYS` maps each
    number in its summary to the option that it needs, or to None.
    """
    return import_module(f"xentcli.ops.{command}")


def fail_if_keys(command: str) -> dict[str, str | None]:
    """The keys that --fail-if can ask about, each with the option that it needs, or None."""
    return dict.fromkeys(COMMON_NUMBERS) | dict(operation(command).FAIL_IF_KEYS)


def parse_options(command: str, given: Mapping[str, Any]) -> Options:
    options = JOBS[command](given)
    for condition in options.fail_if:
        numbers = fail_if_keys(command)
        if condition.key not in numbers:
            raise unknown("--fail-if key", condition.key, numbers)
        if (needed := numbers[condition.key]) and vars(options).get(needed, False) is False:
            raise UsageError(f"--fail-if on {condition.key} needs {options.declared()[needed].spelling}")
    return options
