"""A job is ended before each change that it makes to the file system, and at random moments."""

import random
import re
import signal
import time
from typing import NamedTuple

import pytest
from engine.harness import KILLED, SMALL, facts

NEVER = -1
STATUS = {"SIGKILL": KILLED, "SIGTERM": 143, "SIGINT": 130}
CONFIG = """
[defaults]
update = "u.zarr"
op = "add"
threads = 1

[[steps]]
command = "update"
params = "p.npy"
in-place = true

[[steps]]
command = "update"
params = "p.npy"
in-place = true

[[steps]]
command = "update"
params = "p.npy"
output = "out/q.npy"
"""


class Case(NamedTuple):
    line: str
    outputs: tuple[str, ...]
    without_exchange: bool = False


CASES = {
    "file": Case(f"softmax x.zarr -o new/out.npy {SMALL}", ("new/out.npy",)),
    "several": Case(
        f"loss x.zarr y.npy -o p.npy --backprop p.zarr --reduction mean --worst 3 --overwrite {SMALL}",
        ("p.npy", "p.zarr"),
    ),
    "in a new group": Case(f"softmax x.zarr -o g.zarr/a {SMALL}", ("g.zarr/a",)),
    "file in place": Case(f"update p.npy x.zarr --op add --in-place {SMALL}", ("p.npy",)),
    "folder in place": Case(f"update p.zarr x.zarr --op add --in-place {SMALL}", ("p.zarr",)),
    "no exchange": Case(f"update p.zarr x.zarr --op add --in-place {SMALL}", ("p.zarr",), True),
    "no output": Case(f"loss x.zarr y.npy --worst 3 {SMALL}", ()),
    "run": Case("run steps.toml", ("p.npy", "out/q.npy")),
}


class Trial:
    def __init__(self, xent, case):
        self.xent, self.case = xent, case
        self.reset()
        self.allowed = [self.outputs()]
        if case.line.startswith("run"):
            assert xent("update p.npy u.zarr --op add --in-place").status == 0
            self.allowed.append(self.outputs())
            self.reset()
        begun = time.monotonic()
        whole = self.run(at_step=NEVER)
        self.seconds, self.steps = time.monotonic() - begun, whole.steps
        self.summary, self.new, self.tree = facts(whole.summary), self.outputs(), self.everything()
        self.allowed += [self.new] + [[None]] * case.without_exchange
        assert not xent.scratch()
        self.resumed = set()

    def reset(self):
        is_run = self.case.line.startswith("run")
        self.xent.reset("p.npy u.zarr" if is_run else self.case.line)
        (self.xent / "steps.toml").write_text(CONFIG)

    def outputs(self):
        return [self.xent.contents(name) for name in self.case.outputs]

    def everything(self):
        return self.xent.contents("")

    def run(self, more="", **mishap):
        return self.xent(f"{self.case.line} {more}", without_exchange=self.case.without_exchange, **mishap)

    def survives(self, statuses, **mishap):
        self.reset()
        ended = self.run(**mishap)
        assert "Traceback" not in ended.stderr
        assert ended.status in statuses, (mishap, ended.stderr)
        for number, found in enumerate(self.outputs()):
            assert found in [state[number] for state in self.allowed], mishap
        # Only a job that has printed its summary and left nothing is finished.
        if not ended.has_summary or self.xent.scratch():
            summary = self.run("--resume").summary
            assert facts(summary) == self.summary, mishap
            self.resumed.add(sum(step["blocks_resumed"] for step in summary.get("steps", [summary])))
        assert self.everything() == self.tree, mishap
        assert not self.xent.scratch(), mishap
        return ended

    @property
    def last_write(self):
        return max(n for n, (kind, *_) in enumerate(self.steps) if kind == "write")

    def distinct_steps(self, first=0):
        """Of those that differ only in a block's number, the first and the last; and every rename."""
        alike = {}
        for number, step in enumerate(self.steps[first:], first):
            kind = number if step[0] == "rename" else re.sub(r"\d+", "", str(step))
            alike.setdefault(kind, []).append(number)
        return sorted({number for numbers in alike.values() for number in (numbers[0], numbers[-1])})


@pytest.mark.parametrize("case", CASES)
def test_kill_at_every_step(xent, case):
    trial = Trial(xent, CASES[case])
    # These differ from other cases only in how they publish.
    first = trial.last_write if case in ("file in place", "no exchange", "in a new group") else 0
    for step in trial.distinct_steps(first):
        # A kill before a sync leaves what a kill after it does.
        if trial.steps[step][0] not in ("fsync", "syncfs"):
            trial.survives([KILLED], at_step=step)
    assert len(trial.resumed) >= (2 if first else 3)


@pytest.mark.parametrize(
    ("case", "name"), [("several", "SIGTERM"), ("no exchange", "SIGINT"), ("run", "SIGTERM")]
)
def test_signal_at_every_step_of_publishing(xent, case, name):
    trial = Trial(xent, CASES[case])
    stopped = 0
    for step in trial.distinct_steps(trial.last_write):
        ended = trial.survives([STATUS[name], 0], at_step=step, signal=name)
        # A job that says that it was stopped must not look finished, and the reverse.
        assert (f"stopped by {name}" in ended.stderr) == (not ended.has_summary) == bool(ended.status)
        stopped += "--resume will" in ended.stderr
    assert stopped >= 5


def test_full_disk_at_every_step(xent):
    trial = Trial(xent, CASES["folder in place"])
    for step in trial.distinct_steps():
        if trial.steps[step][0] in ("create", "write", "fsync", "syncfs", "exchange"):
            ended = trial.survives([1], at_step=step, full_disk=True)
            ended.refused("p.zarr", "No space left on device; free some space")


@pytest.mark.parametrize("case", ["several", "folder in place", "run"])
def test_signals_at_random_moments(xent, case):
    trial, chance = Trial(xent, CASES[case]), random.Random(case)
    for name in [*STATUS] * 2:
        # Before its handlers are set, a process ends as the signal's default has it.
        statuses = [STATUS[name], 0, -getattr(signal, name)]
        trial.survives(statuses, after_seconds=chance.uniform(0, trial.seconds), signal=name)


@pytest.mark.parametrize("case", ["file", "several", "file in place"])
def test_nothing_is_relied_on_before_it_is_synced(xent, case):
    """What a power cut needs: data is flushed before a rename vouches for it, and renames are flushed."""
    unsynced, moved, vouched = set(), set(), 0
    first_record = True
    for kind, *paths in Trial(xent, CASES[case]).steps:
        if kind in ("write", "create") and not paths[0].endswith("xent-lock"):
            unsynced.add(paths[0])
        elif kind == "fsync":
            unsynced -= set(paths)
            moved -= set(paths)
        elif kind == "syncfs":
            unsynced, moved = set(), set()
        elif kind in ("rename", "exchange") and "/gone-" not in paths[1]:
            if first_record:
                # It vouches for nothing.
                first_record, unsynced = False, set()
                continue
            assert not unsynced, paths
            moved |= {paths[1].rpartition("/")[0]}
            vouched += 1
        elif kind in ("remove", "rmdir"):
            assert not moved, paths
    assert vouched >= 4
