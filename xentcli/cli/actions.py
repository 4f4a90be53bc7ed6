"""What each command does with the words that it was given. Each imports only what it needs."""

from typing import Any

from xentcli.cli.console import Console
from xentcli.cli.terminal import show, watching


def _given(values: dict[str, Any]) -> dict[str, Any]:
    """Without what click puts in for an option that is absent."""
    return {name: value for name, value in values.items() if value not in (None, False, ())}


def load(command: str) -> None:
    """Imports what that job will need."""
    from xentcli.ops.table import operation

    operation(command)


def job(command: str, console: Console, /, **values: Any) -> None:
    from xentcli.ops.perform import check_thresholds, perform
    from xentcli.ops.table import parse_options

    options = parse_options(command, _given(values))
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
