"""One attempt at a job: lock, begin or resume, run the passes, publish, clean up."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import cast

from xentcli.engine import threads
from xentcli.engine.job import Job, Milestone, Observer, Summary, for_each
from xentcli.engine.journal_writer import JournalWriter
from xentcli.engine.recovery import Recovery
from xentcli.engine.watch import InputWatch
from xentcli.engine.work import Executor, Ledger
from xentcli.errors import BadInputError, XentError
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.faults import failing_on_faults
from xentcli.stores.io.locks import SharedLocks
from xentcli.stores.io.writing import write_partial_pages
from xentcli.stores.publish.staging import Staging


def _unlock(staging: Staging) -> None:
    with suppress(OSError, XentError):
        staging.unlock()


class Attempt:
    def __init__(self, job: Job, observer: Observer) -> None:
        self.job, self.observer, self.inputs = job, observer, InputWatch(job.input_paths)
        self.writer = JournalWriter(job, self.inputs)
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
            if job.has_journal:
                job.journal.end(locks)
        return summary

    def _lock(self, locks: ExitStack) -> None:
        shared: SharedLocks = {}
        # Outputs may share folders, so those are removed once every lock has gone.
        folders = locks.enter_context(ExitStack())
        for staging in self.job.stagings:
            folders.callback(staging.remove_empty_parents)
            locks.callback(_unlock, staging)
            with named_failure(staging.output.name):
                staging.lock(shared)
        if self.job.stagings:
            self.job.journal.wait()

    def _complete(self) -> Summary:
        """Does whatever earlier attempts left undone, and returns the summary."""
        job, writer = self.job, self.writer
        self.inputs.begin(job.headers)
        recovery = Recovery(job, self.inputs)
        if summary := recovery.sealed_summary():
            writer.take_over(recovery.earlier["job"])
            self.publishing, unpublished = True, recovery.unpublished
        else:
            summary, unpublished = self._compute(recovery), job.stagings
            if job.stagings:
                marks = writer.seal_outputs()
                # Another process may have created an output's path meanwhile.
                job.check_outputs(job.stagings)
                self.publishing = True
                writer.save_sealed(marks, summary)
        for_each(unpublished, lambda staging: staging.publish())
        for_each(job.stagings, lambda staging: staging.settle())
        return summary

    def _compute(self, recovery: Recovery) -> Summary:
        job, writer = self.job, self.writer
        job.check_outputs(job.stagings)
        for_each(job.stagings, lambda staging: staging.rehearse())
        with self._executor() as execute, self.inputs.unchanged(), failing_on_faults(new_job=True):
            writer.entries, is_adopted = recovery.passes()
            job.budget.require_room(job.main.block_memory)
            if is_adopted:
                writer.take_over(recovery.earlier["job"])
            else:
                writer.begin()
            return self._run_passes(execute)

    @contextmanager
    def _executor(self) -> Iterator[Executor]:
        if address := self.job.scheduler:
            from xentcli.engine.cluster import Cluster

            with closing(Cluster(address, self.job.input_paths)) as cluster:
                yield cluster.run
        else:
            yield threads.run_here if self.job.inline else partial(threads.run, self.job.budget.threads)

    def _run_passes(self, execute: Executor) -> Summary:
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
                result = self.writer.reach(work)
                continue
            ledger = self.writer.open_ledger(work)
            if work is job.main:
                counts, resumed = ledger.counts, ledger.done
            if ledger.done < work.blocks:
                self.observer.started("" if work is job.main else work.name, work, ledger.done / work.blocks)
                workers = job.budget.workers(work.block_memory, work.waits)
                execute(ledger, workers, partial(self._tick, ledger))
                ledger.flush()
            result = ledger.result

    def _tick(self, ledger: Ledger) -> None:
        self.observer.advanced(ledger.done / ledger.work.blocks)
        # The outputs are about to be sealed, which would make that checkpoint a waste.
        if ledger.work is not self.job.main or ledger.done < ledger.work.blocks:
            self.writer.save_if_due()

    def _report(self, summary: Summary) -> None:
        job = self.job
        for staging in job.stagings:
            staging.discard(published=True)
        receipt = {
            "job": self.writer.job_id,
            "journal": job.journal.path if job.has_journal else None,
            "inputs": self.inputs.stamps,
            "outputs": [staging.path for staging in job.stagings],
        }
        self.observer.published(summary, receipt)

    def _leave_scratch_files(self, error: BaseException) -> None:
        """Deletes the scratch files if `--resume` cannot use them, or else names them in the error."""
        job, hopeless = self.job, isinstance(error, BadInputError)
        with suppress(OSError, XentError):
            if self.writer.owns_scratch and not self.publishing and (hopeless or not job.identity):
                job.journal.remove()
                for staging in job.stagings:
                    staging.discard(published=False)
                return
            if not self.publishing and not hopeless:
                self.writer.save()
        if self.writer.owns_scratch:
            place = job.stagings[0].scratch if job.stagings else job.journal.path
            more = " and beside the other outputs" if len(job.stagings) > 1 else ""
            note = f"Scratch files are in {place}{more}; --resume will use them"
            if isinstance(error, XentError):
                error.args = (f"{error}. {note}",)
            else:
                error.add_note(note)
