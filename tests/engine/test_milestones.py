"""A fit is a loop of passes, of which the journal keeps only the latest state."""

import numpy as np
import pytest
from engine.harness import KILLED, facts

SWEEP = "--l2 10,1 --validation-features p.npy --validation-labels y.npy"
FIT = f"fit x.zarr y.npy -o head.safetensors {SWEEP}"
JOURNAL = ".head.safetensors.xent-journal"


def journal_writes(xent, line):
    steps = xent(line, at_step=-1).steps
    xent.reset()
    return [number for number, step in enumerate(steps) if step[0] == "rename" and step[-1].endswith(JOURNAL)]


def test_a_killed_fit_goes_on_from_its_last_step_to_the_same_bits(xent):
    expected = xent.unbroken(FIT, "head.safetensors")
    writes, journalled = journal_writes(xent, FIT), []
    for step in (writes[2], writes[len(writes) // 4], writes[len(writes) * 3 // 4], writes[-1]):
        assert xent(FIT, at_step=step).status == KILLED
        assert xent.contents("head.safetensors") is None
        passes = xent.journal("head.safetensors")["passes"]
        # Two that check the rows, the milestone, and those of its round.
        assert len(passes) <= 5
        if "milestone" in passes:
            state = passes["milestone"]["result"]
            journalled.append(state["search"]["passes"] + sum(fit["passes"] for fit in state["fits"]))
            resumed = xent(f"{FIT} --resume --threads 1", at_step=-1)
            assert sum(s[-1].endswith(JOURNAL) and s[0] == "rename" for s in resumed.steps) < len(writes) - 3
        else:
            resumed = xent(f"{FIT} --resume")
        assert (facts(resumed.summary), [xent.contents("head.safetensors")]) == expected
        assert not xent.scratch()
        xent.reset()
    assert len(journalled) == 3
    assert 3 < journalled[0] < journalled[1] < journalled[2]


def test_a_fit_that_is_killed_within_a_pass_resumes_there(xent):
    line = "fit long.zarr ids.npy --max-passes 5 -o head.safetensors --threads 2"
    expected = xent.unbroken(line, "head.safetensors")
    assert xent(line, after_blocks=2, of_pass=["pass 2"]).status == KILLED
    assert xent.journal("head.safetensors")["passes"]["pass 2"]["done"] == 2
    assert (facts(xent(f"{line} --resume").summary), [xent.contents("head.safetensors")]) == expected


@pytest.mark.parametrize("name", ["x.npy", "y.npy"])
def test_a_refused_fit_leaves_nothing(xent, name):
    values = np.load(xent / name).astype(np.float32)
    values[70] = np.nan
    np.save(xent / name, values)
    xent("fit x.npy y.npy -o head.safetensors --plot fit.png").refused(name, "[70]")
    assert not xent.scratch()
    assert xent.contents("head.safetensors") is xent.contents("fit.png") is None
