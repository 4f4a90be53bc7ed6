"""How far a job has got, in words, and a line of that in the log at a steady interval."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xentcli.engine.job import Observer
from xentcli.engine.work import Pass
from xentcli.ops.wording import duration, size
from xentcli.options.common import Options
from xentcli.printable import printable


class Progress(Observer):
    def __init__(self, command: str) -> None:
        self.command, self.began, self.ended = command, time.monotonic(), threading.Event()
        # These describe the pass under way. The main pass of a single job has no label.
        self.label, self.fraction = "", 0.0
        self._work: Pass | None = None

    def started(self, label: str, work: Pass, fraction: float) -> None:
        # The share that an interrupted job had done, and when this one took it up.
        self._resumed, self._taken_up = fraction, time.monotonic()
        self.label, self.fraction, self._work = label, fraction, work

    def advanced(self, fraction: float) -> None:
        self.fraction = fraction

    def _amount(self, fraction: float) -> str:
        assert self._work is not None
        rows = self._work.progress_rows
        return f"{fraction * rows:,.0f} rows" if rows else size(fraction * self._work.input_bytes)

    def timing(self) -> list[str]:
        """The pass's speed and the time that is left; for one among several, also the job's time so far."""
        fraction, now = self.fraction, time.monotonic()
        parts = ["finishing"] if fraction >= 1 else []
        if fraction < 1 and (rate := (fraction - self._resumed) / max(1e-9, now - self._taken_up)) > 0:
            parts = [f"{self._amount(rate)}/s", f"{duration((1 - fraction) / rate)} left"]
        return [*parts, f"{duration(now - self.began)} so far"] if self.label else parts

    def line(self) -> str:
        if self._work is None:
            return f"{self.command}: opening the inputs"
        parts = percent(self.fraction), f"{self._amount(self.fraction)} of {self._amount(1)}", *self.timing()
        return f"{self.command}{self.label and ', '}{self.label}: {', '.join(parts)}"

    @contextmanager
    def logging(self, every: float | None) -> Iterator[None]:
        """Logs lines from a thread of its own, so that they appear even while storage stalls."""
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
    """Logs the progress of a Python call, if it was given `progress_every`."""
    with (progress := Progress(options.command)).logging(None if options.quiet else options.progress_every):
        yield progress


def percent(fraction: float) -> str:
    """Rounded down, so that 100% means done."""
    return f"{int(1000 * fraction) / 10:g}%"
