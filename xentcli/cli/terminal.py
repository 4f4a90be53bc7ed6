"""What the user sees of a job: a progress bar on a terminal, then warnings and the summary."""

import json
import signal
import sys
import time
from typing import Any

import click

from xentcli.cli.report import render
from xentcli.engine.job import Observer, Summary
from xentcli.engine.journal import Record
from xentcli.stores.io.failures import named_failure

# A job that ends sooner is not slowed by importing rich.
BAR_AFTER_SECONDS = 0.09


class Terminal(Observer):
    def __init__(self, command: str, as_json: bool, quiet: bool) -> None:
        self.command, self.as_json = command, as_json
        self.shows_progress = not quiet and sys.stderr.isatty()
        self.bar: Any = None
        self.task: Any = None

    def started(self, label: str, total_bytes: int, fraction: float) -> None:
        self.close()
        self.label, self.total, self.since = label or self.command, total_bytes, time.monotonic()

    def advanced(self, fraction: float) -> None:
        if self.bar is not None:
            self.bar.update(self.task, completed=fraction * self.total, refresh=True)
        elif self.shows_progress and fraction < 1 and time.monotonic() - self.since > BAR_AFTER_SECONDS:
            from rich import progress
            from rich.console import Console

            self.bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
            )
            self.task = self.bar.add_task(self.label, total=self.total, completed=fraction * self.total)
            self.bar.start()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None

    def published(self, summary: Summary, receipt: Record) -> None:
        # From here on, an exit status of 130 or 143 would invite running a finished update again.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self.show(summary)

    def abandoned(self, steps: list[Summary]) -> None:
        self._warn(steps)

    def _warn(self, steps: list[Summary]) -> None:
        self.close()
        for step in steps:
            for warning in step.get("warnings", ()):
                click.echo(f"warning: {warning}", err=True)

    def show(self, summary: Summary) -> None:
        self._warn(summary.get("steps", [summary]))
        with named_failure("standard output"):
            click.echo(json.dumps(summary, allow_nan=False) if self.as_json else render(summary))
