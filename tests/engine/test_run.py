"""`xent run --resume`: which steps it skips, and what it refuses."""

import numpy as np
import pytest
from engine.harness import KILLED, touch

CONFIG = """
[[steps]]
command = "update"
params = "p.npy"
update = "u.zarr"
op = "add"
in-place = true

[[steps]]
command = "loss"
logits = "long.zarr"
labels = "ids.npy"
output = "out/loss.npy"
threads = 2

[[steps]]
command = "softmax"
logits = "later.npy"
output = "out/later.npy"
"""


@pytest.fixture
def applied(xent):
    """Writes the config, and gives the number of times that its update has been applied."""
    (xent / "c.toml").write_text(CONFIG)
    np.save(xent / "later.npy", [1.0, 2.0])
    params, update = np.load(xent / "p.npy"), np.load(xent / "u.npy")
    return lambda: round(float((np.load(xent / "p.npy") - params).sum() / update.sum()))


def rewrite(xent, old, new):
    (xent / "c.toml").write_text(CONFIG.replace(old, new))


def test_a_failed_run_goes_on_once_its_input_is_there(xent, applied):
    (xent / "later.npy").rename(xent / "aside.npy")
    xent("run c.toml").refused("step 3", "later.npy", "--resume will skip")
    (xent / "aside.npy").rename(xent / "later.npy")
    steps = xent("run c.toml --resume").summary["steps"]
    assert [step["blocks_resumed"] == step["blocks"] for step in steps] == [True, True, False]
    assert (applied(), xent.scratch()) == (1, [])


def test_without_resume_an_applied_update_is_refused_until_the_journal_is_removed(xent, applied):
    assert xent("run c.toml", after_blocks=1).status == KILLED
    ended = xent("run c.toml")
    ended.refused("--resume", "to start afresh")
    assert applied() == 1
    (xent / ended.stderr.split()[-1]).unlink()
    assert xent("run c.toml").status == 0
    assert (applied(), xent.scratch()) == (2, [])


def test_so_is_one_that_was_killed_before_the_run_could_note_it(xent, applied):
    config = '[[steps]]\ncommand = "softmax"\nlogits = "p.npy"\noutput = "q.npy"\n' + CONFIG
    (xent / "c.toml").write_text(config)
    steps = xent("run c.toml", at_step=-1).steps
    swap = next(n for n, step in enumerate(steps) if step[0] == "rename" and step[-1].endswith("/p.npy"))
    xent.reset()
    (xent / "c.toml").write_text(config)
    assert xent("run c.toml", at_step=swap + 1).status == KILLED
    xent("run c.toml --overwrite").refused("--resume", "to start afresh")
    assert applied() == 1


def test_changes_to_a_finished_step_are_refused(xent, applied):
    assert xent("run c.toml", after_blocks=1).status == KILLED
    rewrite(xent, '"add"', '"sub"')
    xent("run c.toml --resume").refused("--op of step 1 has changed")
    rewrite(xent, "", "")
    touch(xent / "u.zarr/c/0/0")
    xent("run c.toml --resume").refused("u.zarr has changed")
    assert applied() == 1


def test_a_changed_step_can_start_again_alone(xent, applied):
    assert xent("run c.toml", after_blocks=1).status == KILLED
    rewrite(xent, "threads = 2", "temperature = 2")
    ended = xent("run c.toml --resume")
    ended.refused("step 2", "--temperature", "this step alone")
    (xent / ended.stderr.split()[-1]).unlink()
    assert xent("run c.toml --resume").status == 0
    assert (applied(), xent.scratch()) == (1, [])


def test_moved_outputs_do_not_hide_an_applied_update(xent, applied):
    first = '[[steps]]\ncommand = "softmax"\nlogits = "u.zarr"\noutput = "${DAY}/x.npy"\n'
    (xent / "c.toml").write_text(first + CONFIG)
    xent.environment["DAY"] = "monday"
    assert xent("run c.toml", after_blocks=1).status == KILLED
    xent.environment["DAY"] = "tuesday"
    xent("run c.toml --resume").refused("--output of step 1 has changed")
    assert applied() == 1


def test_a_second_run_is_refused(xent, applied):
    first = xent("run c.toml", after_blocks=1, signal="SIGSTOP")
    try:
        xent("run c.toml").refused("c.toml is being run by another job")
    finally:
        xent.kill(first)
    assert xent("run c.toml --resume").summary["steps"][1]["blocks_resumed"] == 1
    assert applied() == 1


def test_a_threshold_stops_the_run_again(xent, applied):
    rewrite(xent, "threads = 2", 'fail-if = "loss_mean>0"')
    assert [xent("run c.toml --resume").status for _ in range(2)] == [3, 3]
    assert (applied(), xent.contents("out/later.npy")) == (1, None)
