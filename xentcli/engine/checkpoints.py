"""Writing a job's progress to its journal, as often as that is cheap, and only once it is true."""

import os
import time
from contextlib import suppress
from typing import Any

from xentcli.engine.job import Job, Milestone, Summary
from xentcli.engine.journal import Record
from xentcli.engine.results import packed, unpacked
from xentcli.engine.watch import InputWatch
from xentcli.engine.work import Ledger
from xentcli.errors import XentError
from xentcli.stores.io.durable import sync
from xentcli.stores.io.failures import named_failure

# The interval doubles from the first of these to the second.
FIRST_SECONDS, USUAL_SECONDS = 0.25, 1.0
# Slow checkpoints come less often, to take this share of the time: a long journal, as of a large --worst,
# takes a core, and a slow sync stalls the disk's other writes.
SHARE_OF_TIME, MOST_SECONDS = 0.025, 60.0
# Its name among the journal's passes.
MILESTONE = "milestone"


class Checkpoints:
    def __init__(self, job: Job, inputs: InputWatch) -> None:
        self.job, self.inputs = job, inputs
        self.job_id = os.urandom(6).hex()
        # The journal and the scratch files are this job's, and not some earlier one's.
        self.owns_scratch = False
        # A failed sync may have dropped data, and would succeed if it were tried again.
        self._may_count_more = True
        # By name, as the journal has them: this attempt's passes, and those of an earlier one that it keeps.
        self.entries: dict[str, Record] = {}
        # Passes that have begun since the journal was written, or that have gone on. The last may be running.
        self._unsaved: list[Ledger] = []
        # The latest, which is packed only when it is written, and the names of the passes since.
        self._milestone: Milestone | None = None
        self._round: set[str] = set()
        self._unsynced: set[str] = set()
        self._has_synced_all = False
        self._interval = FIRST_SECONDS
        self._due = time.monotonic() + self._interval

    def _write(self, state: Record, synced: bool = True) -> None:
        job = self.job
        record = {"job": self.job_id, "options": job.identity} | self.inputs.to_json()
        job.journal.write(
            record | {"budget": job.planned_for, "layouts": job.layouts_checksum} | state, synced
        )
        self.owns_scratch = True

    def _write_passes(self, synced: bool) -> None:
        passes = self.entries
        if self._milestone:
            passes = passes | {MILESTONE: {"done": 1} | packed(self._milestone.state)}
        self._write({"done": sum(entry["done"] for entry in passes.values()), "passes": passes}, synced)

    def begin(self) -> None:
        """Gives up whatever an earlier job's journal counts, but for the passes in `entries`."""
        if self.job.stagings:
            # Not synced: it tells of no new block, so its loss loses nothing.
            self._write_passes(synced=False)
        elif self.job.identity and not self.entries:
            with suppress(OSError):
                self.job.journal.remove()

    def take_over(self, job_id: str) -> None:
        self.job_id, self.owns_scratch = job_id, True

    def entry(self, name: str) -> Record | None:
        """What the journal has of the pass that comes next."""
        if self._milestone:
            self._round.add(name)
        return self.entries.get(name)

    def reach(self, milestone: Milestone) -> Any:
        """Forgets the passes since the last one, and returns the state that the job goes on from."""
        if stored := self.entries.pop(MILESTONE, None):
            milestone = Milestone(unpacked(stored))
        self.entries = {name: entry for name, entry in self.entries.items() if name not in self._round}
        self._unsaved = [each for each in self._unsaved if each.work.name not in self._round]
        self._milestone, self._round = milestone, set()
        return milestone.state

    def watch(self, ledger: Ledger) -> None:
        """That pass begins. Those before it are finished."""
        self._unsaved.append(ledger)

    def save_if_due(self) -> None:
        ledger = self._unsaved[-1]
        is_ending = ledger.work is self.job.main and ledger.done == ledger.work.blocks
        if (before := time.monotonic()) >= self._due and not is_ending:
            self.save()
            self._interval = min(USUAL_SECONDS, 2 * self._interval)
            earned = (time.monotonic() - before) / SHARE_OF_TIME
            self._due = time.monotonic() + max(self._interval, min(earned, MOST_SECONDS))

    def save(self) -> None:
        job, entries = self.job, self.entries
        ahead = [each for each in self._unsaved if each.done > entries.get(each.work.name, {}).get("done", 0)]
        if job.identity is None or not self._may_count_more or not (ahead or self._milestone):
            return
        states = {each.work.name: state for each in ahead if (state := each.snapshot(self._unsynced))}
        self.inputs.take_samples()
        self.inputs.check_files()
        try:
            self._sync()
            self.entries = entries | states
            self._write_passes(synced=bool(job.stagings))
            del self._unsaved[:-1]
        except XentError:
            self._may_count_more = False
            # A read-only home folder must not fail a job that writes nothing.
            if job.stagings:
                raise

    def _sync(self) -> None:
        """For all outputs at once, since one syncfs is much quicker than an fsync of each."""
        stagings = self.job.stagings
        with named_failure(stagings[0].output.name if stagings else None):
            # Headers, metadata and copied files are written outside the blocks.
            for staging in [] if self._has_synced_all else stagings:
                self._unsynced |= staging.paths_to_sync()
            sync(self._unsynced)
        self._unsynced, self._has_synced_all = set(), True

    def seal_outputs(self) -> dict[str, str]:
        """Completes and syncs them, and returns their marks by path."""
        could_count_more, self._may_count_more = self._may_count_more, False
        for staging in self.job.stagings:
            with named_failure(staging.output.name):
                staging.seal()
        self._has_synced_all = False
        self._sync()
        self._may_count_more = could_count_more
        return {staging.path: staging.mark() for staging in self.job.stagings}

    def save_sealed(self, marks: dict[str, str], summary: Summary) -> None:
        """From here on a resumed job only publishes."""
        self.entries, self._unsaved = {}, []
        self._write({"marks": marks, "summary": summary})
