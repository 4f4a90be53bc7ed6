"""From a job's options to its result."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

from xentcli.dtypes import dtype_name
from xentcli.engine.attempt import Attempt
from xentcli.engine.job import Job, Observer, Summary
from xentcli.engine.journal import FORMAT, JobRecord, Record
from xentcli.engine.plan import Budget, as_option
from xentcli.engine.threads import usable_cores
from xentcli.errors import ThresholdError, UsageError, XentError
from xentcli.ops.context import Context
from xentcli.ops.table import operation
from xentcli.options.common import FREE_ON_RESUME, Options
from xentcli.options.option import Option
from xentcli.options.values import Tensors
from xentcli.printable import redacted
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.headers import Headers
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.outputs import check_distinct
from xentcli.stores.paths import absolute, is_url

# Limits on the chunks that xent chooses for Zarr outputs.
MOST_CHUNK_BYTES, LEAST_CHUNK_BYTES, CHUNKS_IN_BUDGET = 4 << 20, 4 << 10, 16


def perform(options: Options, observer: Observer) -> tuple[Summary, dict[str, Any]]:
    """Plans and runs a job. Returns its summary, and its outputs keyed by option."""
    budget = Budget(options.memory, options.threads or usable_cores())
    try:
        with named_failure():
            job, context = _plan(options, budget)
            if (first := _first_budget(options, job)) != budget:
                # The outputs keep the chunks that they were begun with.
                job, context = _plan(options, first)
                job.budget = budget
            else:
                _require_room(options, job)
            if options.dry_run:
                return _describe_plan(job), context.results
        return Attempt(job, observer).run(), context.results
    except MemoryError as error:
        notes = getattr(error, "__notes__", [])
        raise XentError(". ".join(["this machine ran out of memory; lower --memory", *notes])) from error


def check_thresholds(options: Options, summary: Summary) -> None:
    if not options.dry_run and (held := options.held_conditions(summary)):
        values = (f"{c} ({', '.join(_found(c.key, each) for each in c.met_in(summary))})" for c in held)
        raise ThresholdError(f"--fail-if {'; '.join(values)}")


def _found(key: str, figures: Mapping[str, Any]) -> str:
    value = "null" if figures.get(key) is None else f"{figures[key]:.8g}"
    return f"{key} is {value}" + ("" if "command" in figures else f" for {figures['name']}")


def identity(options: Options) -> Record:
    """What makes a job the same job: its command, and the options that affect its result.

    Those at their defaults are left out, so that a new option changes no existing job's identity.
    """
    return {"command": options.command} | {
        option.spelling: _stored(option, value)
        for name, option in options.declared().items()
        if name not in FREE_ON_RESUME and (value := getattr(options, name)) != option.default
    }


def _stored(option: Option[Any], value: Any) -> Any:
    """Converts an option's value to its form in a journal. Every tensor must be a path."""
    if value is None or option.kind in ("flag", "value", "many"):
        return json.loads(json.dumps(value))
    if option.kind == "outputs":
        return {name: redacted(absolute(path)) for name, path in value.items()}
    if isinstance(value, Tensors):
        return [redacted(absolute(str(path))) for path in value]
    return redacted(absolute(value))


def _plan(options: Options, budget: Budget) -> tuple[Job, Context]:
    """Plans the job, with ever smaller output chunks until a block, which holds whole chunks, fits."""
    chunk_bytes = min(MOST_CHUNK_BYTES, budget.memory // CHUNKS_IN_BUDGET)
    while True:
        job = _job_of(context := Context(options, budget, chunk_bytes))
        if job.main.block_memory <= budget.memory or chunk_bytes <= LEAST_CHUNK_BYTES:
            return job, context
        if not any(sink.chunks for each in job.stagings for sink in each.output.sinks.values()):
            return job, context
        chunk_bytes //= 4


def _job_of(context: Context) -> Job:
    """Opens and checks the inputs and plans the passes, but writes nothing."""
    options, stagings, headers = context.given, context.stagings, Headers()
    with headers.noting():
        main, passes = operation(options.command).plan(context.options, context)
    input_paths = list(dict.fromkeys(context.input_paths))
    if options.scheduler and not all(isinstance(each, str | None) for each in context.results.values()):
        raise UsageError("with a scheduler every output must be a path, since the workers write it")
    check_distinct([(each.path, each.output.name) for each in stagings if not each.in_place], input_paths)
    written = sum(sink.nbytes for staging in stagings for sink in staging.output.sinks.values())
    paths = (*input_paths, *(staging.path for staging in stagings))
    main.waits = written >= LEAST_DIRECT_TENSOR or any(map(is_url, paths))
    tensors = (*options.input_tensors().values(), *options.outputs().values())
    # The identity names the backend that really computes, since another would give other bits.
    known_by = context.options.replace(backend=context.backend.name)
    return Job(
        passes=passes,
        main=main,
        heading=context.heading(),
        stagings=stagings,
        input_paths=input_paths,
        headers=headers,
        identity=identity(known_by) if all(isinstance(each, str) for each in tensors) else None,
        budget=context.budget,
        planned_for=context.budget,
        overwrite=options.overwrite,
        resume=options.resume,
        scheduler=options.scheduler,
        space=context.space,
        inline=context.has_device_arrays,
        upgrade=_upgrade,
    )


def _upgrade(record: Record, job: Job) -> JobRecord:
    if record["format"] != FORMAT:
        from xentcli.ops.upgrade import upgrade

        record = upgrade(record, job)
    return cast(JobRecord, record)


def _first_budget(options: Options, job: Job) -> Budget:
    """Returns the interrupted attempt's budget if it finished any block, and else this job's."""
    if not (options.resume and job.identity) or options.dry_run:
        return job.planned_for
    if (record := job.journal.read()) is None and not job.stagings:
        from xentcli.ops.upgrade import rename_older_journal

        record = rename_older_journal(job)
    return Budget(*record["budget"]) if record and record.get("done") != 0 else job.planned_for


def _require_room(options: Options, job: Job) -> None:
    """Raises if no block fits. Shards grow with the budget, so it plans for the advised --memory first."""
    budget, needed = job.budget, job.budget.memory
    while job.main.block_memory > needed:
        needed = as_option(job.main.block_memory)[0]
        job, _ = _plan(options, budget._replace(memory=needed))
    budget.require_room(needed)


def _describe_plan(job: Job) -> Summary:
    """The summary of a dry run."""
    job.check_outputs(job.stagings)
    main, budget = job.main, job.planned_for
    workers = max(1, min(main.blocks, budget.workers(main.block_memory, main.waits)))
    written = [
        {"name": sink.name, "shape": sink.shape, "dtype": dtype_name(sink.dtype), "chunks": sink.chunks}
        for staging in job.stagings
        for sink in staging.output.sinks.values()
    ]
    plan = {"threads": min(workers, budget.threads), "memory": workers * main.block_memory}
    job.space.counts.clear()
    return job.summary(Counter(), 0) | {"plan": plan | {"input_bytes": main.input_bytes, "tensors": written}}
