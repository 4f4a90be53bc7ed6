"""What the engine is given to run, and who hears of its progress."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from xentcli.engine.journal import Journal, Record, digest
from xentcli.engine.plan import Budget
from xentcli.engine.work import Ledger, Work
from xentcli.stores.io.headers import Headers
from xentcli.stores.paths import is_url
from xentcli.stores.publish.staging import Staging

Summary: TypeAlias = dict[str, Any]


class Job(ABC):
    """Planned work with its inputs and outputs. An `Attempt` runs it."""

    work: Work
    stagings: list[Staging]
    # Absolute, of everything that is read.
    input_paths: list[str]
    # Noted while the inputs were opened.
    headers: Headers
    # The options that affect the result; None if arrays in memory make resuming meaningless.
    identity: Record | None
    # The budget that decided the blocks. A resumed job keeps its first one.
    planned_for: Budget

    @abstractmethod
    def change_since(self, earlier: Record) -> str | None:
        """In words, how the options differ from an earlier identity; None if this is the same job."""

    @abstractmethod
    def prepare(self, run: Callable[[Work], Any], ledger: Ledger) -> None:
        """Any pass that must come before the ledger's remaining blocks; `run` returns its merged partial."""

    @abstractmethod
    def summarise(self, ledger: Ledger, resumed: int) -> Summary:
        """Called before anything is published, so an error here publishes nothing."""

    @cached_property
    def plan_checksum(self) -> str:
        """Finished blocks are good for one cut into blocks, written in one layout."""
        outputs = [staging.output for staging in self.stagings]
        layouts = [[output.format, [sink.chunks for sink in output.sinks.values()]] for output in outputs]
        return digest([self.work.plan, layouts])

    @cached_property
    def journal(self) -> Journal:
        if not self.stagings:
            return Journal.of_user(self.identity)
        return Journal.of_output(min((staging.path for staging in self.stagings), key=is_url))


class Settings(NamedTuple):
    """How one attempt runs. None of it affects the result."""

    budget: Budget
    overwrite: bool
    resume: bool
    scheduler: str | None


class Observer:
    """Hears of a job's progress, on the calling thread."""

    def started(self, label: str, total_bytes: int, fraction: float) -> None:
        pass

    def advanced(self, fraction: float) -> None:
        pass

    def abandoned(self, steps: list[Summary]) -> None:
        """A run has failed after these steps."""

    def published(self, summary: Summary, receipt: Record) -> None:
        """The journal is still there: whatever interrupts this, `--resume` repeats nothing."""
