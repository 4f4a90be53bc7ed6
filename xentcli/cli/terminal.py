"""What the user sees of a job: a bar on a terminal or lines in a log, then warnings and the summary."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from xentcli.cli.console import YELLOW, Console
from xentcli.cli.report import render
from xentcli.engine.job import Summary
from xentcli.engine.journal import Record
from xentcli.engine.work import Pass
from xentcli.ops.progress import Progress, percent
from xentcli.ops.wording import warnings_of
from xentcli.options.common import Options
from xentcli.printable import json_pieces, printable
from xentcli.stores.io.failures import named_failure

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

# A job that ends sooner is not slowed by importing rich.
BAR_AFTER_SECONDS = 0.09
LOG_SECONDS = 60


def show(console: Console, summary: Summary) -> None:
    """Prints the summary and then the warnings, so that a long table cannot push them off the screen."""
    try:
        with named_failure("standard output"):
            console.result(json_pieces(summary, allow_nan=False) if console.as_json else [render(summary)])
    finally:
        _warn(console, summary)


def _warn(console: Console, summary: Summary) -> None:
    for warning in warnings_of(summary):
        console.say("warning: ", warning, YELLOW)


@contextmanager
def watching(console: Console, options: Options) -> Iterator["Terminal"]:
    console.as_json = options.json
    has_bar = not options.quiet and sys.stderr.isatty()
    terminal = Terminal(console, options.command, has_bar)
    try:
        with terminal.logging(None if options.quiet or has_bar else options.progress_every or LOG_SECONDS):
            yield terminal
    finally:
        terminal.remove_bar()


class Terminal(Progress):
    def __init__(self, console: Console, command: str, has_bar: bool) -> None:
        super().__init__(command)
        self.console, self.has_bar = console, has_bar
        self.bar: Bar | None = None

    def started(self, label: str, work: Pass, fraction: float) -> None:
        super().started(label, work, fraction)
        self.advanced(fraction)

    def advanced(self, fraction: float) -> None:
        super().advanced(fraction)
        self.console.position = f"at {percent(fraction)} of {self.label or 'the job'}"
        if (
            self.bar is None
            and self.has_bar
            and fraction < 1
            and time.monotonic() - self.began > BAR_AFTER_SECONDS
        ):
            self.bar = _started_bar()
        if self.bar is not None:
            label, pace = printable(self.label or self.command, 60), ", ".join(self.timing())
            self.bar.update(
                self.bar.task_ids[0], completed=fraction, description=label, pace=pace, refresh=True
            )

    def remove_bar(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None

    def published(self, summary: Summary, receipt: Record) -> None:
        # From here on, an exit status of 130 or 143 would invite running a finished update again.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self.ended.set()
        self.remove_bar()
        show(self.console, summary)

    def abandoned(self, steps: list[Summary]) -> None:
        self.remove_bar()
        _warn(self.console, {"steps": steps})


def _started_bar() -> "Bar":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[pace]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        auto_refresh=False,
    )
    bar.add_task("", total=1, pace="")
    bar.start()
    return bar
