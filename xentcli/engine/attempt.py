"""One attempt at a job: lock, begin or resume, run the passes, publish, clean up."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, cast

from xentcli.engine.checkpoints import Checkpoints
from xentcli.engine.job import Job, Milestone, Observer, Settings, Summary
from xentcli.engine.recovery import Recovery, takes_cut
from xentcli.engine.threads import Threads
from xentcli.engine.watch import InputChangedError, InputWatch
from xentcli.engine.work import Ledger
from xentcli.errors import BadInputError, XentError
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.faults import failing_on_faults
from xentcli.stores.io.locks import SharedLocks
from xentcli.stores.io.writing import write_partial_pages
from xentcli.stores.publish.staging import Staging

if TYPE_CHECKING:
    from xentcli.engine.cluster import Cluster


class Attempt:
    def __init__(self, job: Job, settings: Settings, observer: Observer) -> None:
        self.job, self.settings, self.observer = job, settings, observer
        self.inputs = InputWatch(job.input_paths)
        self.checkpoints = Checkpoints(job, self.inputs)
        self.publishing = False

    def run(self) -> Summary:
        job, begun = self.job, time.monotonic()
        with ExitStack() as locks, named_failure():
            self._lock(locks)
            try:
                with named_failure():
                    summary = self._complete()
                    summary["seconds"] = time.monotonic() - begun
                    self._report(summary)
            except BaseException as error:
                self._leave_scratch_files(error)
                raise
            if job.stagings or job.identity:
                job.journal.end(locks)
        return summary

    def _lock(self, locks: ExitStack) -> None:
        shared: SharedLocks = {}
        locked: list[Staging] = []

        @locks.callback
        def unlock() -> None:
            for staging in reversed(locked):
                with suppress(OSError, XentError):
                    staging.unlock()
            for staging in reversed(locked):
                staging.remove_empty_parents()

        for staging in self.job.stagings:
            locked.append(staging)
            with named_failure(staging.output.name):
                staging.lock(shared)
        if self.job.stagings:
            self.job.journal.wait()

    def _complete(self) -> Summary:
        """Does what earlier attempts have left undone."""
        self.inputs.begin(self.job.headers)
        recovery = Recovery(self.job, self.settings, self.inputs)
        if sealed := recovery.sealed():
            self.checkpoints.take_over(sealed.job_id)
            self.publishing = True
            self._publish(sealed.unpublished)
            return sealed.summary
        summary = self._compute(recovery)
        if self.job.stagings:
            marks = self.checkpoints.seal_outputs()
            # Something may have come to lie at an output's path meanwhile.
            self._each(self.job.stagings, lambda staging: staging.check(self.settings.overwrite))
            self.publishing = True
            self.checkpoints.save_sealed(marks, summary)
            self._publish(self.job.stagings)
        return summary

    def _compute(self, recovery: Recovery) -> Summary:
        job = self.job
        self._each(job.stagings, lambda staging: staging.check(self.settings.overwrite))
        self._each(job.stagings, lambda staging: staging.rehearse())
        with closing(self._open_executor()) as executor:
            try:
                with failing_on_faults(new_job=True):
                    self._begin_or_resume(recovery)
                    summary = self._run_passes(executor)
            except InputChangedError:
                raise
            except Exception:
                # An input that changes can look damaged, or make any other error. Then that is the cause.
                self._blame_changed_input()
                raise
        self.inputs.check()
        return summary

    def _open_executor(self) -> "Threads | Cluster":
        if not self.settings.scheduler:
            return Threads(self.settings.budget.threads, self.job.inline)
        from xentcli.engine.cluster import Cluster

        return Cluster(self.settings.scheduler, self.job.input_paths)

    def _blame_changed_input(self) -> None:
        try:
            self.inputs.check()
        except InputChangedError:
            raise
        except (OSError, XentError):
            return

    def _begin_or_resume(self, recovery: Recovery) -> None:
        self.checkpoints.entries, is_adopted = recovery.passes()
        self.settings.budget.require_room(self.job.main.block_memory)
        if is_adopted:
            self.checkpoints.take_over(recovery.earlier["job"])
        else:
            self.checkpoints.begin()
            self._each(self.job.stagings, lambda staging: staging.begin(self.checkpoints.job_id))

    def _run_passes(self, executor: "Threads | Cluster") -> Summary:
        """Runs each pass that the job yields, from where the journal left it, and sends back its result."""
        job, result = self.job, None
        counts, resumed = Counter[str](), 0
        while True:
            try:
                work = job.passes.send(result)
            except StopIteration as end:
                write_partial_pages(job.space.partial_pages)
                return job.summary(counts, resumed) | cast(Summary, end.value)
            if isinstance(work, Milestone):
                result = self.checkpoints.reach(work)
                continue
            entry = self.checkpoints.entry(work.name)
            if entry and not takes_cut(work, entry):
                del self.checkpoints.entries[work.name]
                entry = None
            ledger = Ledger(work, entry)
            if work is job.main:
                counts, resumed = ledger.counts, ledger.done
            self._run_pass(executor, ledger)
            result = ledger.result

    def _run_pass(self, executor: "Threads | Cluster", ledger: Ledger) -> None:
        work, budget = ledger.work, self.settings.budget
        if ledger.done == work.blocks:
            return

        def tick() -> None:
            self.observer.advanced(ledger.done / work.blocks)
            self.checkpoints.save_if_due()

        self.checkpoints.watch(ledger)
        self.observer.started("" if work is self.job.main else work.name, work, ledger.done / work.blocks)
        executor.run(work, ledger, budget.workers(work.block_memory, work.waits), tick)

    def _publish(self, unpublished: list[Staging]) -> None:
        self._each(unpublished, lambda staging: staging.publish())
        self._each(self.job.stagings, lambda staging: staging.settle())

    def _each(self, stagings: list[Staging], step: Callable[[Staging], None]) -> None:
        for staging in stagings:
            with named_failure(staging.output.name):
                step(staging)

    def _report(self, summary: Summary) -> None:
        job = self.job
        for staging in job.stagings:
            staging.discard(published=True)
        receipt = {
            "job": self.checkpoints.job_id,
            "journal": job.journal.path if job.stagings or job.identity else None,
            "inputs": self.inputs.stamps,
            "outputs": [staging.path for staging in job.stagings],
        }
        self.observer.published(summary, receipt)

    def _leave_scratch_files(self, error: BaseException) -> None:
        """Removes them if no `--resume` could use them. Otherwise the error comes to say where they are."""
        job, hopeless = self.job, isinstance(error, BadInputError)
        with suppress(OSError, XentError):
            if self.checkpoints.owns_scratch and not self.publishing and (hopeless or not job.identity):
                job.journal.remove()
                for staging in job.stagings:
                    staging.discard(published=False)
                return
            if not self.publishing and not hopeless:
                self.checkpoints.save()
        if self.checkpoints.owns_scratch:
            place = job.stagings[0].scratch if job.stagings else job.journal.path
            more = " and beside the other outputs" if len(job.stagings) > 1 else ""
            note = f"Scratch files are in {place}{more}; --resume will use them"
            if isinstance(error, XentError):
                error.args = (f"{error}. {note}",)
            else:
                error.add_note(note)
