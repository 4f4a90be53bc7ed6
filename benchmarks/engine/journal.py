"""What the journal costs: jobs with their checkpoints against the same jobs without, in alternation.

A disk's noise can exceed that cost, so the time spent in checkpoints is given too:
blocks go on meanwhile, so not all of it is lost. The last runs are long ones, and need 40 GB of disk.
"""

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness.arguments import argument_parser
from harness.files import empty, scratch_folder
from harness.processes import timed
from harness.tables import describe_machine, print_table

import xentcli
from xentcli.engine.journal_writer import JournalWriter

CLASSES, PART_ROWS = 1000, 16_384


def write_inputs(folder: Path, parts: int, rows: int) -> None:
    """Links to one file, so that a job lasts seconds and its input still fits in the page cache."""
    chance = np.random.default_rng(0)
    np.save(folder / "x_0.npy", chance.standard_normal((rows, CLASSES), np.float32))
    np.save(folder / "y_0.npy", chance.integers(CLASSES, size=rows))
    for part in range(1, parts):
        for name in "xy":
            (folder / f"{name}_{part}.npy").hardlink_to(folder / f"{name}_0.npy")


def jobs(inputs: Path, out: Path) -> dict[str, Any]:
    loss = partial(xentcli.loss, inputs / "x_*.npy", inputs / "y_*.npy")
    softmax = partial(xentcli.softmax, inputs / "x_*0.npy")
    return {
        "loss, no output": loss,
        "loss -o, --worst 10000": partial(loss, output=out / "loss.npy", worst=10_000),
        "softmax to .npy": partial(softmax, output=out / "p.npy"),
        "softmax to Zarr": partial(softmax, output=out / "p.zarr"),
    }


def main() -> None:
    arguments = argument_parser(__doc__, repeats=7).parse_args()
    print(describe_machine())
    checkpoint, spent, rows = JournalWriter.save, [], []

    def timed_checkpoint(writer: JournalWriter) -> None:
        before = time.monotonic()
        checkpoint(writer)
        spent.append(time.monotonic() - before)

    with scratch_folder() as inputs, scratch_folder() as out:
        write_inputs(inputs, *((20, 256) if arguments.small else (600, PART_ROWS)))
        for name, job in jobs(inputs, out).items():
            seconds: dict[bool, list[float]] = {True: [], False: []}
            spent.clear()
            for repeat in range(arguments.repeats):
                for journaled in (True, False) if repeat % 2 else (False, True):
                    JournalWriter.save = timed_checkpoint if journaled else lambda *_: None
                    empty(out)
                    seconds[journaled].append(timed(job)[0])
            with_it, without = (statistics.median(seconds[key]) for key in (True, False))
            cost, own = with_it / without - 1, sum(spent) / sum(seconds[True])
            times = (f"{without:.2f}", f"{with_it:.2f}", f"{len(spent) / arguments.repeats:.0f}")
            rows.append([name, *times, f"{cost:+.1%}", f"{own:.1%}"])
        JournalWriter.save = timed_checkpoint
        for suffix in ("npy", "zarr"):
            empty(out)
            spent.clear()
            whole, _ = timed(partial(xentcli.softmax, inputs / "x_*.npy", output=out / f"p.{suffix}"))
            own = sum(spent) / whole
            cells = ("", f"{whole:.2f}", str(len(spent)), "", f"{own:.1%}")
            rows.append([f"ten times the softmax, to .{suffix}", *cells])
    print_table(["Job", "without (s)", "with (s)", "checkpoints", "cost", "time in them"], rows)
