"""Performing a config's steps in order, until one fails or its condition holds."""

from contextlib import ExitStack

from xentcli.engine.job import Observer, Summary
from xentcli.engine.journal import Record
from xentcli.engine.work import Pass
from xentcli.errors import ChangedError, ThresholdError, XentError
from xentcli.ops.perform import check_thresholds, perform
from xentcli.ops.run.config import Config, ConfigStep, touches
from xentcli.ops.run.finished import FinishedSteps, pattern_matches
from xentcli.stores.io.failures import named_failure


class StepObserver(Observer):
    """Passes a step's progress on under its label, and enters it in the run's journal when it ends."""

    def __init__(self, step: ConfigStep, finished: FinishedSteps, observer: Observer) -> None:
        self.step, self.finished, self.observer = step, finished, observer
        with named_failure():
            self.matches = pattern_matches(step)

    def started(self, label: str, work: Pass, fraction: float) -> None:
        self.observer.started(f"{self.step.label}, {label}" if label else self.step.label, work, fraction)

    def advanced(self, fraction: float) -> None:
        self.observer.advanced(fraction)

    def published(self, summary: Summary, receipt: Record) -> None:
        self.finished.add(summary, receipt, self.matches)


class Run:
    def __init__(self, config: Config, observer: Observer) -> None:
        self.steps, self.options, self.observer = config.steps, config.options, observer
        self.finished = FinishedSteps(config)
        # Of the steps so far, whether performed, skipped or only planned.
        self.summaries: list[Summary] = []
        self.locks = ExitStack()

    def perform(self) -> Summary:
        with self.locks:
            if not self.options.dry_run:
                with named_failure():
                    self.finished.lock(self.locks)
                    self.finished.recall(self.options.resume)
            interrupted = len(self.finished)
            for number, step in enumerate(self.steps):
                try:
                    # Only the interrupted step resumes: scratch files of a later one are an older run's.
                    self._take(number, resume=self.options.resume and number == interrupted)
                except BaseException as error:
                    self._stop(step, error)
                    raise
            return self._end()

    def _take(self, number: int, resume: bool) -> None:
        step = self.steps[number]
        if self.options.dry_run:
            return self._add_summary(step, self._plan(number))
        if number == len(self.finished):
            perform(step.options.replace(resume=resume), StepObserver(step, self.finished, self.observer))
        self._add_summary(step, self.finished.entries[number]["summary"])
        check_thresholds(step.options, self.summaries[-1])

    def _plan(self, number: int) -> Summary:
        step = self.steps[number]
        for earlier in self.steps[:number]:
            if not earlier.in_place and any(touches(path, earlier.writes) for path in step.reads):
                return {"command": step.options.command, "warnings": [], "plan": {"after": earlier.label}}
        return perform(step.options.replace(dry_run=True), Observer())[0]

    def _add_summary(self, step: ConfigStep, summary: Summary) -> None:
        named = {} if step.name is None else {"name": step.name}
        self.summaries.append(summary | named)

    def _stop(self, step: ConfigStep, error: BaseException) -> None:
        """Tells the observer, and adds to the error which step it was and how to go on."""
        if isinstance(error, XentError):
            error.args = (f"{step.label}: {error}",)
        if isinstance(error, ThresholdError):
            self._end()
        else:
            self.observer.abandoned(self.summaries)
        if self.finished and isinstance(error, ChangedError):
            error.add_note(f"To start this step alone again, remove {error.journal}")
        elif self.finished and len(self.summaries) < len(self.steps):
            error.add_note(f"{self.finished.journal.path} lists the finished steps, which --resume will skip")

    def _end(self) -> Summary:
        summary = {"command": "run", "steps": self.summaries}
        self.observer.published(summary, {})
        if len(self.summaries) == len(self.steps) and not self.options.dry_run:
            self.finished.journal.end(self.locks)
        return summary
