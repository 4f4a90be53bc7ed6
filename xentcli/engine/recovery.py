"""What an interrupted attempt has left, and how much of it the next may keep."""

from itertools import takewhile

from xentcli.engine.job import Job, Summary
from xentcli.engine.journal import JobRecord, Record, changed_option
from xentcli.engine.watch import InputWatch
from xentcli.errors import ChangedError, XentError
from xentcli.stores.paths import contains

ALREADY_APPLIED = "an interrupted job had already applied this update, so it was not applied again"
DONE_AGAIN = "this version of xent cannot keep the interrupted job's finished blocks, so they were done again"


class Recovery:
    """Reads an earlier attempt's journal. The outputs must be locked first."""

    def __init__(self, job: Job, inputs: InputWatch) -> None:
        self.job, self.inputs = job, inputs
        # An update in place must not be applied twice, even without --resume.
        matters = job.resume or any(staging.in_place for staging in job.stagings)
        self.earlier: JobRecord = {}
        if matters and job.identity is not None:
            record = job.journal.read(strictly=job.resume)
            self.earlier = job.upgrade(record, job) if record else {}
        self.marks: dict[str, str] = self.earlier.get("marks", {})
        self.unpublished = [
            staging
            for staging in job.stagings
            if staging.path not in self.marks or not staging.is_published(self.marks[staging.path])
        ]
        if self.earlier and (objection := self._objection()):
            if job.resume:
                refusal = ChangedError(f"cannot resume: {objection}")
                refusal.journal = job.journal.path
                raise refusal
            self.earlier, self.marks = {}, {}

    def _objection(self) -> str | None:
        """Says why the journal belongs to a different job, and what to do. None if it is this job's."""
        in_place = [staging for staging in self.job.stagings if staging.in_place]
        applied = [staging.path for staging in in_place if staging not in self.unpublished]
        if option := changed_option(self.earlier["options"] or {}, self.job.identity or {}):
            change = f"{option[0]} has changed since the interrupted job, where it was {option[1]}"
            changed = []
        else:
            changed = self.inputs.changed_since(self.earlier)
            path = next((path for path in changed if not any(contains(p, path) for p in applied)), None)
            if path is None:
                return None
            change = f"{path} has changed since the interrupted job"
        # Starting again could apply the update twice, so these messages do not simply advise it.
        if applied:
            return (
                f"{change}; that job has updated {applied[0]} already, so drop --resume only for a new update"
            )
        sealed = (staging.path for staging in in_place if staging.path in self.marks)
        if doubtful := [path for path in sealed if any(contains(path, each) for each in changed)]:
            raise XentError(
                f"{change}; that job may have updated {doubtful[0]} already, so look at its values, and "
                f"remove {self.job.journal.path} only if they lack the update"
            )
        return f"{change}; restore it, or drop --resume to start again"

    def sealed_summary(self) -> Summary | None:
        """Returns the earlier attempt's summary, if it completed all outputs and they are still intact."""
        if not self.marks or (self.unpublished and not self.job.resume):
            return None
        self.job.check_outputs(self.unpublished)
        job_id = self.earlier["job"]
        if not all(staging.adopt(job_id, self.marks[staging.path]) for staging in self.unpublished):
            return None
        summary: Summary = self.earlier["summary"] | {"blocks_resumed": self.earlier["summary"]["blocks"]}
        summary["warnings"] += [] if self.job.resume else [ALREADY_APPLIED]
        return summary

    def passes(self) -> tuple[dict[str, Record], bool]:
        """Returns the journal's entries that are still valid, and whether the staged outputs were kept."""
        job, earlier = self.job, self.earlier if self.job.resume else JobRecord()
        entries: dict[str, Record] = earlier.pop("passes", {})
        main = entries.get(job.main.name)
        # Passes after the main one may have written to its outputs, so they are kept only if it is.
        before = dict(takewhile(lambda entry: entry[0] != job.main.name, entries.items()))
        if main is not None and earlier["layouts"] == job.layouts_checksum and job.main.try_resume(main):
            is_adopted = all(staging.adopt(earlier["job"]) for staging in job.stagings)
            return (entries, True) if is_adopted else (before, False)
        if main is not None or earlier.get("outdated"):
            job.heading["warnings"].append(DONE_AGAIN)
        return before, False
