"""How far a job has got, in words, and a line of that in the log at a steady interval."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from xentcli.engine.job import Observer
from xentcli.engine.work import Pass
from xentcli.ops.wording import duration, size
from xentcli.options.common import Options
from xentcli.printable import printable


class PassUnderWay(NamedTuple):
    # Empty for the main pass of a single job.
    label: str
    # Its size, and whether that is in rows or in bytes.
    total: int
    in_rows: bool
    # The share that an interrupted job had done, and when this one took it up.
    resumed: float
    began: float

    def amount(self, fraction: float) -> str:
        return f"{fraction * self.total:,.0f} rows" if self.in_rows else size(fraction * self.total)

    def pace(self, fraction: float) -> str:
        """The speed and the time that is left; empty until this attempt has done something."""
        if fraction >= 1 or fraction <= self.resumed:
            return "finishing" if fraction >= 1 else ""
        rate = (fraction - self.resumed) / (time.monotonic() - self.began)
        return f"{self.amount(rate)}/s, {duration((1 - fraction) / rate)} left"


class Progress(Observer):
    def __init__(self, command: str) -> None:
        self.command, self.fraction = command, 0.0
        self.current: PassUnderWay | None = None
        self.began, self.ended = time.monotonic(), threading.Event()

    def started(self, label: str, work: Pass, fraction: float) -> None:
        total, in_rows = work.progress_rows or work.input_bytes, bool(work.progress_rows)
        self.current, self.fraction = (
            PassUnderWay(label, total, in_rows, fraction, time.monotonic()),
            fraction,
        )

    def advanced(self, fraction: float) -> None:
        self.fraction = fraction

    def timing(self, current: PassUnderWay) -> str:
        """Of a pass that is one among several, its own pace does not tell how long the job has taken."""
        so_far = current.label and f"{duration(time.monotonic() - self.began)} so far"
        return ", ".join(filter(None, [current.pace(self.fraction), so_far]))

    def line(self) -> str:
        current, fraction = self.current, self.fraction
        if current is None:
            return f"{self.command}: opening the inputs"
        parts = (
            percent(fraction),
            f"{current.amount(fraction)} of {current.amount(1)}",
            self.timing(current),
        )
        return f"{self.command}{current.label and ', '}{current.label}: {', '.join(filter(None, parts))}"

    @contextmanager
    def logging(self, every: float | None) -> Iterator[None]:
        """The lines come from a thread of their own, so that a job that waits for storage has them too."""
        if every is None:
            yield
            return

        def log() -> None:
            while not self.ended.wait(every):
                with suppress(OSError):
                    sys.stderr.write(printable(self.line()) + "\n")

        thread = threading.Thread(target=log, name="xent-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.ended.set()
            thread.join()


@contextmanager
def logged_if_asked(options: Options) -> Iterator[Progress]:
    """For Python calls, which are silent unless they are given `progress_every`."""
    with (progress := Progress(options.command)).logging(None if options.quiet else options.progress_every):
        yield progress


def percent(fraction: float) -> str:
    """Rounded down, so that 100% means done."""
    return f"{int(1000 * fraction) / 10:g}%"
