"""Any operation as a job that the engine can run, with the summary's common keys."""

import os
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from xentcli.dtypes import dtype_name
from xentcli.engine.job import Job, Summary
from xentcli.engine.journal import Journal, Record
from xentcli.engine.plan import Budget
from xentcli.engine.work import Ledger, Work
from xentcli.errors import UsageError
from xentcli.ops.context import Context
from xentcli.ops.identity import changed_option, format_1_identity, identity
from xentcli.ops.table import operation
from xentcli.options.common import Options
from xentcli.stores.io.headers import Headers
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR
from xentcli.stores.outputs import check_distinct
from xentcli.stores.paths import is_url


class PlannedJob(Job):
    """Making one opens and checks the inputs and plans the work, but writes nothing."""

    def __init__(self, options: Options, budget: Budget) -> None:
        self.context = context = Context(options, budget)
        self.headers = Headers()
        with self.headers.noting():
            self.procedure = operation(options.command).plan(context.options, context)
        # With the backend that really computes, since another gives other bits.
        self.options = context.options.replace(backend=context.backend_name)
        self.work, self.stagings, self.planned_for = self.procedure.work, context.stagings, budget
        self.input_paths = list(dict.fromkeys(context.input_paths))

        if options.scheduler and not all(isinstance(each, str | None) for each in context.results.values()):
            raise UsageError("with a scheduler every output must be a path, since the workers write it")
        replaced = [(staging.path, staging.output.name) for staging in self.stagings if not staging.in_place]
        check_distinct(replaced, self.input_paths)
        written = sum(sink.nbytes for staging in self.stagings for sink in staging.output.sinks.values())
        paths = (*self.input_paths, *(staging.path for staging in self.stagings))
        self.work.waits = written >= LEAST_DIRECT_TENSOR or any(map(is_url, paths))
        tensors = (*options.input_tensors().values(), *options.outputs().values())
        self.identity = identity(self.options) if all(isinstance(each, str) for each in tensors) else None

    @cached_property
    def journal(self) -> Journal:
        if self.identity and not self.stagings:
            older = Journal.of_user(format_1_identity(self.options))
            if os.path.exists(older.path):
                return older
        return super().journal

    def change_since(self, earlier: Record) -> str | None:
        change = changed_option(earlier, self.options)
        return change and f"{change[0]} has changed since the interrupted job, where it was {change[1]}"

    def prepare(self, run: Callable[[Work], Any], ledger: Ledger) -> None:
        self.procedure.prepare(run, ledger)

    def summarise(self, ledger: Ledger, resumed: int) -> Summary:
        own = self.procedure.report(ledger)
        return self._common(ledger.counts, resumed) | own

    def describe_plan(self) -> Summary:
        """The summary of a dry run."""
        for staging in self.stagings:
            staging.check(self.options.overwrite)
        work = self.work
        workers = max(1, min(work.blocks, self.planned_for.workers(work.block_memory, work.waits)))
        threads = min(workers, self.planned_for.threads)
        written = [
            {"name": sink.name, "shape": sink.shape, "dtype": dtype_name(sink.dtype), "chunks": sink.chunks}
            for staging in self.stagings
            for sink in staging.output.sinks.values()
        ]
        plan = {"threads": threads, "memory": workers * work.block_memory, "input_bytes": work.input_bytes}
        return self._common(Counter(), 0) | {"plan": plan | {"tensors": written}}

    def _common(self, counts: Counter[str], resumed: int) -> Summary:
        context = self.context
        return {
            "command": self.options.command,
            "backend": context.backend_name,
            "device": context.backend.device,
            "seconds": 0.0,
            "bytes_read": counts["bytes_read"],
            "bytes_written": counts["bytes_written"],
            "blocks": self.work.blocks,
            "blocks_resumed": resumed,
            "missing_chunks": sum(count for key, count in counts.items() if key.startswith("missing")),
            **({"heads": context.heads} if context.heads else {}),
            "outputs": {name: place for name, place in context.results.items() if isinstance(place, str)},
            "warnings": context.warnings,
        }
