"""Running blocks on a dask.distributed cluster. Workers use the storage; only summaries travel."""

import logging
import os
import pickle
import queue
import threading
import time
import warnings
import zlib
from asyncio import CancelledError
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from xentcli.engine.threads import TICK_SECONDS
from xentcli.engine.work import Ledger, Outcome, Pass, Workspace
from xentcli.errors import XentError
from xentcli.stores.io.durable import sync
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.stamps import sample, stamp
from xentcli.stores.io.writing import write_partial_pages
from xentcli.stores.paths import is_url

# A task is some consecutive blocks: enough to hide the scheduler, few enough to share out evenly.
TASK_BYTES, MOST_BLOCKS_PER_TASK, TASKS_PER_THREAD = 256 << 20, 256, 8
# A task's results travel together, and wait together to be merged.
TASK_RESULT_BYTES = 8 << 20
IN_FLIGHT_PER_THREAD = 4
# An assignment larger than this is sent once, and not with every task.
INLINE_BYTES = 64 << 10
POLL_SECONDS = 1.0
# A worker keeps the buffers of this many jobs, so that two may share a cluster.
MOST_LOADED = 2
MOST_SAMPLED_INPUTS = 16
# A checksum of the package's source, since two builds may share a version number.
VERSION = sum(zlib.crc32(file.read_bytes()) for file in Path(__file__).parents[1].rglob("*.py"))


class Assignment(NamedTuple):
    work: Pass
    # How many tasks one process may run at once within the budget.
    workers: int
    # The inputs as the client sees them.
    fingerprints: dict[str, str | None]


def _fingerprints(inputs: Iterable[str]) -> dict[str, str | None]:
    """Maps each path to its stamp, or to None if it is absent. Some stamps also sample the content."""
    found = {path: stamp(path) if is_url(path) or os.path.exists(path) else None for path in inputs}
    local = [path for path in found if found[path] and not is_url(path)]
    return found | {path: f"{found[path]} {sample(path)}" for path in local[:MOST_SAMPLED_INPUTS]}


_loading = threading.Lock()
# A worker's assignments and their buffers. Jobs share no buffers, since buffers cache chunks.
_loaded: dict[str, tuple[Assignment, "queue.LifoQueue[Workspace]"]] = {}


def _load(name: str, pickled: bytes) -> tuple[Assignment, "queue.LifoQueue[Workspace]"]:
    with _loading:
        if name not in _loaded:
            assignment: Assignment = pickle.loads(pickled)
            for path, found in _fingerprints(assignment.fingerprints).items():
                if found != assignment.fingerprints[path]:
                    raise XentError(
                        f"a worker {'finds another file at' if found else 'cannot see'} {path}; mount the "
                        "same storage at the same path everywhere, or copy it with its times"
                    )
            spaces: queue.LifoQueue[Workspace] = queue.LifoQueue()
            for _ in range(assignment.workers):
                spaces.put(Workspace())
            # A killed client never calls `forget`.
            if len(_loaded) >= MOST_LOADED:
                forget(next(iter(_loaded.copy())))
            _loaded[name] = assignment, spaces
        return _loaded[name]


def forget(name: str) -> None:
    """Frees the buffers. Dask runs this on the worker's event loop, so it waits for no lock."""
    _loaded.pop(name, None)


def run_task(version: int, name: str, pickled: bytes, blocks: range) -> list[Outcome]:
    if version != VERSION:
        raise XentError("a worker runs another version of xent; install this one there, and restart it")
    assignment, spaces = _load(name, pickled)
    space = spaces.get()
    with named_failure():
        try:
            outcomes = [assignment.work.run(number, space) for number in blocks]
        finally:
            spaces.put(space)
        # Only this machine can flush what it wrote.
        write_partial_pages(page for outcome in outcomes for page in outcome.partial_pages)
        sync(set().union(*(outcome.dirty for outcome in outcomes)))
    return [outcome._replace(dirty=set(), partial_pages=[]) for outcome in outcomes]


class Cluster:
    def __init__(self, address: str, inputs: list[str]) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise XentError(
                "--scheduler needs Dask; install xent's dask extra, or pip install distributed"
            ) from error
        self.address, self.fingerprints = address, _fingerprints(inputs)
        self.patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        with ExitStack() as opened, warnings.catch_warnings(action="ignore"):
            # Dask logs tracebacks, which would bury xent's one message.
            for handler in logging.getLogger("distributed").handlers + logging.getLogger("tornado").handlers:
                handler.addFilter(silence := lambda record: False)
                opened.callback(handler.removeFilter, silence)
            try:
                self.client: Any = distributed.Client(address, timeout=self.patience, set_as_default=False)
            except Exception as error:  # Dask has no one type for a bad address.
                raise XentError(
                    f"no Dask scheduler answers at {address} ({error}); check the address"
                ) from error
            self._muted = opened.pop_all()
        self._threads, self._polled, self._staffed = 0, -POLL_SECONDS, time.monotonic()
        # The keys of the tasks that workers held when they paused for want of memory.
        self._held_up: set[str] = set()

    def close(self) -> None:
        with self._muted, suppress(Exception):
            self.client.close(timeout=5)

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise XentError(f"the Dask scheduler at {self.address} has gone; start it again") from error

    def _ask(self, request: str, **details: Any) -> Any:
        return self._call(
            lambda: self.client.sync(
                getattr(self.client.scheduler, request), **details, callback_timeout=self.patience
            )
        )

    def _thread_count(self) -> int:
        """Counts the threads of unpaused workers. Fails if there are none for long, as Dask never would."""
        now = time.monotonic()
        if now - self._polled >= (POLL_SECONDS if self._threads else TICK_SECONDS):
            workers = self._ask("identity")["workers"]
            paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
            self._threads = sum(
                each["nthreads"] for address, each in workers.items() if address not in paused
            )
            held = self._ask("processing", workers=paused) if paused and self._threads else {}
            self._held_up, self._polled = {key for keys in held.values() for key in keys}, now
            if self._threads:
                self._staffed = now
            elif now - self._staffed > self.patience:
                lack, remedy = "no workers", "start some"
                if paused:
                    lack, remedy = "only workers that paused for memory", "give them more, or lower --memory"
                raise XentError(
                    f"the Dask scheduler at {self.address} has had {lack} for {self.patience:g} s; {remedy}"
                )
        return self._threads

    def _failure(self, future: Any) -> XentError:
        error = future.exception(self.patience) if future.status == "error" else None
        if isinstance(error, XentError):
            return error
        if error is None:
            return XentError(f"the Dask scheduler at {self.address} has gone or restarted; start it again")
        return XentError(
            f"a task on {self.address} failed ({type(error).__name__}: {error}); check that the "
            "workers are alive, have enough memory and run this version of xent"
        )

    def _gather(self, futures: list[Any]) -> Any:
        """Fetches all the results, or none if a worker died holding one, which Dask then recomputes."""
        try:
            return futures and self.client.sync(
                lambda: self.client.gather(futures, asynchronous=True), callback_timeout=self.patience
            )
        except (Exception, CancelledError) as error:
            if isinstance(error, TimeoutError) or any(future.status != "finished" for future in futures):
                return []
            raise XentError(f"results cannot be fetched from {self.address} ({error}); check it") from error

    def run(self, ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
        """Runs the ledger's remaining blocks on the cluster. This is an `Executor`."""
        work, name = ledger.work, os.urandom(8).hex()
        pickled = pickle.dumps(Assignment(work, workers, self.fingerprints))
        with warnings.catch_warnings(action="ignore"):
            payload = (
                pickled if len(pickled) <= INLINE_BYTES else self.client.submit(bytes, pickled, pure=False)
            )
        woken = threading.Event()
        # Maps each task's block numbers to its future, and to those of any duplicates.
        running: dict[range, list[Any]] = {}
        failures: dict[int, XentError] = {}
        following = ledger.done
        longest = min(MOST_BLOCKS_PER_TASK, TASK_BYTES * work.blocks // max(1, work.input_bytes))
        longest = min(longest, TASK_RESULT_BYTES // max(1, work.result_bytes))
        self._staffed = time.monotonic()

        def submit(blocks: range) -> None:
            future = self._call(self.client.submit, run_task, VERSION, name, payload, blocks, pure=False)
            future.add_done_callback(lambda _: woken.set())
            running.setdefault(blocks, []).append(future)

        def with_status(*wanted: str) -> dict[range, Any]:
            return {blocks: each for blocks in running for each in running[blocks] if each.status in wanted}

        def release(blocks: range) -> None:
            for future in running.pop(blocks):
                future.release()

        # After a failure, wait for the running tasks, or they would write into discarded outputs.
        while running or (following < work.blocks and not failures):
            # Tasks are submitted even to no workers: an adaptive cluster starts them only for waiting tasks.
            threads = max(1, self._thread_count())
            length = max(1, min(longest, work.blocks // (threads * TASKS_PER_THREAD)))
            most = 0 if failures else threads * IN_FLIGHT_PER_THREAD
            # Outcomes are merged in order, so limit how many can pile up behind one slow task.
            while len(running) < most and following < min(work.blocks, ledger.done + 8 * most * length):
                submit(blocks := range(following, min(work.blocks, following + length)))
                following = blocks.stop
            # A paused worker keeps its tasks, so each is duplicated elsewhere. The first result counts.
            for blocks, futures in running.items():
                if all(future.key in self._held_up for future in futures):
                    submit(blocks)
            woken.wait(TICK_SECONDS)
            woken.clear()
            for blocks, future in with_status("error", "cancelled").items():
                failures[blocks.start] = self._failure(future)
                release(blocks)
            finished = with_status("finished")
            for blocks, outcomes in zip(finished, self._gather(list(finished.values())), strict=False):
                for number, outcome in zip(blocks, outcomes, strict=True):
                    ledger.record(number, outcome)
                release(blocks)
            tick()
        with suppress(Exception):
            self.client.run(forget, name, on_error="ignore", callback_timeout=self.patience)
        if failures:
            raise failures[min(failures)]
