"""Running blocks on this machine's cores, and how many of them this process may keep busy."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from xentcli.engine.work import Ledger, Workspace
from xentcli.stores.io.faults import job_faults
from xentcli.stores.paths import ancestors

TICK_SECONDS = 0.1
# Where each version of control groups is mounted, by its name in /proc/self/cgroup, and the files
# that hold a quota and its period. Version 2 has the empty name.
QUOTA_FILES = {
    "": ("/sys/fs/cgroup", ["cpu.max"]),
    "cpu": ("/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
}


def run_here(ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
    """An `Executor` that runs one block after another on the calling thread."""
    space = Workspace()
    for number in range(ledger.done, ledger.work.blocks):
        ledger.record(number, ledger.work.run(number, space))
        tick()


def run(cores: int, ledger: Ledger, workers: int, tick: Callable[[], None]) -> None:
    """An `Executor` whose threads take blocks in order, and merge their own outcomes.

    No more than `cores` of them compute at once; any others are waiting for storage.
    """
    work = ledger.work
    if work.blocks - ledger.done == 1:
        return run_here(ledger, workers, tick)
    next_block, end = ledger.done, work.blocks
    failures: dict[int, BaseException] = {}
    faults = job_faults.get()

    free_cores = threading.Semaphore(cores)
    # Used instead of `join`, which wrongly reports a thread as ended once a signal interrupts it.
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    @contextmanager
    def waiting() -> Iterator[None]:
        free_cores.release()
        try:
            yield
        finally:
            free_cores.acquire()

    def stop() -> None:
        nonlocal end
        with ledger.changed:
            end = 0
            ledger.changed.notify_all()

    def serve() -> None:
        nonlocal next_block
        number = -1
        job_faults.set(faults)
        try:
            space = Workspace()
            space.waiting = waiting
            while True:
                with ledger.changed:
                    while ledger.done + workers * work.run_ahead <= next_block < end:
                        ledger.changed.wait()
                    if next_block >= end:
                        return
                    number, next_block = next_block, next_block + 1
                with free_cores:
                    ledger.record(number, work.run(number, space))
        except BaseException as error:
            failures[number] = error
            stop()
        finally:
            ended.put(None)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(workers, end - next_block))]
    try:
        for thread in threads:
            thread.start()
        running = len(threads)
        while running:
            with suppress(queue.Empty):
                ended.get(timeout=TICK_SECONDS)
                running -= 1
            tick()
    finally:
        stop()
        for thread in threads:
            if thread.ident is not None:
                thread.join()
    if failures:
        raise failures[min(failures)]


def usable_cores(root: str = "") -> int:
    """The cores that the scheduler allows, within the quota of a container, a Slurm job or a systemd unit.

    `root` is the folder that holds `proc` and `sys`, if it is not the system's.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root, int(time.monotonic()))])


@lru_cache(maxsize=1)
def _quotas(root: str, second: int) -> list[int]:
    """The quotas of our group and all above it, in cores. `second` caches them: reading them is slow."""
    quotas = []
    for line in _words(f"{root}/proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        for name in QUOTA_FILES.keys() & controllers.split(","):
            mount, files = QUOTA_FILES[name]
            # A container is shown its own group at the top.
            for folder in (group, *ancestors(group), ""):
                words = [word for file in files for word in _words(f"{root}{mount}{folder}/{file}")]
                # Without a quota, version 2 says `max` and version 1 says -1.
                if len(words) == 2 and words[0].isdigit():
                    quotas.append(-(-int(words[0]) // int(words[1])))
    return quotas


def _words(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read()).split()
    return []
