"""Running xent through the launcher, and looking at what it leaves."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import zarr

from xentcli.engine.journal import Journal
from xentcli.stores.io.writing import LEAST_DIRECT_TENSOR

KILLED = -9
# LEAST becomes the memory that xent says it needs. That cuts the small inputs into three blocks.
SMALL = "--threads 1 --memory LEAST"
# Several blocks at any memory, so that threads can share them.
LONG_SHAPE, LONG_CHUNKS = (81920, 16), (8192, 16)
VARYING = ("seconds", "blocks_resumed")


class Ended(NamedTuple):
    pid: int
    status: int | str
    stdout: str
    stderr: str
    steps: list[list[str]]

    @property
    def summary(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def has_summary(self):
        return bool(self.stdout) and "error" not in json.loads(self.stdout)

    def refused(self, *phrases, status=1):
        assert self.status == status, self.stderr
        assert len(self.stderr.splitlines()) == 1, self.stderr
        assert all(phrase in self.stderr for phrase in phrases), self.stderr


class Launcher:
    def __init__(self, logs):
        script = Path(__file__).with_name("launcher.py")
        self.process = subprocess.Popen(
            [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.logs, self.count, self.least_memory = logs, 0, {}

    def close(self):
        self.process.communicate()

    def kill(self, pid):
        print(json.dumps({"kill": pid}), file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def run(self, line, folder, environment, **mishap):
        self.count += 1
        log = self.logs / str(self.count)
        request = {"arguments": [*line.split(), "--json"], "environment": environment, "log": str(log)}
        print(json.dumps(request | {"folder": str(folder)} | mishap), file=self.process.stdin, flush=True)
        pid, status = (json.loads(self.process.stdout.readline()) for _ in range(2))
        files = (log.with_suffix(suffix) for suffix in (".stdout", ".stderr", ".steps"))
        stdout, stderr, steps = (file.read_text() if file.exists() else "" for file in files)
        return Ended(pid, status, stdout, stderr, [json.loads(step) for step in steps.splitlines()])


class Workplace:
    """A folder of inputs, in which xent runs. The user's state folder is in it too."""

    def __init__(self, launchers, inputs, folder):
        self.launchers, self.inputs, self.folder = launchers, inputs, folder
        self.environment, self.preload = {"XDG_STATE_HOME": str(folder / "state")}, []
        self.reset()

    @property
    def launcher(self):
        return self.launchers[bool(self.preload)]

    def __truediv__(self, name):
        return self.folder / name

    def __call__(self, line, **mishap):
        if "LEAST" in line:
            job, known = line.partition("LEAST")[0], self.launcher.least_memory
            if job not in known:
                known[job] = re.search(r"use --memory (\w+)", self(f"{job} 1KiB --dry-run").stderr)[1]
            line = line.replace("LEAST", known[job])
        return self.launcher.run(line, self.folder, self.environment, preload=self.preload, **mishap)

    def kill(self, stopped):
        """Ends a job that was left stopped, and waits until its locks are free."""
        assert stopped.status == "stopped", stopped.stderr
        self.launcher.kill(stopped.pid)

    def reset(self, only=""):
        """`only` mentions the inputs that are needed, since copying the others takes time."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for path in self.inputs:
            if not only or path.name in only.replace("/", " ").split():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, self / path.name)

    def contents(self, name):
        """All the bytes of a file or folder; None if it is absent."""
        path = self / name
        if not path.is_dir():
            return path.read_bytes() if path.exists() else None
        return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}

    def journal(self, output):
        return Journal.of_output(str(self / output)).read()

    def scratch(self):
        hidden = [path for path in self.folder.rglob(".*") if not path.name.startswith(".z")]
        return [str(path.relative_to(self.folder)) for path in (*hidden, *self.folder.glob("state/*/*"))]

    def unbroken(self, line, *outputs):
        """The summary and outputs of a job that nothing happens to."""
        summary, contents = facts(self(line).summary), [self.contents(name) for name in outputs]
        self.reset()
        return summary, contents


def facts(summary):
    if "steps" in summary:
        return [facts(step) for step in summary["steps"]]
    return {key: value for key, value in summary.items() if key not in VARYING}


def assert_close(summary, expected):
    """Under another plan, totals are added in another order."""
    for key in expected.keys() - {"blocks", "outputs", *VARYING}:
        exact = not isinstance(expected[key], float)
        assert summary[key] == (expected[key] if exact else pytest.approx(expected[key], rel=1e-12)), key


def write_inputs(folder):
    random = np.random.default_rng(5)
    logits = random.normal(size=(96, 32)).astype(np.float32)
    arrays = {"x": logits, "y": random.integers(32, size=96), "p": logits[::-1].copy(), "u": logits**2}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    for name in "xp":
        zarr.create_array(folder / f"{name}.zarr", data=arrays[name], chunks=(32, 32), compressors=None)
    zarr.create_array(folder / "u.zarr", data=arrays["u"], chunks=(96, 32), compressors=None)
    wide = random.normal(size=LONG_SHAPE).astype(np.float32)
    zarr.create_array(folder / "long.zarr", data=wide, chunks=LONG_CHUNKS, compressors=None)
    np.save(folder / "long.npy", wide)
    np.save(folder / "ids.npy", random.integers(LONG_SHAPE[1], size=LONG_SHAPE[0]))
    np.save(folder / "head.npy", wide[:40])


def large_update(xent):
    """A job whose output bypasses the page cache, in blocks that end inside pages; and its right result."""
    values = np.random.default_rng(6).normal(size=(LEAST_DIRECT_TENSOR // 4000 + 1, 1001)).astype(np.float32)
    np.save(xent / "large.npy", values)
    return "update large.npy large.npy --op add -o out.npy --threads 2", 2 * values


def large_head(xent):
    """A job of three runs of rows, whose head has three tiles and is too large to travel in a result."""
    random = np.random.default_rng(7)
    np.save(xent / "h.npy", random.standard_normal((1100, 530), np.float32))
    np.save(xent / "w.npy", random.standard_normal((2000, 530), np.float32) / 8)
    np.save(xent / "t.npy", random.integers(2000, size=1100))
    return "loss h.npy t.npy --head w.npy --reduction mean --head-bias-backprop b.npy --head-backprop"


def step_of(xent, line, kind, ending, **mishap):
    """The number of the last such step of an unbroken job."""
    steps = xent(line, at_step=-1, **mishap).steps
    xent.reset()
    return max(n for n, step in enumerate(steps) if step[0] == kind and step[-1].endswith(ending))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def touch(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
