"""Runs xent in forked processes that meet with a mishap. Forking saves each one its imports.

It reads one JSON request a line, and answers with the child's process id and then its exit status.
"""

import ctypes
import gc
import json
import os
import pkgutil
import re
import resource
import signal
import sys
import threading
import time
import traceback
from importlib import import_module

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import places

import xentcli
from xentcli import __main__ as command
from xentcli.engine import cluster, journal, journal_writer, plan, threads, work
from xentcli.stores.io import filesystems
from xentcli.stores.publish import local as staging

# All other modules of xent are imported before the first fork.
NOT_PRELOADED = r"cuda|sycl|device\.|onednn|hdf5|general_chain|remote|leases"
CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.link")
CAPABILITY_HEADER = 0x20080522, 0


def watch_steps(step):
    """Calls `step(kind, *paths)` before each change to the file system."""

    def audit(event, arguments):
        if event in CHANGES:
            step(event[3:], *(path for path in arguments[:2] if isinstance(path, str)))
        elif event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT:
            step("create", arguments[0])

    def wrap(owner, name, kind):
        original = getattr(owner, name)

        def wrapped(first, *rest):
            step(
                kind, *([os.readlink(f"/proc/self/fd/{first}")] if isinstance(first, int) else [first, *rest])
            )
            return original(first, *rest)

        setattr(owner, name, wrapped)

    wrap(os, "pwrite", "write")
    wrap(os, "fsync", "fsync")
    wrap(filesystems.libc, "syncfs", "syncfs")
    wrap(staging, "exchange", "exchange")
    sys.addaudithook(audit)


def in_lockstep():
    """One block at a time, each with its checkpoint, so that the steps are the same in every run."""

    threads.run = lambda cores, *rest: threads.run_here(*rest)


def after_blocks(count, names, act):
    """Acts once the journal counts that many blocks of a pass with one of those names, before the next."""
    counted, original_run, original_write = threading.Event(), work.Pass.run, journal.Journal.write

    def write(self, record, synced=True):
        original_write(self, record, synced)
        passes = record.get("passes", {})
        if any(passes[name]["done"] >= count for name in names & passes.keys()) and not counted.is_set():
            counted.set()
            act()

    def run(self, number, space):
        if number >= count and self.name in names:
            with space.waiting():
                counted.wait()
        return original_run(self, number, space)

    def run_on_workers(self, ledger, *others):
        # Other processes cannot be held back, so their later blocks are left uncounted.
        if ledger.work.name in names:
            record = ledger.record
            ledger.record = lambda number, outcome: number < count and record(number, outcome)
        original_cluster_run(self, ledger, *others)

    original_cluster_run = cluster.Cluster.run
    work.Pass.run, journal.Journal.write, cluster.Cluster.run = run, write, run_on_workers


def child(request):
    os.chdir(request["folder"])
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(request["environment"])
    if "dask" in sys.modules:
        sys.modules["dask"].config.refresh()
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(request.get(name, f"{request['log']}.{name}"), os.O_WRONLY | os.O_CREAT), number)
    threads.TICK_SECONDS = 0.005
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def act():
        os.kill(os.getpid(), getattr(signal, request.get("signal", "SIGKILL")))

    if request.keys() & {"at_step", "after_blocks", "after_seconds"}:
        journal_writer.FIRST_SECONDS, journal_writer.SHARE_OF_TIME = 0, float("inf")
    if "planner_bytes" in request:
        plan.Budget.block_bytes = lambda *arguments: request["planner_bytes"]
    if request.get("without_exchange"):
        staging.exchange = lambda *paths: False
    if "mounts" in request:
        places.mount_privately(request["mounts"])
    if "fuse" in request:
        places.imitate_fuse(request["fuse"])
    if "truncate" in request:
        places.truncate_once_mapped(request["truncate"])
    if "descriptors" in request:
        resource.setrlimit(resource.RLIMIT_NOFILE, (request["descriptors"],) * 2)
    if "file_size" in request:
        resource.setrlimit(resource.RLIMIT_FSIZE, (request["file_size"],) * 2)
    if request.get("unprivileged") and os.geteuid() == 0:
        # Root would write to read-only files.
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(*CAPABILITY_HEADER), (ctypes.c_uint32 * 6)())
    if "after_blocks" in request:
        after_blocks(request["after_blocks"], {*request.get("of_pass", ["rows", "members"])}, act)
    if "after_seconds" in request:
        threading.Thread(target=lambda: (time.sleep(request["after_seconds"]), act()), daemon=True).start()
    if "at_put" in request:
        at_put(request["at_put"], request.get("put_below", ""), act)
    if "at_step" in request:
        at_step(request, act)
    sys.argv = ["xent", *request["arguments"]]
    command.main()


def at_step(request, act):
    trace, taken = os.open(f"{request['log']}.steps", os.O_WRONLY | os.O_CREAT), []

    def step(*entry):
        taken.append(entry)
        if len(taken) - 1 == request["at_step"]:
            if request.get("full_disk"):
                raise OSError(28, os.strerror(28))
            act()
        os.write(trace, json.dumps(entry).encode() + b"\n")

    in_lockstep()
    watch_steps(step)


def at_put(name, folder, act):
    """Acts before an object of that name is written to, or removed from, an object store."""
    from xentcli.stores.io.folders.remote import RemoteFolder

    put, remove, acted = RemoteFolder.put, RemoteFolder.remove, []

    def watched_put(self, files, *rest):
        def watched():
            for key, data in files:
                if name == f"put {key}" and self.root.endswith(folder) and not acted:
                    acted.append(key)
                    act()
                yield key, data

        put(self, watched(), *rest)

    def watched_remove(self, keys):
        if name in (f"remove {key}" for key in keys):
            act()
        remove(self, keys)

    RemoteFolder.put, RemoteFolder.remove = watched_put, watched_remove


def serve():
    # A kill loses no cached write, so the children only go through the motions of waiting for the disk.
    os.fsync = filesystems.libc.syncfs = lambda descriptor: 0
    for module in pkgutil.walk_packages(xentcli.__path__, "xentcli."):
        if not re.search(NOT_PRELOADED, module.name):
            import_module(module.name)
    for module in ("numpy.ma", "xentcli.backends.cpu._core"):
        import_module(module)
    for line in sys.stdin:
        request = json.loads(line)
        if "kill" in request:
            os.kill(request["kill"], signal.SIGKILL)
            print(os.waitpid(request["kill"], 0)[0], flush=True)
            continue
        for module in request.get("preload", ()):
            import_module(module)
        gc.freeze()
        if (pid := os.fork()) == 0:
            try:
                # Nothing outlives a test that hangs.
                signal.alarm(120)
                child(request)
            except BaseException:
                traceback.print_exc()
            os._exit(99)
        print(pid, flush=True)
        _, status = os.waitpid(pid, os.WUNTRACED)
        print(
            json.dumps("stopped" if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)), flush=True
        )


if __name__ == "__main__":
    serve()
