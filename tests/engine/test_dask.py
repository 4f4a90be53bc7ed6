"""Jobs on a real scheduler and worker processes, all on 127.0.0.1."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, facts, free_port, large_head, large_update
from engine.idle import Idle

import xentcli
from xentcli.engine.cluster import IN_FLIGHT_PER_THREAD, Cluster
from xentcli.engine.work import Ledger
from xentcli.errors import XentError

distributed = pytest.importorskip("distributed")

LOSS = "loss long.zarr ids.npy -o loss.npy --backprop grad.zarr --reduction mean --worst 4 --threads 4"
OUTPUTS = ("loss.npy", "grad.zarr")
IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Dask:
    def __init__(self, folder):
        self.folder, self.processes, port = folder, [], free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", str(port))

    def _start(self, role, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *LOCAL]
        tests = os.path.dirname(os.path.dirname(__file__))
        path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        self.processes.append(
            subprocess.Popen(command, cwd=self.folder, env=environment, stderr=subprocess.DEVNULL)
        )
        return self.processes[-1]

    def start_worker(self):
        return self._start("worker", self.address, "--nthreads", "1", "--no-nanny")

    def connect(self):
        return distributed.Client(self.address, timeout=120, set_as_default=False)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    cluster = Dask(tmp_path_factory.mktemp("dask"))
    try:
        cluster.workers = [cluster.start_worker(), cluster.start_worker()]
        with cluster.connect() as cluster.client:
            yield cluster
    finally:
        cluster.close()


@pytest.fixture
def dask(started, xent):
    started.workers = [w if w.poll() is None else started.start_worker() for w in started.workers]
    started.client.wait_for_workers(2, timeout=120)
    xent.preload = ["distributed"]
    started.option = f"--scheduler {started.address}"
    return started


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        (LOSS, OUTPUTS),
        ("update long.zarr long.npy --op lerp --scale 0.3 --in-place --threads 4", ["long.zarr"]),
        ("loss long.zarr ids.npy --head head.npy -o loss.npy --backprop grad.zarr --threads 4", OUTPUTS),
        ("compare x.zarr p.zarr --labels y.npy --worst 3 -o kl.npy --backend numpy", ["kl.npy"]),
        ("compare x.zarr p.zarr u.zarr --labels y.npy --per-file", []),
    ],
)
def test_same_bits_and_summary_as_a_local_job(xent, dask, line, outputs):
    expected = xent.unbroken(line, *outputs)
    ended = xent(f"{line} {dask.option}", at_step=-1)
    assert (facts(ended.summary), [xent.contents(name) for name in outputs]) == expected
    assert (ended.stderr, xent.scratch()) == ("", [])
    assert not [step for step in ended.steps if step[0] == "write" and not step[1].endswith("zarr.json")]


@pytest.mark.parametrize("classes", [2000, 1000])
def test_workers_sum_a_heads_gradient_to_the_same_bits(xent, dask, classes):
    line = f"{large_head(xent)} g.npy --classes {classes} --overwrite"
    np.save(xent / "t.npy", np.load(xent / "t.npy") % classes)
    written = []
    for option in ("", dask.option):
        assert xent(f"{line} {option}").status == 0
        written.append((xent.contents("g.npy"), xent.contents("b.npy")))
    assert written[0] == written[1]
    assert xent.scratch() == []


def test_a_fit_has_the_same_bits(xent, dask):
    line = "fit long.zarr ids.npy --max-passes 4 -o head.safetensors"
    expected = xent.unbroken(line, "head.safetensors")
    assert (facts(xent(f"{line} {dask.option}").summary), [xent.contents("head.safetensors")]) == expected


def test_workers_write_a_large_output_whole(xent, dask):
    line, expected = large_update(xent)
    assert xent(f"{line} {dask.option}").summary["blocks"] > 2
    np.testing.assert_array_equal(np.load(xent / "out.npy"), expected)


def test_the_client_is_killed_and_resumed(xent, dask):
    expected = xent.unbroken(LOSS, *OUTPUTS)
    assert xent(f"{LOSS} {dask.option}", after_blocks=1).status == KILLED
    summary = xent(f"{LOSS} {dask.option} --resume").summary
    assert summary["blocks_resumed"] >= 1
    assert (facts(summary), [xent.contents(name) for name in OUTPUTS]) == expected
    assert not xent.scratch()


def test_a_sparse_zipped_input_is_resumed_on_workers(xent, dask):
    logits = np.load(xent / "x.npy")
    logits[10:50] = 0
    zarr.create_array(xent / "s.zarr", data=logits, chunks=(16, 32))
    shutil.make_archive(xent / "s.zarr", "zip", xent / "s.zarr")
    line = (
        "loss s.zarr.zip y.npy --missing skip --reduction mean --backprop g.zarr --threads 4 --memory LEAST"
    )
    expected = facts(xent(line).summary), xent.contents("g.zarr")
    shutil.rmtree(xent / "g.zarr")
    assert xent(f"{line} {dask.option}", after_blocks=1).status == KILLED
    summary = xent(f"{line} {dask.option} --resume").summary
    assert (summary["ignored"], summary["blocks_resumed"] > 0) == (32, True)
    assert (facts(summary), xent.contents("g.zarr")) == expected


def test_bad_input_on_a_worker_is_the_same_message(xent, dask):
    np.load(xent / "ids.npy", mmap_mode="r+")[[700, 900]] = 32
    line = LOSS.replace("mean", "sum")
    ended = xent(f"{line} {dask.option}")
    ended.refused("ids.npy", "700")
    assert (ended.stderr, xent.scratch()) == (xent(line).stderr, [])


def test_workers_remember_no_chunk_from_an_earlier_job(xent, dask):
    logits = zarr.create_array(xent / "s.zarr", data=np.load(xent / "x.npy"), chunks=(100, 32))
    line = "loss s.zarr y.npy"
    for _ in range(2):
        assert facts(xent(f"{line} {dask.option}").summary) == facts(xent(line).summary)
        logits[:] = logits[:] * 2


@pytest.mark.parametrize(("name", "file"), [("x.npy", "x.npy"), ("x.zarr", "x.zarr/c/1/0")])
def test_a_worker_that_sees_another_array_is_refused(xent, dask, name, file):
    with closing(Cluster(dask.address, [str(xent / name)])) as cluster:
        (xent / file.replace("x", "p")).rename(xent / file)
        with pytest.raises(XentError, match="a worker finds another file"):
            cluster.run(Ledger(Idle(1)), 1, lambda: None)


def test_a_worker_of_another_version_is_refused(xent, dask, monkeypatch):
    monkeypatch.setattr("xentcli.engine.cluster.VERSION", 1)
    with pytest.raises(XentError, match="another version of xent"):
        xentcli.loss(xent / "x.npy", xent / "y.npy", scheduler=dask.address)


@pytest.mark.parametrize("pausing", [1, 2])
def test_workers_that_pause_for_memory_do_not_hang_the_job(dask, pausing):
    def set_status(name, dask_worker):
        # Or its monitor would find that memory is plentiful.
        dask_worker.memory_manager.memory_pause_fraction = False
        dask_worker.status = distributed.Status[name]

    def pause_once():
        if addresses:
            dask.client.run(set_status, "paused", workers=addresses)
            addresses.clear()

    addresses, work = list(dask.client.nthreads())[:pausing], Idle(10_000)
    ledger = Ledger(work)
    try:
        with closing(Cluster(dask.address, [])) as cluster:
            if pausing == 1:
                cluster.run(ledger, 1, pause_once)
                assert ledger.result == sum(range(work.blocks))
            else:
                cluster.patience = 1.5
                with pytest.raises(XentError, match="paused for memory"):
                    cluster.run(ledger, 1, pause_once)
    finally:
        dask.client.run(set_status, "running")


def test_tasks_in_flight_are_bounded(dask):
    work, held = Idle(10_000), []
    cluster, ledger = Cluster(dask.address, []), Ledger(work)
    try:
        cluster.run(ledger, 1, lambda: held.append(len(cluster.client.futures)))
    finally:
        cluster.close()
    assert ledger.result == sum(range(work.blocks))
    # Released futures are forgotten a moment later.
    assert 0 < max(held) <= 2 * 2 * IN_FLIGHT_PER_THREAD


def test_a_worker_is_killed_in_the_middle_of_a_job(xent, dask):
    def die_after_the_next_write():
        write = os.pwrite
        os.pwrite = lambda file, data, offset: (write(file, data[:9], offset), os.kill(os.getpid(), 9))

    expected = xent.unbroken(LOSS, *OUTPUTS)
    dask.client.run(die_after_the_next_write, workers=[next(iter(dask.client.nthreads()))])
    summary = xent(f"{LOSS} {dask.option}").summary
    assert (facts(summary), [xent.contents(name) for name in OUTPUTS]) == expected
    while all(worker.poll() is None for worker in dask.workers):
        assert len(dask.client.nthreads()) == 1
        time.sleep(0.01)


def test_no_scheduler(xent):
    xent.environment |= IMPATIENT
    xent.preload, address = ["distributed"], f"tcp://127.0.0.1:{free_port()}"
    xent(f"{LOSS} --scheduler {address}").refused(f"no Dask scheduler answers at {address}")
    assert not xent.scratch()


def test_no_workers_are_asked_for_and_then_given_up(xent, started):
    for worker in started.workers:
        worker.kill()
        worker.wait()
    xent.environment |= {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
    xent.preload = ["distributed"]
    with ThreadPoolExecutor(1) as pool:
        running, wanted = pool.submit(xent, f"{LOSS} --scheduler {started.address}"), 0
        # What an adaptive cluster asks, to learn how many workers it should start.
        while not (running.done() or wanted):
            time.sleep(0.05)
            wanted = started.client.sync(started.client.scheduler.adaptive_target)
    assert wanted > 0
    running.result().refused(started.address, "no workers", "--resume")
    assert xent.contents("loss.npy") is None
