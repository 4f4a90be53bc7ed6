"""Running blocks on a dask.distributed cluster. Workers use the storage; only summaries travel."""

import logging
import os
import pickle
import queue
import threading
import time
import warnings
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from xentcli.engine.executors.protocol import TICK_SECONDS
from xentcli.engine.work import Ledger, Outcome, Work, Workspace
from xentcli.errors import XentError
from xentcli.stores.io.durable import sync
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.stamps import sample
from xentcli.stores.io.writing import write_ends
from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Place
from xentcli.stores.publish.remote import check_claim

# A task is a run of blocks: long enough to hide the scheduler, short enough to share out evenly.
TASK_BYTES, MOST_BLOCKS_PER_TASK, TASKS_PER_THREAD = 256 << 20, 256, 8
IN_FLIGHT_PER_THREAD = 4
# A larger assignment is sent once, and not with every task.
INLINE_BYTES = 64 << 10
POLL_SECONDS = 1.0
# Jobs whose buffers a worker keeps, so that two may share a cluster.
MOST_LOADED = 2
MOST_SAMPLED_INPUTS = 16


class Assignment(NamedTuple):
    work: Work
    # Tasks that one process may run at once within the budget.
    workers: int
    inputs: list[str]
    # Of some of the input files, by path, as the client sees them.
    samples: dict[str, str]
    places: list[Place]


_loading = threading.Lock()
# In a worker, by a name of their own: buffers remember chunks, which may since have been rewritten.
_loaded: dict[str, tuple[Assignment, "queue.LifoQueue[Workspace]"]] = {}


def _check_storage(assignment: Assignment) -> None:
    remedy = "mount the storage at the same path everywhere"
    for path in assignment.inputs:
        if not is_url(path) and not os.path.exists(path):
            raise XentError(f"a worker cannot see {path}; {remedy}")
    for path, values in assignment.samples.items():
        if sample(path) != values:
            raise XentError(f"a worker finds another file at {path}; {remedy}")


def _load(name: str, pickled: bytes) -> tuple[Assignment, "queue.LifoQueue[Workspace]"]:
    with _loading:
        if name not in _loaded:
            assignment: Assignment = pickle.loads(pickled)
            _check_storage(assignment)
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


def run_task(name: str, pickled: bytes, start: int, stop: int) -> list[Outcome]:
    assignment, spaces = _load(name, pickled)
    # A task can outlive its client. A local attempt's folder is then gone; a remote one must ask.
    remote = [place for place in assignment.places if place.attempt is not None]
    space, outcomes = spaces.get(), []
    with named_failure():
        try:
            for number in range(start, stop):
                for place in remote:
                    check_claim(place)
                outcomes.append(assignment.work.run(number, space))
        finally:
            spaces.put(space)
        # Only this machine can flush what it wrote.
        write_ends(end for outcome in outcomes for end in outcome.ends)
        sync(set().union(*(outcome.dirty for outcome in outcomes)))
    return [outcome._replace(dirty=set(), ends=[]) for outcome in outcomes]


def _drop(record: logging.LogRecord) -> bool:
    return False


class Cluster:
    def __init__(self, address: str, inputs: list[str], places: list[Place]) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise XentError(
                "--scheduler needs Dask; install xent's dask extra, or pip install distributed"
            ) from error
        self.address, self.inputs, self.places = address, inputs, places
        self.patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        files = islice(filter(os.path.isfile, inputs), MOST_SAMPLED_INPUTS)
        self.samples = {path: sample(path) for path in files}
        # Its tracebacks would bury our one message.
        self._handlers = [h for name in ("distributed", "tornado") for h in logging.getLogger(name).handlers]
        for handler in self._handlers:
            handler.addFilter(_drop)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.client: Any = distributed.Client(address, timeout=self.patience, set_as_default=False)
        except Exception as error:  # Dask has no one type for a bad address.
            self._unmute()
            raise XentError(f"no Dask scheduler answers at {address} ({error}); check the address") from error
        self._threads, self._polled, self._staffed = 0, -POLL_SECONDS, time.monotonic()

    def close(self) -> None:
        with suppress(Exception):
            self.client.close(timeout=5)
        self._unmute()

    def _unmute(self) -> None:
        for handler in self._handlers:
            handler.removeFilter(_drop)

    def _thread_count(self) -> int:
        """Without workers, Dask would let tasks wait for ever."""
        now = time.monotonic()
        if now - self._polled >= (POLL_SECONDS if self._threads else TICK_SECONDS):
            try:
                self._threads = sum(self.client.nthreads(callback_timeout=self.patience).values())
            except Exception as error:
                raise XentError(f"the Dask scheduler at {self.address} has gone; start it again") from error
            self._polled = now
            if self._threads:
                self._staffed = now
            elif now - self._staffed > self.patience:
                raise XentError(
                    f"the Dask scheduler at {self.address} has had no workers for {self.patience:g} s; "
                    "start some"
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

    def _gather(self, futures: list[Any]) -> list[list[Outcome]] | None:
        """In one round trip. None if a worker died holding a result, which Dask then computes again."""
        try:
            gathered: list[list[Outcome]] = self.client.sync(
                lambda: self.client.gather(futures, asynchronous=True), callback_timeout=self.patience
            )
        except (Exception, CancelledError) as error:
            if isinstance(error, TimeoutError) or any(future.status != "finished" for future in futures):
                return None
            raise XentError(f"results cannot be fetched from {self.address} ({error}); check it") from error
        return gathered

    def run(self, work: Work, ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
        pickled = pickle.dumps(Assignment(work, workers, self.inputs, self.samples, self.places))
        name = os.urandom(8).hex()
        with warnings.catch_warnings(action="ignore"):
            payload = (
                pickled if len(pickled) <= INLINE_BYTES else self.client.submit(bytes, pickled, pure=False)
            )
        woken = threading.Event()
        running: dict[Any, int] = {}
        failures: dict[int, XentError] = {}
        following = ledger.done
        longest = min(MOST_BLOCKS_PER_TASK, TASK_BYTES * work.blocks // max(1, work.input_bytes))
        self._staffed = time.monotonic()
        # After a failure the others may end, or they would write into what is being discarded.
        while running or (following < work.blocks and not failures):
            # Tasks are submitted even to no workers: an adaptive cluster starts them only for waiting tasks.
            threads = max(1, self._thread_count())
            length = max(1, min(longest, work.blocks // (threads * TASKS_PER_THREAD)))
            most = 0 if failures else threads * IN_FLIGHT_PER_THREAD
            # The second bound is on outcomes that wait behind one slow task.
            while len(running) < most and following < min(work.blocks, ledger.done + 8 * most * length):
                stop = min(work.blocks, following + length)
                future = self._submit(name, payload, following, stop)
                future.add_done_callback(lambda _: woken.set())
                running[future], following = following, stop
            woken.wait(TICK_SECONDS)
            woken.clear()
            for future in [future for future in running if future.status in ("error", "cancelled")]:
                failures[running.pop(future)] = self._failure(future)
            finished = [future for future in running if future.status == "finished"]
            for future, outcomes in zip(finished, (finished and self._gather(finished)) or [], strict=False):
                for number, outcome in enumerate(outcomes, running.pop(future)):
                    ledger.record(number, outcome)
                future.release()
            tick()
        with suppress(Exception):
            self.client.run(forget, name, on_error="ignore", callback_timeout=self.patience)
        if failures:
            # The earliest, so that the message does not depend on timing.
            raise failures[min(failures)]

    def _submit(self, *task: Any) -> Any:
        try:
            return self.client.submit(run_task, *task, pure=False)
        except Exception as error:
            raise XentError(f"the Dask scheduler at {self.address} has gone; start it again") from error
