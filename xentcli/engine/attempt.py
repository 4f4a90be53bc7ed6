"""One attempt at a job: lock, begin or resume, run, publish, clean up."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from xentcli.engine.executors.threads import run_on_threads
from xentcli.engine.job import Job, Observer, Settings, Summary
from xentcli.engine.journal import Record, digest, first_change
from xentcli.engine.work import Ledger, Work
from xentcli.errors import BadInputError, ChangedError, XentError
from xentcli.stores.io.durable import sync
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.scratch import scratch_folder
from xentcli.stores.io.stamps import stamp
from xentcli.stores.paths import contains, is_url
from xentcli.stores.publish.staging import Staging

FIRST_CHECKPOINT_SECONDS, CHECKPOINT_SECONDS = 0.25, 1.0
# Slow checkpoints come less often, to take this share of the time: a long journal, as of a large --worst,
# takes a core, and a slow sync stalls the disk's other writes.
CHECKPOINT_SHARE, MOST_CHECKPOINT_SECONDS = 0.025, 60.0
ALREADY_APPLIED = "an interrupted job had already applied this update, so it was not applied again"


class Attempt:
    def __init__(self, job: Job, settings: Settings, observer: Observer) -> None:
        self.job, self.settings, self.observer = job, settings, observer
        self.job_id, self.suffix = os.urandom(6).hex(), os.urandom(4).hex()
        self.ledger = Ledger(job.work.partial())
        self.cluster: Any = None
        self.begun = time.monotonic()
        self.interval = FIRST_CHECKPOINT_SECONDS
        self.stamps: dict[str, str] = {}
        self.due = self.begun + self.interval
        # Blocks that the journal counts; None once it may say no more of them.
        self.journaled: int | None = 0
        self.unsynced: set[str] = set()
        self.owns_scratch = self.created_is_synced = self.publishing = False

    @cached_property
    def plan(self) -> str:
        """Finished blocks are good for one cut into blocks, written in one layout."""
        outputs = [staging.output for staging in self.job.stagings]
        layouts = [[output.format, [sink.chunks for sink in output.sinks.values()]] for output in outputs]
        return digest([self.job.work.plan, layouts])

    @property
    def name(self) -> str:
        return f"{self.job_id}-{self.suffix}"

    def _record(self, **state: Any) -> Record:
        job = self.job
        plan = {"budget": job.planned_for, "plan": self.plan}
        return {"job": self.job_id, "options": job.identity, "inputs": self.stamps} | plan | state

    def run(self) -> Summary:
        stagings = self.job.stagings
        with ExitStack() as held, named_failure():
            for staging in stagings:
                held.callback(staging.remove_empty_parents)
            for staging in stagings:
                held.callback(staging.unlock)
                with named_failure(staging.output.name):
                    staging.lock()
            try:
                with named_failure():
                    if stagings:
                        self.job.journal.wait()
                    if stagings or self.job.identity:
                        self.stamps = {path: stamp(path) for path in self.job.input_paths}
                    summary = self._finish_publishing() or self._work_and_publish()
                    summary["seconds"] = time.monotonic() - self.begun
                    for staging in stagings:
                        staging.discard(published=True)
                    receipt: Record = {"job": self.job_id, "journal": self.job.journal.path}
                    receipt |= {"inputs": self.stamps, "outputs": [staging.path for staging in stagings]}
                    self.observer.published(summary, receipt)
            except BaseException as error:
                self._fail(error)
                raise
            if stagings or self.job.identity:
                self.job.journal.end(held)
        return summary

    @cached_property
    def earlier(self) -> Record | None:
        """What an earlier attempt left, where that matters."""
        in_place = any(staging.in_place for staging in self.job.stagings)
        wanted = self.job.identity is not None and (self.settings.resume or in_place)
        return self.job.journal.read(strictly=self.settings.resume) if wanted else None

    def _change_since(self, earlier: Record, replaced: list[str]) -> str | None:
        if change := self.job.change_since(earlier["options"]):
            return change
        before, now = (
            {path: value for path, value in stamps.items() if not any(contains(r, path) for r in replaced)}
            for stamps in (earlier["inputs"], self.stamps)
        )
        path = first_change(before, now)
        return path and f"{path} has changed since the interrupted job"

    def _finish_publishing(self) -> Summary | None:
        earlier, stagings = self.earlier, self.job.stagings
        if earlier is None:
            return None
        marks = earlier.get("marks", {})
        waiting = [s for s in stagings if s.path not in marks or not s.is_published(marks[s.path])]
        change = self._change_since(earlier, [s.path for s in stagings if s.in_place and s not in waiting])
        if change and self.settings.resume:
            refusal = ChangedError(f"cannot resume: {change}; restore it, or drop --resume to start again")
            refusal.journal = self.job.journal.path
            raise refusal
        if change or not marks or (waiting and not self.settings.resume):
            return None
        for staging in waiting:
            staging.check(self.settings.overwrite)
        if not all(
            s.adopt(earlier["job"], f"{earlier['job']}-{self.suffix}", marks[s.path]) for s in waiting
        ):
            return None
        self.job_id, self.owns_scratch, self.publishing = earlier["job"], True, True
        self._publish(waiting)
        summary: Summary = earlier["summary"] | {"blocks_resumed": earlier["summary"]["blocks"]}
        summary["warnings"] += [] if self.settings.resume else [ALREADY_APPLIED]
        return summary

    def _begin_or_resume(self) -> None:
        job, earlier = self.job, self.earlier if self.settings.resume else None
        if earlier and earlier.get("done") and earlier["plan"] == self.plan:
            attempt = f"{earlier['job']}-{self.suffix}"
            if all(staging.adopt(earlier["job"], attempt) for staging in job.stagings):
                self.job_id, self.owns_scratch, self.journaled = earlier["job"], True, earlier["done"]
                self.ledger = Ledger(job.work.partial(earlier["partial"]), earlier["done"], earlier["counts"])
                return
        if job.stagings:
            # Not synced: with no block done, its loss loses nothing.
            job.journal.write(self._record(done=0), synced=False)
            self.owns_scratch = True
        elif job.identity:
            with suppress(OSError):
                job.journal.remove()
        for staging in job.stagings:
            with named_failure(staging.output.name):
                staging.begin(self.name)

    def _execute(self, work: Work, ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
        if self.cluster is None:
            run_on_threads(work, ledger, workers, self.settings.budget.threads, tick)
            return ledger.flush()
        from xentcli.engine.executors.cluster import Assignment

        places = [staging.output.place for staging in self.job.stagings]
        self.cluster.run(Assignment(work, workers, self.job.input_paths, places), ledger, tick)

    def _first_pass(self, work: Work) -> Any:
        ledger, budget = Ledger(work.partial()), self.settings.budget
        self._execute(work, ledger, budget.workers(min(work.block_memory, budget.memory)), lambda: None)
        return ledger.partial

    def _work_and_publish(self) -> Summary:
        job, work = self.job, self.job.work
        workers = self.settings.budget.workers(work.block_memory, work.waits)
        for staging in job.stagings:
            staging.check(self.settings.overwrite)
        with ExitStack() as connected:
            if self.settings.scheduler:
                from xentcli.engine.executors.cluster import Cluster

                self.cluster = Cluster(self.settings.scheduler)
                connected.callback(self.cluster.close)
            self._begin_or_resume()
            resumed = self.ledger.done
            job.prepare(self._first_pass, self.ledger)
            self.observer.started("", work.input_bytes, resumed / max(1, work.blocks))
            self._execute(work, self.ledger, workers, self._tick)
        summary = job.summarise(self.ledger, resumed)
        if job.stagings:
            if path := next((path for path, before in self.stamps.items() if stamp(path) != before), None):
                raise BadInputError(f"{path} changed while it was being read; run again when it is complete")
            # A failed sync may have dropped data, and would succeed if it were tried again.
            self.journaled, journaled = None, self.journaled
            marks = {}
            for staging in job.stagings:
                with named_failure(staging.output.name):
                    marks[staging.path] = staging.seal()
            self.journaled = journaled
            for staging in job.stagings:
                staging.check(self.settings.overwrite)
            self.publishing = True
            job.journal.write(self._record(marks=marks, summary=summary))
            self._publish(job.stagings)
        return summary

    def _publish(self, waiting: list[Staging]) -> None:
        for staging in waiting:
            with named_failure(staging.output.name):
                staging.publish()
        for staging in self.job.stagings:
            with named_failure(staging.output.name):
                staging.settle()

    def _tick(self) -> None:
        self.observer.advanced(self.ledger.done / self.job.work.blocks)
        if time.monotonic() >= self.due and self.ledger.done < self.job.work.blocks:
            before = time.monotonic()
            self._checkpoint()
            self.interval = min(CHECKPOINT_SECONDS, 2 * self.interval)
            earned = (time.monotonic() - before) / CHECKPOINT_SHARE
            self.due = time.monotonic() + max(self.interval, min(earned, MOST_CHECKPOINT_SECONDS))

    def _checkpoint(self) -> None:
        job = self.job
        if job.identity is None or self.journaled in (None, self.ledger.done):
            return
        state = self.ledger.snapshot(self.unsynced)
        try:
            with named_failure(job.stagings[0].output.name if job.stagings else None):
                for staging in [] if self.created_is_synced else job.stagings:
                    staging.sync_all()
                sync(self.unsynced)
            self.unsynced, self.created_is_synced = set(), True
            job.journal.write(self._record(**state), synced=bool(job.stagings))
            self.journaled, self.owns_scratch = state["done"], True
        except XentError:
            self.journaled = None
            # A read-only home folder must not fail a job that writes nothing.
            if job.stagings:
                raise

    def _fail(self, error: BaseException) -> None:
        job = self.job
        with suppress(OSError, XentError):
            if (
                self.owns_scratch
                and not self.publishing
                and (isinstance(error, BadInputError) or not job.identity)
            ):
                job.journal.remove()
                for staging in job.stagings:
                    staging.discard(published=False)
                return
            if not self.publishing and not isinstance(error, BadInputError):
                self._checkpoint()
        if self.owns_scratch:
            places = [s.path if is_url(s.path) else scratch_folder(s.path) for s in job.stagings[:1]]
            more = " and beside the other outputs" if len(job.stagings) > 1 else ""
            note = f"Scratch files are in {[*places, job.journal.path][0]}{more}; --resume will use them"
            if isinstance(error, XentError):
                error.args = (f"{error}. {note}",)
            else:
                error.add_note(note)
