"""How far a job has got, in words, and a line of that in the log at a steady interval."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from xentcli.engine.job import Observer
from xentcli.ops.wording import duration, size
from xentcli.options.common import Options
from xentcli.printable import printable


class Pass(NamedTuple):
    """One reading of the inputs."""

    # Empty for the main pass of a single job.
    label: str
    total_bytes: int
    # The share that an interrupted job had done, and when this one took it up.
    resumed: float
    began: float


class Progress(Observer):
    def __init__(self, command: str) -> None:
        self.command, self.fraction = command, 0.0
        self.current: Pass | None = None
        self.ended = threading.Event()

    def started(self, label: str, total_bytes: int, fraction: float) -> None:
        self.current, self.fraction = Pass(label, total_bytes, fraction, time.monotonic()), fraction

    def advanced(self, fraction: float) -> None:
        self.fraction = fraction

    def line(self) -> str:
        current, fraction = self.current, self.fraction
        if current is None:
            return f"{self.command}: opening the inputs"
        done = f"{percent(fraction)}, {size(fraction * current.total_bytes)} of {size(current.total_bytes)}"
        if fraction >= 1:
            done += ", finishing"
        elif fraction > current.resumed:
            per_second = (fraction - current.resumed) / (time.monotonic() - current.began)
            rate, left = size(per_second * current.total_bytes), duration((1 - fraction) / per_second)
            done += f", {rate}/s, {left} left"
        return f"{self.command}{current.label and ', '}{current.label}: {done}"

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
    progress, is_asked = Progress(options.command), options.is_given("progress_every") and not options.quiet
    with progress.logging(options.progress_every if is_asked else None):
        yield progress


def percent(fraction: float) -> str:
    """Rounded down, so that 100% means done."""
    return f"{int(1000 * fraction) / 10:g}%"
