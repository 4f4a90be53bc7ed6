"""What a shell offers for an option's value when Tab is pressed."""

from typing import Any

import click
from click.shell_completion import CompletionItem

from xentcli.ops.table import OPERATIONS, numbers_of
from xentcli.options.option import Option


def complete(option: Option[Any] | None, context: click.Context, typed: str) -> list[CompletionItem]:
    """`option` is None for the arguments of `run` and `info`, which are paths."""
    if option is None or option.is_path:
        return [CompletionItem(typed, type="file")]
    if option.name == "fail_if":
        commands = [context.command.name] if context.command.name in OPERATIONS else OPERATIONS
        words = sorted({key for command in commands for key in numbers_of(command)})
    else:
        words = [f"{name}=" if option.kind == "outputs" else name for name in option.choices]
    return [CompletionItem(word) for word in words if word.startswith(typed)]
