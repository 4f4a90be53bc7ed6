"""Performing a config's steps in order, until one fails or its condition holds.

A run has a journal of the steps that have finished, so that `--resume` repeats none.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from xentcli.engine.job import Observer, Summary
from xentcli.engine.journal import FORMAT, Journal, Record, changed_option, digest
from xentcli.engine.work import Pass
from xentcli.errors import ChangedError, ThresholdError, XentError
from xentcli.ops.config import Config, ConfigStep, touches
from xentcli.ops.perform import check_thresholds, identity, perform
from xentcli.printable import redacted
from xentcli.stores.inputs import is_pattern
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.locks import Lock
from xentcli.stores.io.stamps import stamp
from xentcli.stores.paths import absolute, ancestors, contains, is_url
from xentcli.stores.patterns import expand


class FinishedSteps:
    def __init__(self, config: Config) -> None:
        self.steps, self.config_path = config.steps, absolute(config.path)
        # For each finished step, its job's receipt, with its options and summary.
        self.entries: list[Record] = []
        # Params that are updated in place come first, so the journal is found even if other outputs move.
        self.written = [
            path for step in sorted(self.steps, key=lambda s: not s.in_place) for path in step.writes
        ]
        self.journal = self._find_journal()

    def __len__(self) -> int:
        return len(self.entries)

    def _find_journal(self) -> Journal:
        """Places the journal beside the first local output, but outside anything that a step replaces."""
        local = next((path for path in self.written if not is_url(path)), None)
        if local is None:
            return Journal.of_user([self.config_path, self.written])
        chain = (local, *ancestors(local))
        *_, outermost = (p for p in chain if p in self.written or "*" in p or os.path.isfile(p))
        name = f".{os.path.basename(self.config_path)}.{digest(self.config_path)}.xent-run"
        return Journal(os.path.join(os.path.dirname(outermost), name))

    def lock(self, held: ExitStack) -> None:
        """Locks the whole run. Outputs are unlocked between steps, when a second run could slip in."""
        if all(map(is_url, self.written)):
            return
        lock = Lock(self.journal.path)
        held.callback(lock.remove_empty_parents)
        held.callback(lock.release)
        if not lock.acquire():
            raise XentError(f"{self.config_path} is being run by another job; wait for it")
        self.journal.wait()

    def add(self, summary: Summary, receipt: Record) -> None:
        step = self.steps[len(self)]
        entry = receipt | {"options": identity(step.options), "summary": summary}
        entry["condition_held"] = bool(step.options.held_conditions(summary))
        try:
            self.journal.write({"steps": [*self.entries, entry]})
        except XentError:
            # A run that writes nothing loses nothing by being repeated.
            if self.written:
                raise
        self.entries.append(entry)

    def recall(self, resume: bool) -> None:
        """Takes up the steps that an earlier run finished, or forgets them if that repeats no update."""
        afresh = f"to start afresh, and apply its updates again, remove {self.journal.path}"
        try:
            entries = self._read()
        except XentError:
            if any(step.in_place for step in self.steps):
                raise XentError(
                    f"the journal of an unfinished run cannot be read; restore it, or {afresh}"
                ) from None
            if resume:
                raise
            entries = []
        has_updated = self._has_updated(entries)
        if has_updated and not resume:
            raise XentError(
                f"an unfinished run of {self.config_path} has updated params in place; "
                f"add --resume to finish it, or {afresh}"
            )
        if resume and (change := next(self._changes(entries), None)):
            # A run that --fail-if stopped is complete, so with changed inputs it simply starts again.
            if has_updated or not entries[-1]["condition_held"]:
                remedy = afresh if has_updated else "drop --resume to start again"
                raise XentError(
                    f"cannot resume: {change} has changed since the interrupted run; restore it, or {remedy}"
                )
            resume = False
        for entry in entries:
            _remove_leftovers(entry)
        if resume:
            self.entries = entries
            for entry in entries:
                entry["summary"]["blocks_resumed"] = entry["summary"]["blocks"]
        elif entries:
            self.journal.remove()

    def _has_updated(self, entries: list[Record]) -> bool:
        """Whether going back to the first step could apply an update a second time."""
        if any(entry["options"].get("--in-place") for entry in entries):
            return True
        # A kill can come after a step's update but before its entry. A first step detects that itself.
        following = self.steps[len(entries)] if 0 < len(entries) < len(self.steps) else None
        if following is None or not following.in_place:
            return False
        return "marks" in (Journal.of_output(following.writes[0]).read(strictly=False) or {})

    def _read(self) -> list[Record]:
        if (record := self.journal.read()) is None:
            return []
        if record["format"] != FORMAT:
            from xentcli.ops.upgrade import upgrade_run

            record = upgrade_run(record, [(identity(step.options), step.options) for step in self.steps])
        return list(record["steps"])

    def _changes(self, entries: list[Record]) -> Iterator[str]:
        if len(entries) > len(self.steps):
            yield "the number of steps"
        # What the run itself has written is expected to differ. The step after the finished ones may
        # have published its outputs too, unless a condition kept it from starting.
        begun = len(entries) if entries and entries[-1]["condition_held"] else len(entries) + 1
        own = [path for step in self.steps[:begun] for path in step.writes]
        for step, entry in zip(self.steps, entries, strict=False):
            if change := changed_option(entry["options"], identity(step.options)):
                yield f"{change[0]} of {step.label}"
            for path, before in entry["inputs"].items():
                if touches(path, own):
                    continue
                place = _with_credentials(path, step)
                if not (is_url(place) or os.path.exists(place)) or stamp(place) != before:
                    yield path
            for pattern, before in entry["matches"].items():
                if not touches(pattern, own) and _matches(pattern) != before:
                    yield f"what {pattern} matches"


def _matches(pattern: str) -> str:
    return digest(sorted(expand(pattern)))


def _with_credentials(path: str, step: ConfigStep) -> str:
    """A journal's URLs are redacted, so the step's own supply what is needed to reach them."""
    for url in (each for read in filter(is_url, step.reads) for each in (read, *ancestors(read))):
        if contains(redacted(url), path):
            return url + path.removeprefix(redacted(url))
    return path


def _remove_leftovers(entry: Record) -> None:
    """Removes a finished step's locks and journal, which a kill may have left behind."""
    for path in entry["outputs"]:
        if os.path.lexists((stale := Lock(path)).path) and stale.acquire():
            stale.release()
    own = Journal(entry["journal"])
    if (own.read(strictly=False) or {}).get("job") == entry["job"]:
        own.remove()


class Run(Observer):
    """Performs the steps. It observes each one's job, to label its progress and to note its end."""

    def __init__(self, config: Config, observer: Observer) -> None:
        self.steps, self.options, self.observer = config.steps, config.options, observer
        self.finished = FinishedSteps(config)
        # The summaries of the steps so far, whether performed, skipped or only planned.
        self.summaries: list[Summary] = []
        self.locks = ExitStack()

    def started(self, label: str, work: Pass, fraction: float) -> None:
        step = self.steps[len(self.finished)]
        self.observer.started(f"{step.label}, {label}" if label else step.label, work, fraction)

    def advanced(self, fraction: float) -> None:
        self.observer.advanced(fraction)

    def published(self, summary: Summary, receipt: Record) -> None:
        self.finished.add(summary, receipt | {"matches": self._matches})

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
        if number == len(self.finished) and not self.options.dry_run:
            with named_failure():
                # A new file that a pattern matches changes the input, though no file that was read has.
                self._matches = {path: _matches(path) for path in step.reads if is_pattern(path)}
            perform(step.options.replace(resume=resume), self)
        summary = self._plan(number) if self.options.dry_run else self.finished.entries[number]["summary"]
        self.summaries.append(summary | ({} if step.name is None else {"name": step.name}))
        if not self.options.dry_run:
            check_thresholds(step.options, summary)

    def _plan(self, number: int) -> Summary:
        step = self.steps[number]
        for earlier in self.steps[:number]:
            if not earlier.in_place and any(touches(path, earlier.writes) for path in step.reads):
                return {"command": step.options.command, "warnings": [], "plan": {"after": earlier.label}}
        return perform(step.options.replace(dry_run=True), Observer())[0]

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
