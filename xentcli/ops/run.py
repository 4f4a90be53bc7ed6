"""Steps in order, with a journal of the finished ones so that `--resume` repeats none."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import NamedTuple

from xentcli.engine.job import Observer, Summary
from xentcli.engine.journal import Journal, Record, digest
from xentcli.errors import ChangedError, ThresholdError, XentError
from xentcli.ops.identity import changed_option, identity
from xentcli.ops.perform import check_thresholds, perform
from xentcli.options.common import Options
from xentcli.stores.formats.model_folder import is_model_folder
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.locks import Lock
from xentcli.stores.io.stamps import stamp
from xentcli.stores.paths import absolute, ancestors, contains, is_url, suffix


class Step(NamedTuple):
    # "step 2", with its name if it has one.
    label: str
    name: str | None
    options: Options

    @property
    def reads(self) -> list[str]:
        return [absolute(path) for path in self.options.inputs().values()]

    @property
    def in_place(self) -> bool:
        return self.options.rewritten is not None

    @property
    def writes(self) -> list[str]:
        if not self.in_place:
            return [absolute(path) for path in self.options.outputs().values()]
        params = absolute(self.options.rewritten)
        # A model folder is replaced whole, also for the sake of one member.
        is_member = suffix(params) not in (".npy", ".safetensors", ".zarr") and not os.path.lexists(params)
        return [folder if is_member and is_model_folder(folder := os.path.dirname(params)) else params]


class Config(NamedTuple):
    path: str
    steps: list[Step]


def _touches(first: str, second: str) -> bool:
    """Either may be a pattern, or a member of the other."""
    pairs = ((first, second), (second, first))
    return any(contains(a, b) or any(fnmatchcase(path, a) for path in (b, *ancestors(b))) for a, b in pairs)


class Run(Observer):
    def __init__(self, config: Config, observer: Observer) -> None:
        self.steps, self.observer, self.path = config.steps, observer, absolute(config.path)
        self.finished: list[Record] = []
        self.resume = any(step.options.resume for step in self.steps)
        self.written = [
            path for step in sorted(self.steps, key=lambda s: not s.in_place) for path in step.writes
        ]
        self.journal = self._find_journal()
        self.locks = ExitStack()

    def _find_journal(self) -> Journal:
        """Beside the first local output, but outside anything that a step replaces.

        Params that are updated in place come first, so that it is found even if other outputs move.
        """
        local = next((path for path in self.written if not is_url(path)), None)
        if local is None:
            return Journal.of_user([self.path, self.written])
        chain = (local, *ancestors(local))
        *_, outermost = (p for p in chain if p in self.written or "*" in p or os.path.isfile(p))
        name = f".{os.path.basename(self.path)}.{digest(self.path)}.xent-run"
        return Journal(os.path.join(os.path.dirname(outermost), name))

    def started(self, label: str, total_bytes: int, fraction: float) -> None:
        self.observer.started(self.steps[len(self.finished)].label, total_bytes, fraction)

    def advanced(self, fraction: float) -> None:
        self.observer.advanced(fraction)

    def published(self, summary: Summary, receipt: Record) -> None:
        step = self.steps[len(self.finished)]
        inputs = {p: v for p, v in receipt["inputs"].items() if not any(_touches(p, w) for w in self.written)}
        entry = receipt | {
            "options": identity(step.options),
            "inputs": inputs,
            "summary": self._named(step, summary),
        }
        try:
            self.journal.write({"steps": [*self.finished, entry]})
        except XentError:
            # A run that writes nothing loses nothing by being repeated.
            if self.written:
                raise
        self.finished.append(entry)

    def _named(self, step: Step, summary: Summary) -> Summary:
        return summary | ({} if step.name is None else {"name": step.name})

    def _changes(self, entries: list[Record]) -> Iterator[str]:
        if len(entries) > len(self.steps):
            yield "the number of steps"
        for step, entry in zip(self.steps, entries, strict=False):
            if change := changed_option(entry["options"], step.options):
                yield f"{change[0]} of {step.label}"
            for path, before in entry["inputs"].items():
                if not (is_url(path) or os.path.exists(path)) or stamp(path) != before:
                    yield path

    def _lock(self) -> None:
        """Between two steps no output is locked, and a second run would repeat the next."""
        if all(map(is_url, self.written)):
            return
        lock = Lock(self.journal.path)
        self.locks.callback(lock.remove_empty_parents)
        self.locks.callback(lock.release)
        if not lock.acquire():
            raise XentError(f"{self.path} is being run by another job; wait for it")
        self.journal.wait()

    def _recall(self) -> None:
        resume = self.resume
        entries = (self.journal.read(strictly=resume) or {}).get("steps", [])
        if resume and (change := next(self._changes(entries), None)):
            raise XentError(
                f"cannot resume: {change} has changed since the interrupted run; restore it, "
                "or drop --resume to start again"
            )
        for entry in entries:
            # A kill can fall between a step's entry here and the removal of its own locks and journal.
            for path in entry["outputs"]:
                if os.path.lexists((stale := Lock(path)).path) and stale.acquire():
                    stale.release()
            own = Journal(entry["journal"])
            if (own.read(strictly=False) or {}).get("job") == entry["job"]:
                own.remove()
        if entries and not resume:
            self.journal.remove()
        for entry in entries if resume else ():
            entry["summary"]["blocks_resumed"] = entry["summary"]["blocks"]
            self.finished.append(entry)

    def _plan(self, number: int) -> Summary:
        step = self.steps[number]
        for earlier in self.steps[:number]:
            if not earlier.in_place and any(
                _touches(read, written) for read in step.reads for written in earlier.writes
            ):
                return {"command": step.options.command, "warnings": [], "plan": {"after": earlier.label}}
        return perform(step.options.replace(dry_run=True), self)[0]

    def perform(self) -> Summary:
        dry = any(step.options.dry_run for step in self.steps)
        with self.locks:
            if not dry:
                with named_failure():
                    self._lock()
                    self._recall()
            return self._perform_steps(dry)

    def _perform_steps(self, dry: bool) -> Summary:
        summaries: list[Summary] = []
        interrupted = len(self.finished)
        try:
            for number, step in enumerate(self.steps):
                if dry:
                    summaries.append(self._named(step, self._plan(number)))
                    continue
                if number == len(self.finished):
                    # What a later step has left is from an older run, whose earlier steps gave other inputs.
                    perform(step.options.replace(resume=self.resume and number == interrupted), self)
                summaries.append(self.finished[number]["summary"])
                check_thresholds(step.options, summaries[-1])
        except BaseException as error:
            if isinstance(error, XentError):
                error.args = (f"{step.label}: {error}",)
            if isinstance(error, ThresholdError):
                self._end(summaries, complete=len(summaries) == len(self.steps))
            else:
                self.observer.abandoned(summaries)
            if self.finished and isinstance(error, ChangedError):
                error.add_note(f"To start this step alone again, remove {error.journal}")
            elif self.finished and len(summaries) < len(self.steps):
                error.add_note(f"{self.journal.path} lists the finished steps, which --resume will skip")
            raise
        return self._end(summaries, complete=not dry)

    def _end(self, summaries: list[Summary], complete: bool) -> Summary:
        summary = {"command": "run", "steps": summaries}
        self.observer.published(summary, {})
        if complete:
            self.journal.end(self.locks)
        return summary
