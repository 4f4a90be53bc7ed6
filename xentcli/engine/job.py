"""The job that the engine runs, and the observer of its progress."""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xentcli.engine.journal import JobRecord, Journal, Record, digest
from xentcli.engine.plan import Budget
from xentcli.engine.work import Pass, Workspace
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.headers import Headers
from xentcli.stores.paths import is_url
from xentcli.stores.publish.staging import Staging

T = TypeVar("T")
Summary: TypeAlias = dict[str, Any]


class Milestone(NamedTuple):
    """Yielded at each round of a loop of passes, so that the journal need not keep those of earlier rounds.

    The yield returns the state to continue from: `state`, or the journal's at the first yield on `--resume`.
    """

    # What the rounds so far have found, in the types that results.py allows. It must not change later.
    state: Any


# A generator that yields passes one at a time, is sent the merged result of each, and returns a T.
# On `--resume` it runs again from its start, and is sent the journal's results of the finished passes.
Passes: TypeAlias = Generator[Pass | Milestone, Any, T]


@dataclass
class Job:
    """Planned passes with their inputs and outputs. Nothing is written until an `Attempt` runs it."""

    # The generator returns the command's own summary keys. If it raises, nothing is published.
    passes: Passes[Summary]
    # The pass that writes the outputs. The summary counts its blocks and bytes.
    main: Pass
    # The keys of the summary that are known beforehand. Its list of warnings grows as the job runs.
    heading: Summary
    stagings: list[Staging]
    # The absolute paths of everything that is read.
    input_paths: list[str]
    # Noted while the inputs were opened, to detect a change between planning and running.
    headers: Headers
    # The options that affect the result; None if arrays in memory make resuming meaningless.
    identity: Record | None
    # This attempt's budget, and the first attempt's, which chose the outputs' chunks.
    budget: Budget
    planned_for: Budget
    overwrite: bool
    resume: bool
    scheduler: str | None
    # The workspace for reads and writes outside the blocks.
    space: Workspace
    # Run on the calling thread. GPU arrays need its stream and device, and gain nothing from threads.
    inline: bool
    # Converts a journal of an older format to the current one.
    upgrade: Callable[[Record, "Job"], JobRecord]

    @property
    def has_journal(self) -> bool:
        return bool(self.stagings or self.identity)

    @property
    def layouts(self) -> list[Any]:
        """Each output's format and chunks. Finished blocks can be kept only if these are unchanged."""
        outputs = [staging.output for staging in self.stagings]
        return [[output.format, [sink.chunks for sink in output.sinks.values()]] for output in outputs]

    @cached_property
    def layouts_checksum(self) -> str:
        return digest(self.layouts)

    @cached_property
    def journal(self) -> Journal:
        if not self.stagings:
            return Journal.of_user(self.identity)
        return Journal.of_output(min((staging.path for staging in self.stagings), key=is_url))

    def check_outputs(self, stagings: list[Staging]) -> None:
        for_each(stagings, lambda staging: staging.check(self.overwrite))

    def summary(self, main_counts: Counter[str], resumed: int) -> Summary:
        counts = main_counts + self.space.counts
        return self.heading | {
            "seconds": 0.0,
            "bytes_read": counts["bytes_read"],
            "bytes_written": counts["bytes_written"],
            "blocks": self.main.blocks,
            "blocks_resumed": resumed,
            "missing_chunks": sum(count for key, count in counts.items() if key.startswith("missing")),
        }


def for_each(stagings: list[Staging], step: Callable[[Staging], None]) -> None:
    """Applies `step` to each staging. An error names the output that failed."""
    for staging in stagings:
        with named_failure(staging.output.name):
            step(staging)


class Observer:
    """Is told of a job's progress, on the calling thread."""

    def started(self, label: str, work: Pass, fraction: float) -> None:
        """A pass begins, with `fraction` of it already done. The main pass has an empty label."""

    def advanced(self, fraction: float) -> None:
        pass

    def abandoned(self, steps: list[Summary]) -> None:
        """A run has failed after these steps."""

    def published(self, summary: Summary, receipt: Record) -> None:
        """The outputs are published. The journal still exists, so `--resume` would repeat nothing."""
