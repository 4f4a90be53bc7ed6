"""Saving a job's progress to its journal. Each save, a *checkpoint*, first syncs what it counts."""

import os
import time
from contextlib import suppress
from typing import Any

from xentcli.engine.job import Job, Milestone, Summary, for_each
from xentcli.engine.journal import JobRecord, Record
from xentcli.engine.results import from_journal, to_journal
from xentcli.engine.watch import InputWatch
from xentcli.engine.work import Ledger, Pass
from xentcli.errors import XentError
from xentcli.stores.io.durable import sync
from xentcli.stores.io.failures import named_failure

# The interval between checkpoints doubles from the first of these to the second.
FIRST_SECONDS, USUAL_SECONDS = 0.25, 1.0
# Slow checkpoints are spaced out to take only this share of the time: writing a long journal
# occupies a core, and a slow sync stalls the disk's other writes.
SHARE_OF_TIME, MOST_SECONDS = 0.025, 60.0
# Each checkpoint looks at every input file, so the cost of the first is known beforehand.
SECONDS_PER_INPUT = 1e-5
# The key of the latest `Milestone` among the journal's passes.
MILESTONE = "milestone"


class JournalWriter:
    def __init__(self, job: Job, inputs: InputWatch) -> None:
        self.job, self.inputs = job, inputs
        self.job_id = os.urandom(6).hex()
        # True once the journal and scratch files on disk belong to this job, not to an earlier one.
        self.owns_scratch = False
        # False after a failed sync, which may have dropped data even though a retry would succeed.
        self._may_count_more = True
        # The journal's entry for each pass, by name, including those kept from an earlier attempt.
        self.entries: dict[str, Record] = {}
        # This attempt's ledgers, its latest milestone, and how many ledgers precede the first milestone.
        self._ledgers: list[Ledger] = []
        self._milestone: Milestone | None = None
        self._before_loop = 0
        self._unsynced: set[str] = set()
        self._has_synced_all = False
        self._interval = FIRST_SECONDS
        self._schedule(SECONDS_PER_INPUT * len(job.input_paths))

    def _schedule(self, cost: float) -> None:
        self._due = time.monotonic() + max(self._interval, min(cost / SHARE_OF_TIME, MOST_SECONDS))

    def _write(self, state: JobRecord, synced: bool = True) -> None:
        job = self.job
        record = JobRecord(job=self.job_id, options=job.identity, inputs=self.inputs.stamps)
        plan = JobRecord(samples=self.inputs.samples, budget=job.planned_for, layouts=job.layouts_checksum)
        job.journal.write(record | plan | state, synced)
        self.owns_scratch = True

    def _write_passes(self, synced: bool) -> None:
        passes = self.entries
        if self._milestone:
            passes = passes | {MILESTONE: {"done": 1} | to_journal(self._milestone.state)}
        self._write({"done": sum(entry["done"] for entry in passes.values()), "passes": passes}, synced)

    def begin(self) -> None:
        """Replaces any earlier journal with one that has only `entries`, and stages the outputs anew."""
        if self.job.stagings:
            # This records no new block, so it needs no sync.
            self._write_passes(synced=False)
            for_each(self.job.stagings, lambda staging: staging.begin(self.job_id))
        elif self.job.identity and not self.entries:
            with suppress(OSError):
                self.job.journal.remove()

    def take_over(self, job_id: str) -> None:
        self.job_id, self.owns_scratch = job_id, True

    def open_ledger(self, work: Pass) -> Ledger:
        """Returns a ledger for the next pass, resumed from the journal if possible."""
        if work.name in self.entries and not work.try_resume(self.entries[work.name]):
            del self.entries[work.name]
        self._ledgers.append(Ledger(work, self.entries.get(work.name)))
        return self._ledgers[-1]

    def reach(self, milestone: Milestone) -> Any:
        """Drops the passes since the previous milestone, and returns the state to continue from."""
        if stored := self.entries.pop(MILESTONE, None):
            milestone = Milestone(from_journal(stored))
        while self._milestone and len(self._ledgers) > self._before_loop:
            self.entries.pop(self._ledgers.pop().work.name, None)
        self._milestone, self._before_loop = milestone, len(self._ledgers)
        return milestone.state

    def save_if_due(self) -> None:
        if (before := time.monotonic()) >= self._due:
            self.save()
            self._interval = min(USUAL_SECONDS, 2 * self._interval)
            self._schedule(time.monotonic() - before)

    def save(self) -> None:
        job, entries = self.job, self.entries
        ahead = [each for each in self._ledgers if each.done > entries.get(each.work.name, {}).get("done", 0)]
        if job.identity is None or not self._may_count_more or not (ahead or self._milestone):
            return
        states = {each.work.name: state for each in ahead if (state := each.snapshot(self._unsynced))}
        self.inputs.take_samples()
        self.inputs.check(quickly=True)
        try:
            self._sync()
            self.entries = entries | states
            self._write_passes(synced=bool(job.stagings))
        except XentError:
            self._may_count_more = False
            # A read-only home folder must not fail a job that writes nothing.
            if job.stagings:
                raise

    def _sync(self) -> None:
        """Syncs all outputs at once, since one syncfs is much quicker than an fsync of each."""
        stagings = self.job.stagings
        with named_failure(stagings[0].output.name if stagings else None):
            # Headers, metadata and copied files are written outside the blocks.
            for staging in [] if self._has_synced_all else stagings:
                self._unsynced |= staging.paths_to_sync()
            sync(self._unsynced)
        self._unsynced, self._has_synced_all = set(), True

    def seal_outputs(self) -> dict[str, str]:
        """Completes and syncs the outputs. Returns, for each path, a mark that identifies its output."""
        could_count_more, self._may_count_more = self._may_count_more, False
        for_each(self.job.stagings, lambda staging: staging.seal())
        self._has_synced_all = False
        self._sync()
        self._may_count_more = could_count_more
        return {staging.path: staging.mark() for staging in self.job.stagings}

    def save_sealed(self, marks: dict[str, str], summary: Summary) -> None:
        """Records that the outputs are complete, so that a resumed job only has to publish them."""
        self.entries, self._ledgers = {}, []
        self._write({"marks": marks, "summary": summary})
