"""Kill real jobs at seeded random moments, resume them, and compare with an unbroken run.

After every kill each output must be absent, old or whole. The last resume must give the unbroken
run's bytes and summary, and leave no scratch files.
"""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import zarr
from harness.arguments import argument_parser
from harness.files import scratch_folder
from harness.processes import XENT_COMMAND
from harness.tables import describe_machine, print_table

OPTIONS = "--json --overwrite --memory 2MiB --threads 2"
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
CONFIG = """
defaults = {update = "x.npy", op = "sub", scale = 0.5}
steps = [
    {command = "update", params = "p.npy", in-place = true},
    {command = "update", params = "p.npy", in-place = true},
    {command = "softmax", logits = "p.npy", output = "out.zarr"},
]
"""
JOBS = {
    "softmax to a file": ("softmax x.zarr -o out.npy", ["out.npy"]),
    "loss over two old outputs": ("loss x.npy y.npy -o p.npy --backprop p.zarr", ["p.npy", "p.zarr"]),
    "update a file in place": ("update p.npy x.npy --op sub --scale 0.5 --in-place", ["p.npy"]),
    "update Zarr in place": ("update p.zarr x.npy --op sub --scale 0.5 --in-place", ["p.zarr"]),
    "run of three steps": ("run steps.toml", ["p.npy", "out.zarr"]),
}
COLUMNS = ("SIGKILL", "SIGTERM", "SIGINT", "while publishing", "resumed with blocks done")


def write_inputs(folder: Path) -> None:
    chance = np.random.default_rng(0)
    for name in "xp":
        values = chance.standard_normal((2048, 500), np.float32)
        np.save(folder / f"{name}.npy", values)
        zarr.create_array(folder / f"{name}.zarr", data=values, chunks=(64, 500))
    np.save(folder / "y.npy", chance.integers(500, size=2048))
    (folder / "steps.toml").write_text(CONFIG)


def fingerprint(path: Path) -> str | None:
    if not path.exists():
        return None
    digest = hashlib.sha256()
    for file in (path, *sorted(path.rglob("*"))):
        digest.update(bytes(file.relative_to(path)) + (file.read_bytes() if file.is_file() else b""))
    return digest.hexdigest()


def stable(printed: str) -> list[dict[str, object]]:
    summary = json.loads(printed)
    return [step | {"seconds": 0, "blocks_resumed": 0} for step in summary.get("steps", [summary])]


class Job:
    def __init__(self, inputs: Path, line: str, outputs: list[str]) -> None:
        self.inputs, self.folder, self.line, self.outputs = inputs, inputs.with_name("work"), line, outputs
        self.reset()
        self.allowed = [self.state()]
        if line.startswith("run"):
            self.start(JOBS["update a file in place"][0]).communicate()
            self.allowed.append(self.state())
            self.reset()
        process = self.start(line)
        begun = self.wait_for_lock(process)
        self.summary = stable(process.communicate()[0])
        self.seconds, self.final = time.monotonic() - begun, fingerprint(self.folder)
        self.allowed.append(self.state())

    def reset(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.inputs, self.folder)

    def state(self) -> list[str | None]:
        return [fingerprint(self.folder / name) for name in self.outputs]

    def scratch(self) -> list[Path]:
        return list(self.folder.glob(".*"))

    def start(self, line: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*XENT_COMMAND, *line.split(), *OPTIONS.split()],
            cwd=self.folder,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait_for_lock(self, process: subprocess.Popen[str]) -> float:
        """Until the job first touches the folder: a kill during its imports would prove nothing."""
        before = self.folder.stat().st_mtime_ns
        while process.poll() is None and self.folder.stat().st_mtime_ns == before:
            time.sleep(0.001)
        return time.monotonic()

    def trial(self, chance: random.Random, counts: Counter[str]) -> None:
        """Resumed jobs are killed too, until one gets through."""
        self.reset()
        line = self.line
        while True:
            process, number = self.start(line), chance.choice(SIGNALS)
            self.wait_for_lock(process)
            time.sleep(chance.uniform(0, 1.2 * self.seconds))
            process.send_signal(number)
            printed, errors = process.communicate()
            require(process.returncode in (0, -signal.SIGKILL, 128 + number), f"{line}: {errors}")
            require("Traceback" not in errors, errors)
            for name, found, *allowed in zip(self.outputs, self.state(), *self.allowed, strict=True):
                require(found in allowed, f"{line}: {name} is neither old nor whole")
            if printed and "error" not in json.loads(printed) and not self.scratch():
                break
            counts[number.name] += 1
            counts["while publishing"] += any(
                b'"marks"' in j.read_bytes() for j in self.folder.glob(".*journal")
            )
            line = f"{self.line} --resume"
        summary = json.loads(printed)
        counts["resumed with blocks done"] += any(
            s["blocks_resumed"] for s in summary.get("steps", [summary])
        )
        require(stable(printed) == self.summary, f"{line}: the summary differs")
        require(fingerprint(self.folder) == self.final, f"{line}: the files differ")


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(failure)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--kills", type=int, default=250, help="at least this many in all (default: 250)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    each, rows = 1 if arguments.small else -(-arguments.kills // len(JOBS)), []
    chance, total = random.Random(arguments.seed), Counter[str]()
    print(describe_machine())
    with scratch_folder() as folder:
        (inputs := folder / "inputs").mkdir()
        write_inputs(inputs)
        for name, (line, outputs) in JOBS.items():
            job, counts = Job(inputs, line, outputs), Counter[str]()
            while sum(counts[number.name] for number in set(SIGNALS)) < each:
                job.trial(chance, counts)
            rows.append([name, *(counts[column] for column in COLUMNS)])
            total += counts
    print_table(["Job", *COLUMNS], [*rows, ["all", *(total[column] for column in COLUMNS)]])
    print("\nEvery output was absent, old or whole, and every resumed job gave the unbroken run's result.")
