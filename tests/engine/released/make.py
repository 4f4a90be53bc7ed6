"""Interrupts small jobs of a released xent, and archives what each leaves.

    CHECKOUT/.venv/bin/python tests/engine/released/make.py CHECKOUT format_1    # commit 49850ec
    CHECKOUT/.venv/bin/python tests/engine/released/make.py CHECKOUT format_2    # commit 2a2305d

CHECKOUT holds that commit, installed. Its own launcher kills the jobs, and its planner is left as
users have it. Archives that exist are kept. Each holds:

    job.json      the command line, the folder that it ran in, and the summary of an unbroken job
    interrupted/  that folder after the kill, with its files' times to the nanosecond
    bucket/       the objects in s3://released after the kill, if the job wrote there
    finished/     the outputs of the unbroken job
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import boto3
import numpy as np
import safetensors.numpy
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
    # Or before this change to an object, such as "put zarr.json".
    at_put: str | None = None


FILE_UPDATE = "update b.npy a.zarr --op lerp --scale 0.25 --in-place"
FOLDER_UPDATE = "update a.zarr b.npy --op add --in-place"
FORMAT_1 = {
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
S3_UPDATE = "update a.zarr b.npy --op add --memory 4MiB -o s3://released/out.zarr"
FORMAT_2 = FORMAT_1 | {
    "loss_with_figures": Job(
        "loss a.npy y.npy --per-class --calibration --top-k 3 --write confusion=confusion.npy",
        "confusion.npy",
    ),
    "loss_of_sequences": Job(
        "loss texts.npy tokens.npy --shift --write sequence_sum=sums.npy --write sequence_rows=rows.npy",
        "sums.npy rows.npy",
    ),
    "fit_temperature": Job(
        "loss a.npy likely.npy --fit-temperature -o loss.npy", "loss.npy", ("write", "/.loss.npy.xent/")
    ),
    "head": Job("loss a.npy y.npy --head head.npy -o loss.npy", "loss.npy"),
    "head_of_a_model": Job("loss a.npy y.npy --head granite -o loss.npy", "loss.npy"),
    "documents": Job("loss logits_*.npy labels_*.npy --shift -o loss.npy", "loss.npy"),
    "s3_working": Job(S3_UPDATE, "out.zarr"),
    "s3_sealed": Job(S3_UPDATE, "out.zarr", at_put="put zarr.json"),
}
# This model divides its logits by 8, which the release did not do.
GRANITE = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "logits_scaling": 8.0}
S3_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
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
    head = random.normal(size=(CLASSES, CLASSES)).astype(np.float32)
    arrays = {"a.npy": a, "b.npy": b, "y.npy": y, "head.npy": head, "likely.npy": (a + b).argmax(1)}
    arrays |= {"texts.npy": a.reshape(40, -1, CLASSES), "tokens.npy": y.reshape(40, -1)}
    for name, array in arrays.items():
        if re.search(rf"\b{name}", line):
            np.save(folder / name, array)
    if "logits_*" in line:
        for number, rows in enumerate(np.split(np.arange(ROWS), [5_000, 12_000, 30_000])):
            np.save(folder / f"logits_{number}.npy", a[rows])
            np.save(folder / f"labels_{number}.npy", y[rows])
    if "granite" in line:
        (folder / "granite").mkdir()
        sizes = {"hidden_size": CLASSES, "vocab_size": CLASSES, "tie_word_embeddings": False}
        (folder / "granite/config.json").write_text(json.dumps(GRANITE | sizes))
        safetensors.numpy.save_file({"lm_head.weight": head}, folder / "granite/model.safetensors")
    if "a.zarr" in line:
        zarr.create_array(folder / "a.zarr", data=a, chunks=(8192, CLASSES), compressors=None)


@contextmanager
def s3_server(checkout, scratch):
    command = [sys.executable, checkout / "tests/engine/s3_server.py", scratch / "requests"]
    os.environ.update(S3_SETTINGS)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            S3_SETTINGS["AWS_ENDPOINT_URL"] = endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
            yield boto3.resource("s3", endpoint_url=endpoint).create_bucket(Bucket="released")
        finally:
            process.kill()


def take_objects(bucket, folder):
    """Moves them all into the folder."""
    for entry in bucket.objects.all():
        (folder / entry.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / entry.key).write_bytes(entry.get()["Body"].read())
        entry.delete()


def run(checkout, folder, line, **mishap):
    """On fresh inputs. Returns the log's path, to which `.stdout` and `.steps` are added."""
    write_inputs(folder, line)
    log = tempfile.mkdtemp(dir=folder.parent) + "/log"
    request = {"arguments": [*line.split(), "--threads", "1", "--json"], "folder": str(folder), "log": log}
    request |= {"environment": {"XDG_STATE_HOME": str(folder / "state")} | S3_SETTINGS} | mishap
    command = [sys.executable, "-c", LAUNCH, json.dumps(request)]
    status = subprocess.run(command, cwd=checkout / "tests/engine").returncode
    assert status == (0 if mishap.get("at_step") == -1 else -9), Path(f"{log}.stderr").read_text()
    return log


def step_number(log, kind, part):
    steps = [json.loads(step) for step in Path(f"{log}.steps").read_text().splitlines()]
    return max(number for number, step in enumerate(steps) if step[0] == kind and part in step[-1])


def archive(checkout, scratch, bucket, path, job):
    folder = scratch / "work"

    def with_exact_time(entry):
        if entry.name.startswith("interrupted/"):
            nanoseconds = os.stat(folder / entry.name.removeprefix("interrupted/")).st_mtime_ns
            entry.pax_headers["mtime"] = f"{nanoseconds // 10**9}.{nanoseconds % 10**9:09}"
        return entry

    with tarfile.open(path, "w:xz") as tar:
        log = run(checkout, folder, job.line, at_step=-1)
        take_objects(bucket, folder)
        for output in job.outputs.split():
            tar.add(folder / output, f"finished/{output}")
        summary = json.loads(Path(f"{log}.stdout").read_text())
        facts = {"line": job.line, "folder": str(folder), "summary": summary}
        (scratch / "job.json").write_text(json.dumps(facts, indent=2))
        tar.add(scratch / "job.json", "job.json")
        mishap = {"at_step": step_number(log, *job.before)} if job.before else {"after_blocks": 1}
        run(checkout, folder, job.line, **({"at_put": job.at_put} if job.at_put else mishap))
        tar.add(folder, "interrupted", filter=with_exact_time)
        if "s3://" in job.line:
            take_objects(bucket, objects := Path(tempfile.mkdtemp(dir=scratch)))
            tar.add(objects, "bucket")


if __name__ == "__main__":
    checkout, kind = Path(sys.argv[1]).resolve(), sys.argv[2]
    with tempfile.TemporaryDirectory() as scratch, s3_server(checkout, Path(scratch)) as bucket:
        for name, job in {"format_1": FORMAT_1, "format_2": FORMAT_2}[kind].items():
            if not (path := Path(__file__).with_name(kind) / f"{name}.tar.xz").exists():
                archive(checkout, Path(scratch).resolve(), bucket, path, job)
