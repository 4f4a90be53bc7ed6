"""The operations, by command. The engine and the pipelines know none by name."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, cast

from xentcli.errors import UsageError
from xentcli.ops.operation import Operation
from xentcli.options.common import Options, unknown
from xentcli.options.jobs import JOBS

# Each module is an `Operation`. It is imported when its command runs, which keeps start-up short.
OPERATIONS = {
    "softmax": "xentcli.ops.softmax",
    "loss": "xentcli.ops.loss",
    "update": "xentcli.ops.update",
    "merge": "xentcli.ops.merge",
    "compare": "xentcli.ops.compare",
}
COMMON_NUMBERS = ("seconds", "bytes_read", "bytes_written", "blocks", "blocks_resumed", "missing_chunks")


@cache
def operation(command: str) -> Operation:
    return cast(Operation, import_module(OPERATIONS[command]))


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
