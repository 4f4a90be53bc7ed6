"""What runs a job's blocks."""

from collections.abc import Callable
from typing import Protocol

from xentcli.engine.work import Ledger, Pass

TICK_SECONDS = 0.1


class Executor(Protocol):
    def run(self, work: Pass, ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
        """Runs the blocks from `ledger.done` on, and records each outcome there.

        One process has at most `workers` blocks under way. `tick` is called on this thread, about
        every TICK_SECONDS. Of several failures the earliest block's is raised, whatever the timing.
        """

    def close(self) -> None: ...
