"""Where blocks run: on this machine's threads, or on a Dask cluster."""

from xentcli.engine.executors.protocol import Executor
from xentcli.engine.executors.threads import Threads
from xentcli.engine.job import Job, Settings


def open_executor(job: Job, settings: Settings) -> Executor:
    if not settings.scheduler:
        return Threads(settings.budget.threads, job.inline)
    from xentcli.engine.executors.cluster import Cluster

    return Cluster(settings.scheduler, job.input_paths)
