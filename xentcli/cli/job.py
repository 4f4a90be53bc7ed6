"""A job on the command line. Its ordinary spelling is read without click, whose import is slow.

Anything else is left to click: help, completion, the other commands, and every mistake.
"""

from collections.abc import Sequence
from typing import Any

from xentcli.cli.console import Console
from xentcli.cli.terminal import show, watching
from xentcli.errors import UsageError
from xentcli.ops.perform import check_thresholds, perform
from xentcli.ops.table import JOBS, parse_options

SHORT = {"output": "-o", "quiet": "-q"}


def parse_plain_line(words: Sequence[str]) -> dict[str, Any] | None:
    """Parses the words as click would, or returns None to leave them to click. The first is the command."""
    if not words or words[0] not in JOBS:
        return None
    declared = JOBS[words[0]].declared()
    arguments = [option for option in declared.values() if option.kind == "argument"]
    flags = {option.spelling: option for option in declared.values() if option.kind != "argument"}
    flags |= {short: declared[name] for name, short in SHORT.items()}
    values: dict[str, Any] = {}
    positional: list[Any] = []
    rest = iter(words[1:])
    for word in rest:
        if not word.startswith("-"):
            positional.append(word)
            continue
        flag, equals, attached = word.partition("=") if word.startswith("--") else (word, "", "")
        if (option := flags.get(flag)) is None or (equals and option.kind == "flag"):
            return None
        value = True if option.kind == "flag" else attached if equals else next(rest, None)
        if value is None:
            return None
        values[option.name] = (*values.get(option.name, ()), value) if option.repeats else value
    if arguments[-1].takes_several and len(positional) >= len(arguments):
        positional[len(arguments) - 1 :] = [tuple(positional[len(arguments) - 1 :])]
    if len(positional) != len(arguments):
        return None
    return values | {argument.name: word for argument, word in zip(arguments, positional, strict=True)}


def perform_job(command: str, console: Console, /, **given: Any) -> None:
    for name, option in JOBS[command].declared().items():
        # Refuse a repeated input: whoever gives two masks seldom means only the last.
        if option.kind == "input" and not option.takes_several and name in given:
            given[name], *others = dict.fromkeys(given[name])
            if others:
                raise UsageError(f"{option.spelling} is both {given[name]} and {others[0]}; keep one")
    options = parse_options(command, given)
    with watching(console, options) as terminal:
        summary, _ = perform(options, terminal)
    if options.dry_run:
        show(console, summary)
    check_thresholds(options, summary)
