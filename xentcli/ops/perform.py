"""From a job's options to its result."""

from typing import Any

from xentcli.engine.attempt import Attempt
from xentcli.engine.cores import usable_cores
from xentcli.engine.job import Observer, Settings, Summary
from xentcli.engine.plan import Budget
from xentcli.errors import ThresholdError, XentError
from xentcli.ops.job import PlannedJob
from xentcli.options.common import Options
from xentcli.stores.io.failures import named_failure


def _require_room(job: PlannedJob, budget: Budget) -> None:
    """Default chunks grow with the budget, so the size that the error names is planned for first."""
    needed = budget.memory
    while job.work.block_memory > needed:
        unit = 1 << (20 if job.work.block_memory > 1 << 20 else 10)
        needed = -(-job.work.block_memory // unit) * unit
        job = PlannedJob(job.context.given, budget._replace(memory=needed))
    budget.workers(needed)


def perform(options: Options, observer: Observer) -> tuple[Summary, dict[str, Any]]:
    """The summary, and the outputs by option."""
    budget = Budget(options.memory, options.threads or usable_cores())
    try:
        with named_failure():
            job = PlannedJob(options, budget)
            if options.dry_run:
                _require_room(job, budget)
                return job.describe_plan(), job.context.results
            earlier = job.journal.read() if options.resume and job.identity else None
            if earlier and earlier.get("done") != 0 and Budget(*earlier["budget"]) != budget:
                # The journal counts the blocks of the first plan; today's budget says how many run at once.
                job = PlannedJob(options, Budget(*earlier["budget"]))
            else:
                _require_room(job, budget)
        settings = Settings(budget, options.overwrite, options.resume, options.scheduler)
        return Attempt(job, settings, observer).run(), job.context.results
    except MemoryError as error:
        notes = getattr(error, "__notes__", [])
        raise XentError(". ".join(["this machine ran out of memory; lower --memory", *notes])) from error


def check_thresholds(options: Options, summary: Summary) -> None:
    held = [] if options.dry_run else [c for c in options.fail_if if c.holds(summary.get(c.key))]
    if held:
        values = (
            f"{c} ({c.key} is {'null' if summary.get(c.key) is None else f'{summary[c.key]:.8g}'})"
            for c in held
        )
        raise ThresholdError(f"--fail-if {'; '.join(values)}")
