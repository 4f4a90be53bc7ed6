"""A job is a sequence of passes, which are journalled, resumed and shown alike."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from engine.harness import KILLED, assert_close, facts

import xentcli
from xentcli.backends.protocol import Totals
from xentcli.engine.job import Observer
from xentcli.engine.journal import Journal
from xentcli.engine.results import from_journal, to_journal
from xentcli.errors import XentError
from xentcli.ops.perform import perform
from xentcli.ops.table import parse_options

FIT = "loss long.zarr likely.npy --fit-temperature --backprop g.npy --reduction mean --threads 2"
THIRD = "fitting the temperature, pass 3"


class Listener(Observer):
    def __init__(self):
        self.passes = []

    def started(self, label, work, fraction):
        self.passes.append((label, fraction))


@pytest.fixture
def likely(xent):
    """Makes labels that were drawn at a temperature of 1/2."""

    def make():
        logits = np.load(xent / "long.npy")
        np.save(
            xent / "likely.npy", (2 * logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(1)
        )

    return make


def test_a_fit_that_is_killed_in_its_third_pass_resumes_there(xent, likely, monkeypatch):
    likely()
    expected, (gradient,) = xent.unbroken(FIT, "g.npy")
    likely()
    assert xent(FIT, after_blocks=1, of_pass=[THIRD]).status == KILLED
    monkeypatch.chdir(xent.folder)
    given = {"logits": "long.zarr", "labels": "likely.npy", "fit_temperature": True, "backprop": "g.npy"}
    listener = Listener()
    summary, _ = perform(parse_options("loss", given | {"reduction": "mean", "resume": True}), listener)
    (label, fraction), *later, last = listener.passes
    assert label == THIRD
    assert 0 < fraction < 1
    assert later == [(f"fitting the temperature, pass {n}", 0) for n in range(4, 4 + len(later))]
    assert last == ("", 0)
    assert (facts(summary), xent.contents("g.npy")) == (expected, gradient)


@pytest.mark.parametrize(
    ("line", "name", "block"),
    [
        ("loss long.npy ids.npy --per-class -o out.npy --backprop g.npy --threads 2", "rows", [32768, 1]),
        ("update long.npy long.zarr --op add -o out.npy --threads 2", "members", [8192, 16]),
    ],
)
def test_a_resumed_job_keeps_its_cut_whatever_the_planner_now_prefers(xent, line, name, block):
    expected, (output,) = xent.unbroken(line, "out.npy")
    assert xent(line, after_blocks=1, planner_bytes=4 * 16 * block[0]).status == KILLED
    assert xent.journal("out.npy")["passes"][name]["block_shapes"] == [block]
    summary = xent(f"{line} --resume").summary
    assert (summary["blocks_resumed"], summary["blocks"]) == (1, -(-81920 // block[0]))
    assert summary["blocks"] != expected["blocks"]
    assert_close(summary, expected)
    assert xent.contents("out.npy") == output


def test_a_result_comes_back_from_the_journal_as_it_was(tmp_path):
    arrays = [
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        np.array([np.nan, -np.inf]),
        np.zeros((0, 13), int),
    ]
    plain, journal = {"counts": Counter(a=2**60), "none": None, "totals": Totals(3)}, Journal(f"{tmp_path}/j")
    passes = {"first": to_journal(arrays[:1]), "last": to_journal(plain | {"arrays": arrays})}
    journal.write({"passes": passes})
    found = from_journal(journal.read()["passes"]["last"])
    assert ({key: found[key] for key in plain}, type(found["totals"])) == (plain, Totals)
    for array, original in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(array, original, strict=True)
        assert array.flags.writeable
    (tmp_path / "j").write_bytes((tmp_path / "j").read_bytes()[:-1])
    with pytest.raises(XentError, match="is damaged"):
        journal.read()


def test_no_two_named_tuples_share_the_name_that_the_journal_knows_them_by():
    source = "".join(file.read_text() for file in Path(xentcli.__file__).parent.rglob("*.py"))
    assert Counter(re.findall(r"class (\w+)\(NamedTuple", source)).most_common(1)[0][1] == 1


def test_with_a_head_progress_counts_rows(capsys):
    hidden, head = np.ones((3000, 64), np.float32), np.ones((20_000, 64), np.float32)
    xentcli.softmax(hidden, head=head, indices=True, backend="numpy", progress_every=0.01)
    assert " of 3,000 rows" in capsys.readouterr().err
