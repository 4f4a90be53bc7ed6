"""Reading a job's ordinary command line without click, whose import takes a tenth of a short job.

Anything else is left to click: help, completion, the other commands, and every mistake.
"""

from collections.abc import Sequence
from typing import Any

from xentcli.options.jobs import JOBS

SHORT = {"output": "-o", "quiet": "-q"}


def parse_plain_line(words: Sequence[str]) -> dict[str, Any] | None:
    """The values by option, as click would give them. The first word is the command."""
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
