"""What each command does with the words that it was given. Each imports only what it needs."""

from typing import Any

from xentcli.cli.console import Console
from xentcli.cli.terminal import show, watching
from xentcli.errors import UsageError
from xentcli.options.jobs import JOBS


def _given(values: dict[str, Any]) -> dict[str, Any]:
    """Without what click puts in for an option that is absent."""
    return {name: value for name, value in values.items() if value not in (None, False, ())}


def job(command: str, console: Console, /, **values: Any) -> None:
    from xentcli.ops.perform import check_thresholds, perform
    from xentcli.ops.table import parse_options

    given = _given(values)
    for name, option in JOBS[command].declared().items():
        # The last of two masks, or of two heads, is seldom all that was meant.
        if option.kind == "input" and not option.takes_several and name in given:
            given[name], *others = dict.fromkeys(given[name])
            if others:
                raise UsageError(
                    f"{option.spelling} is given as both {given[name]} and {others[0]}; keep one"
                )
    options = parse_options(command, given)
    with watching(console, options) as terminal:
        summary, _ = perform(options, terminal)
    if options.dry_run:
        show(console, summary)
    check_thresholds(options, summary)


def run(console: Console, config: str, **values: Any) -> None:
    from xentcli.ops.config import read_config
    from xentcli.ops.run import Run

    parsed = read_config(config, _given(values))
    with watching(console, parsed.options) as terminal:
        Run(parsed, terminal).perform()


def info(console: Console, tensor: tuple[str, ...], json: bool, quiet: bool) -> None:
    from xentcli.ops.info import info as describe

    show(console, describe(tensor))
