"""Interrupts small jobs of xent as it was at commit 49850ec, and archives what each leaves.

    CHECKOUT/.venv/bin/python tests/engine/released/make.py CHECKOUT

CHECKOUT holds that commit, installed. Its own launcher kills the jobs, and its planner is left as
users have it. Each archive holds:

    job.json      the command line, the folder that it ran in, and the summary of an unbroken job
    interrupted/  that folder after the kill, with its files' times to the nanosecond
    finished/     the outputs of the unbroken job
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr

# Enough for three blocks. The rows repeat, so that the archives are small.
ROWS, DISTINCT_ROWS, CLASSES = 40_000, 23, 16
LAUNCH = "import json, sys, launcher; launcher.child(json.loads(sys.argv[1]))"
CONFIG = """
[defaults]
threads = 1

[[steps]]
command = "update"
params = "b.npy"
update = "a.npy"
op = "add"
in-place = true

[[steps]]
name = "score"
command = "loss"
logits = "b.npy"
labels = "y.npy"
output = "loss.npy"

[[steps]]
command = "softmax"
logits = "b.npy"
output = "p.npy"
"""


class Job(NamedTuple):
    line: str
    outputs: str = ""
    # The kill comes before the last step of this kind whose path holds this text; otherwise after one block.
    before: tuple[str, str] | None = None


FILE_UPDATE = "update b.npy a.zarr --op lerp --scale 0.25 --in-place"
FOLDER_UPDATE = "update a.zarr b.npy --op add --in-place"
JOBS = {
    "loss": Job(
        "loss a.zarr y.npy -o loss.npy --backprop grad.zarr --reduction mean --worst 3", "loss.npy grad.zarr"
    ),
    "loss_without_output": Job("loss a.npy y.npy --label-smoothing 0.1"),
    "loss_publishing": Job(
        "loss a.npy y.npy -o loss.npy --backprop grad.npy", "loss.npy grad.npy", ("rename", "/grad.npy")
    ),
    "softmax": Job("softmax a.npy -o p.npy --temperature 2", "p.npy"),
    "compare": Job("compare a.zarr b.npy -o kl.npy --worst 2", "kl.npy"),
    "compare_with_labels": Job("compare a.npy b.npy --labels y.npy"),
    "update_working": Job(FOLDER_UPDATE, "a.zarr"),
    "update_before_the_swap": Job(FOLDER_UPDATE, "a.zarr", ("exchange", "/a.zarr")),
    "update_after_the_swap": Job(FOLDER_UPDATE, "a.zarr", ("rename", "")),
    "update_of_a_file_after_the_swap": Job(FILE_UPDATE, "b.npy", ("remove", "journal")),
    "run": Job("run steps.toml", "b.npy loss.npy p.npy", ("write", "/.loss.npy.xent/")),
}


def write_inputs(folder, line):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    random = np.random.default_rng(11)
    a, b = (
        np.resize(random.normal(size=(DISTINCT_ROWS, CLASSES)).astype(np.float32), (ROWS, CLASSES))
        for _ in "ab"
    )
    y = np.resize([-100, *random.integers(CLASSES, size=100)], ROWS)
    if line.startswith("run"):
        (folder / "steps.toml").write_text(line := CONFIG)
    for name, array in {"a.npy": a, "b.npy": b, "y.npy": y}.items():
        if name in line:
            np.save(folder / name, array)
    if "a.zarr" in line:
        zarr.create_array(folder / "a.zarr", data=a, chunks=(8192, CLASSES), compressors=None)


def run(checkout, folder, line, **mishap):
    """On fresh inputs. Returns the log's path, to which `.stdout` and `.steps` are added."""
    write_inputs(folder, line)
    log = tempfile.mkdtemp(dir=folder.parent) + "/log"
    request = {"arguments": [*line.split(), "--threads", "1", "--json"], "folder": str(folder), "log": log}
    request |= {"environment": {"XDG_STATE_HOME": str(folder / "state")}} | mishap
    command = [sys.executable, "-c", LAUNCH, json.dumps(request)]
    status = subprocess.run(command, cwd=checkout / "tests/engine").returncode
    assert status == (0 if mishap.get("at_step") == -1 else -9), Path(f"{log}.stderr").read_text()
    return log


def step_number(log, kind, part):
    steps = [json.loads(step) for step in Path(f"{log}.steps").read_text().splitlines()]
    return max(number for number, step in enumerate(steps) if step[0] == kind and part in step[-1])


def archive(checkout, scratch, name, job):
    folder = scratch / "work"

    def with_exact_time(entry):
        if entry.name.startswith("interrupted/"):
            nanoseconds = os.stat(folder / entry.name.removeprefix("interrupted/")).st_mtime_ns
            entry.pax_headers["mtime"] = f"{nanoseconds // 10**9}.{nanoseconds % 10**9:09}"
        return entry

    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as tar:
        log = run(checkout, folder, job.line, at_step=-1)
        for output in job.outputs.split():
            tar.add(folder / output, f"finished/{output}")
        summary = json.loads(Path(f"{log}.stdout").read_text())
        facts = {"line": job.line, "folder": str(folder), "summary": summary}
        (scratch / "job.json").write_text(json.dumps(facts, indent=2))
        tar.add(scratch / "job.json", "job.json")
        mishap = {"at_step": step_number(log, *job.before)} if job.before else {"after_blocks": 1}
        run(checkout, folder, job.line, **mishap)
        tar.add(folder, "interrupted", filter=with_exact_time)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in JOBS.items():
            archive(Path(sys.argv[1]).resolve(), Path(scratch).resolve(), name, job)
