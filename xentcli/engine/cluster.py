"""Running blocks on a dask.distributed cluster. Workers use the storage; only summaries travel."""

import logging
import os
import pickle
import queue
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from xentcli.engine.threads import TICK_SECONDS
from xentcli.engine.work import Ledger, Outcome, Work, Workspace
from xentcli.errors import Stopped, XentError
from xentcli.stores.durable import named_failure, sync
from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Place

# A task is a run of blocks: long enough to hide the scheduler, short enough to share out evenly.
TASK_BYTES, MOST_BLOCKS_PER_TASK, TASKS_PER_THREAD = 256 << 20, 256, 8
IN_FLIGHT_PER_THREAD = 4
# A larger assignment is sent once, and not with every task.
INLINE_BYTES = 64 << 10
POLL_SECONDS = 1.0


class Assignment(NamedTuple):
    work: Work
    # Tasks that one process may run at once within the budget.
    workers: int
    inputs: list[str]
    places: list[Place]


_loading = threading.Lock()


@lru_cache(maxsize=2)
def _load(pickled: bytes) -> tuple[Assignment, "queue.LifoQueue[Workspace]"]:
    assignment: Assignment = pickle.loads(pickled)
    for path in assignment.inputs:
        # Unseen Zarr chunks would otherwise be read as the fill value.
        if not is_url(path) and not os.path.exists(path):
            raise XentError(f"a worker cannot see {path}; mount the storage at the same path everywhere")
    spaces: queue.LifoQueue[Workspace] = queue.LifoQueue()
    for _ in range(assignment.workers):
        spaces.put(assignment.work.workspace())
    return assignment, spaces


def _check_current(place: Place) -> None:
    """A task can outlive its client. A local attempt's folder is then gone; a remote one must ask."""
    if place.attempt is not None:
        from xentcli.stores.remote_staging import claimed_by

        if claimed_by(place.root) != place.attempt:
            raise XentError(f"{place.root} was taken over by another job; run one at a time")


def run_task(pickled: bytes, start: int, stop: int) -> list[Outcome]:
    with _loading:
        assignment, spaces = _load(pickled)
    space, outcomes = spaces.get(), []
    try:
        for number in range(start, stop):
            for place in assignment.places:
                _check_current(place)
            outcomes.append(assignment.work.run(number, space))
    finally:
        spaces.put(space)
    # Only this machine can flush what it wrote.
    with named_failure():
        sync(set().union(*(outcome.dirty for outcome in outcomes)))
    return [outcome._replace(dirty=set()) for outcome in outcomes]


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import dask
            import distributed
        except ImportError as error:
            raise XentError(
                "--scheduler needs Dask; install xent's dask extra, or pip install distributed"
            ) from error
        self.address = address
        self.patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._logger = logging.getLogger("distributed")
        self._level = self._logger.level
        # Its tracebacks would bury our one message.
        self._logger.setLevel(logging.CRITICAL)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.client: Any = distributed.Client(address, timeout=self.patience, set_as_default=False)
        except Exception as error:  # Dask has no one type for a bad address.
            self._logger.setLevel(self._level)
            raise XentError(f"no Dask scheduler answers at {address} ({error}); check the address") from error
        self._threads, self._polled, self._staffed = 0, -POLL_SECONDS, time.monotonic()

    def close(self) -> None:
        with suppress(Exception):
            self.client.close(timeout=5)
        self._logger.setLevel(self._level)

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

    def _outcomes(self, future: Any) -> list[Outcome]:
        try:
            outcomes: list[Outcome] = future.result(self.patience)
        except XentError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | Stopped):
                raise
            raise XentError(
                f"a task on {self.address} failed ({type(error).__name__}: {error}); check that the "
                "workers are alive, have enough memory and run this version of xent"
            ) from error
        return outcomes

    def run(self, assignment: Assignment, ledger: Ledger, tick: Callable[[], None]) -> None:
        work, pickled = assignment.work, pickle.dumps(assignment)
        with warnings.catch_warnings(action="ignore"):
            payload = (
                pickled if len(pickled) <= INLINE_BYTES else self.client.submit(bytes, pickled, pure=False)
            )
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running: dict[Any, int] = {}
        following = ledger.done
        longest = min(MOST_BLOCKS_PER_TASK, TASK_BYTES * work.blocks // max(1, work.input_bytes))
        self._staffed = time.monotonic()
        while ledger.done < work.blocks:
            threads = self._thread_count()
            length = max(1, min(longest, work.blocks // (max(1, threads) * TASKS_PER_THREAD)))
            most = threads * IN_FLIGHT_PER_THREAD
            # The second bound is on outcomes that wait behind one slow task.
            while len(running) < most and following < min(work.blocks, ledger.done + 8 * most * length):
                stop = min(work.blocks, following + length)
                future = self.client.submit(run_task, payload, following, stop, pure=False)
                future.add_done_callback(finished.put)
                running[future], following = following, stop
            with suppress(queue.Empty):
                future = finished.get(timeout=TICK_SECONDS)
                if future.status in ("lost", "pending"):
                    # Its worker died holding the result, so Dask is running it again.
                    time.sleep(TICK_SECONDS)
                    finished.put(future)
                else:
                    for number, outcome in enumerate(self._outcomes(future), running.pop(future)):
                        ledger.record(number, outcome)
                    future.release()
            tick()
