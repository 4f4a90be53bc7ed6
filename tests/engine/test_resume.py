"""What `--resume` continues, and what it refuses."""

import fcntl
import os
import re
import shutil

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, SMALL, facts, large_update, step_of, touch

LOSS = "loss long.zarr ids.npy -o loss.npy --backprop grad.zarr --reduction mean --worst 4"
OUTPUTS = ("loss.npy", "grad.zarr")
BUDGET = "--threads 2"
SOFTMAX = f"softmax long.zarr -o out.npy {BUDGET}"
UPDATE = f"update p.npy x.zarr --op add --in-place {SMALL}"
JOURNAL = ".out.npy.xent-journal"


def interrupt(xent, line, blocks=3):
    assert xent(line, after_blocks=blocks).status == KILLED


@pytest.mark.parametrize("budget", ["--memory 16MiB --threads 1", "--memory 1GiB --threads 5"])
def test_another_budget_gives_the_same_bits_and_summary(xent, budget):
    summary, outputs = xent.unbroken(f"{LOSS} {BUDGET}", *OUTPUTS)
    interrupt(xent, f"{LOSS} {BUDGET}", 1)
    resumed = xent(f"{LOSS} {budget} --resume").summary
    assert resumed["blocks_resumed"] == 1
    assert (facts(resumed), [xent.contents(name) for name in OUTPUTS]) == (summary, outputs)


def test_a_job_with_a_head_resumes_unless_the_head_has_changed(xent):
    line = f"{LOSS} --head head.npy --reduction sum"
    summary, outputs = xent.unbroken(f"{line} {BUDGET}", *OUTPUTS)
    interrupt(xent, f"{line} {BUDGET}", 1)
    resumed = xent(f"{line} --memory 64MiB --threads 1 --resume").summary
    assert resumed["blocks_resumed"] == 1
    assert (facts(resumed), [xent.contents(name) for name in OUTPUTS]) == (summary, outputs)
    interrupt(xent, f"{line} --overwrite", 1)
    touch(xent / "head.npy")
    xent(f"{line} --overwrite --resume").refused("head.npy")


def test_candidates_files_and_unfinished_sequences_are_in_the_journal(xent):
    values = np.load(xent / "long.npy").reshape(10, -1, 16)
    for name, logits in {"a": values, "b": values.round(), "c": values / 2}.items():
        zarr.create_array(xent / f"{name}.zarr", data=logits, chunks=(10, 1024, 16), compressors=None)
    line = f"compare a.zarr b.zarr c.zarr --per-file --worst 2 {BUDGET}"
    summary = facts(xent(line).summary)
    interrupt(xent, line, 1)
    resumed = xent(f"{line} --resume").summary
    assert (facts(resumed), resumed["blocks_resumed"], resumed["stderr_unit"]) == (summary, 1, "sequence")


def test_finished_blocks_are_not_run_again(xent):
    line = f"compare long.zarr long.npy --labels ids.npy --temperature 2 --worst 2 -o kl.npy {BUDGET}"
    summary, _ = xent.unbroken(line)
    interrupt(xent, line, 1)
    (staged,) = (xent / ".kl.npy.xent").iterdir()
    np.load(staged, mmap_mode="r+")[0] = 7
    assert facts(xent(f"{line} --resume").summary) == summary
    assert np.load(xent / "kl.npy")[0] == 7


def test_finished_blocks_of_a_large_output_are_whole(xent):
    line, expected = large_update(xent)
    interrupt(xent, line)
    assert xent(f"{line} --resume").summary["blocks_resumed"] == 3
    np.testing.assert_array_equal(np.load(xent / "out.npy"), expected)


def test_too_little_memory_names_what_is_needed(xent):
    interrupt(xent, SOFTMAX)
    ended = xent(f"{SOFTMAX} --resume --memory 40KiB")
    ended.refused("--memory is too small")
    needed = re.search(r"use (--memory \w+)", ended.stderr)[1]
    assert xent(f"{SOFTMAX} --resume {needed}").summary["blocks_resumed"] == 3


@pytest.mark.parametrize("option", ["--temperature 2", "--dtype float16", "--log", "--backend numpy"])
def test_a_changed_option_is_refused_and_nothing_lost(xent, option):
    interrupt(xent, SOFTMAX)
    xent(f"{SOFTMAX} --resume {option}").refused("cannot resume", option.split()[0])
    assert xent(f"{SOFTMAX} --resume").summary["blocks_resumed"] == 3


@pytest.mark.parametrize("line", [LOSS, "loss long.zarr ids.npy"])
@pytest.mark.parametrize("file", ["ids.npy", "long.zarr/c/9/0"])
def test_a_changed_input_is_refused(xent, line, file):
    interrupt(xent, f"{line} {BUDGET}", 1)
    touch(xent / file)
    xent(f"{line} {BUDGET} --resume").refused("cannot resume", f"{file.split('/')[0]} has changed")
    assert xent(f"{line} {BUDGET}").summary["blocks_resumed"] == 0
    assert not xent.scratch()


def test_lost_scratch_files_start_it_again(xent):
    _, outputs = xent.unbroken(f"{LOSS} {BUDGET}", *OUTPUTS)
    interrupt(xent, f"{LOSS} {BUDGET}", 1)
    shutil.rmtree(xent / ".grad.zarr.xent")
    assert xent(f"{LOSS} {BUDGET} --resume").summary["blocks_resumed"] == 0
    assert [xent.contents(name) for name in OUTPUTS] == outputs


def test_a_group_of_another_format_starts_it_again(xent):
    line = f"softmax long.zarr -o group/out.zarr {BUDGET}"
    interrupt(xent, line)
    zarr.open_group(xent / "group", mode="a", zarr_format=2)
    assert xent(f"{line} --resume").summary["blocks_resumed"] == 0
    np.testing.assert_allclose(zarr.open_array(xent / "group/out.zarr")[:].sum(axis=1), 1, rtol=1e-5)


def test_after_a_finished_job_it_is_a_new_one(xent):
    params, update = np.load(xent / "p.npy"), np.load(xent / "x.npy")
    for _ in range(2):
        assert xent(f"{UPDATE} --resume").summary["blocks_resumed"] == 0
    np.testing.assert_array_equal(np.load(xent / "p.npy"), params + update + update)


def test_an_applied_update_is_not_repeated_even_without_resume(xent):
    _, once = xent.unbroken(UPDATE, "p.npy")
    assert xent(UPDATE, at_step=step_of(xent, UPDATE, "remove", "journal")).status == KILLED
    assert "already applied" in xent(UPDATE).summary["warnings"][0]
    assert [xent.contents("p.npy")] == once


def test_restored_params_are_not_taken_for_updated_ones(xent):
    _, once = xent.unbroken(UPDATE, "p.npy")
    old = xent.contents("p.npy")
    assert xent(UPDATE, at_step=step_of(xent, UPDATE, "remove", "journal")).status == KILLED
    (xent / "p.npy").write_bytes(old)
    touch(xent / "p.npy")
    for line in (f"{UPDATE} --resume", UPDATE):
        xent(line).refused("p.npy has changed", ".p.npy.xent-journal only if they lack the update")
    os.remove(xent / ".p.npy.xent-journal")
    assert xent(UPDATE).summary["warnings"] == []
    assert [xent.contents("p.npy")] == once


def test_no_new_start_is_advised_for_an_applied_update(xent):
    assert xent(UPDATE, at_step=step_of(xent, UPDATE, "remove", "journal")).status == KILLED
    touch(xent / "x.zarr/c/0/0")
    xent(f"{UPDATE} --resume").refused("x.zarr has changed", "has updated", "p.npy already")


def test_an_update_whose_summary_cannot_be_printed_is_not_repeated(xent):
    _, once = xent.unbroken(UPDATE, "p.npy")
    xent(UPDATE, stdout="/dev/full").refused("--resume")
    assert xent(f"{UPDATE} --resume").status == 0
    assert [xent.contents("p.npy")] == once


def test_read_only_params_resume_after_their_permissions_were_copied(xent):
    _, once = xent.unbroken(UPDATE, "p.npy")
    (xent / "p.npy").chmod(0o440)
    step = step_of(xent, UPDATE, "chmod", "") + 1
    (xent / "p.npy").chmod(0o440)
    assert xent(UPDATE, at_step=step, unprivileged=True).status == KILLED
    summary = xent(f"{UPDATE} --resume", unprivileged=True).summary
    assert 0 < summary["blocks_resumed"] < summary["blocks"]
    assert ([xent.contents("p.npy")], (xent / "p.npy").stat().st_mode & 0o777) == (once, 0o440)


@pytest.mark.parametrize("output", ["long.npy", "out.zarr"])
def test_a_limit_on_file_size(xent, output):
    line = f"softmax long.zarr -o {output} --overwrite {BUDGET}"
    old, (_, new) = xent.contents(output), xent.unbroken(line, output)
    xent(line, file_size=8000).refused(f"{output}: File too large", f".{output}.xent", "--resume will")
    assert xent.contents(output) == old
    assert xent(f"{line} --resume").status == 0
    assert [xent.contents(output)] == new
    assert not xent.scratch()


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_among_threads(xent, name, status):
    _, outputs = xent.unbroken(SOFTMAX, "out.npy")
    xent(SOFTMAX, after_blocks=3, signal=name).refused(name, ".out.npy.xent", "--resume will", status=status)
    assert xent(f"{SOFTMAX} --resume").summary["blocks_resumed"] >= 3
    assert [xent.contents("out.npy")] == outputs


def test_bad_input_late_in_a_job_leaves_nothing(xent):
    np.load(xent / "ids.npy", mmap_mode="r+")[-1] = 32
    before = sorted(os.listdir(xent.folder))
    ended = xent(f"loss long.zarr ids.npy -o a/b/loss.npy --backprop c.zarr/grad {BUDGET}", at_step=-1)
    ended.refused("ids.npy", "81919")
    assert "--resume" not in ended.stderr
    assert sorted(os.listdir(xent.folder)) == before


def test_a_second_writer_is_refused(xent):
    first = xent(SOFTMAX, after_blocks=3, signal="SIGSTOP")
    try:
        for more in ("", "--overwrite", "--resume"):
            xent(f"{SOFTMAX} {more}").refused("out.npy is being written by another job")
    finally:
        xent.kill(first)
    assert xent(f"{SOFTMAX} --resume").summary["blocks_resumed"] == 3


def test_an_ending_job_holds_its_journal_once_its_lock_is_gone(xent):
    """Or the next job would read it, and take its own update for applied."""
    first = xent(UPDATE, at_step=step_of(xent, UPDATE, "remove", "journal"), signal="SIGSTOP")
    try:
        assert xent.scratch() == [".p.npy.xent-journal"]
        with (xent / ".p.npy.xent-journal").open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        xent.kill(first)


@pytest.mark.parametrize("reader", ["info g.zarr/a", "info g.zarr", "softmax g.zarr/* -o out.npy"])
def test_any_reader_restores_a_displaced_folder(xent, reader):
    line = "update g.zarr/a u.npy --op add --in-place"

    def make_group():
        xent.reset()
        for name in "ab":
            assert xent(f"update p.npy p.npy --op assign -o g.zarr/{name}").status == 0

    make_group()
    old, expected = xent.contents("g.zarr/a"), facts(xent(reader).summary)
    step = step_of(xent, line, "rename", "displaced", without_exchange=True) + 1
    make_group()
    assert xent(line, at_step=step, without_exchange=True).status == KILLED
    assert xent.contents("g.zarr/a") is None
    assert facts(xent(reader).summary) == expected
    assert xent.contents("g.zarr/a") == old


@pytest.mark.parametrize(("text", "cause"), [('{"format": 99}', "another version"), ('{"form', "damaged")])
def test_a_journal_that_cannot_be_used(xent, text, cause):
    (xent / JOURNAL).write_text(text)
    xent(f"{SOFTMAX} --resume").refused(JOURNAL, cause)
    assert xent(SOFTMAX).status == 0
    assert not xent.scratch()


def test_the_last_axis_is_another_job_than_the_axis_that_the_file_names(xent):
    values = np.load(xent / "long.npy").reshape(-1, 4, 16)
    zarr.create_array(
        xent / "named.zarr", data=values, chunks=(2048, 4, 16), dimension_names=["n", "class", "x"]
    )
    interrupt(xent, line := f"softmax named.zarr -o out.npy {BUDGET}", 1)
    xent(f"{line} --axis -1 --resume").refused("cannot resume", "--axis")
    assert xent(f"{line} --axis 1 --resume").summary["blocks_resumed"] == 1


def test_a_job_with_no_output_leaves_the_journal_of_other_options_alone(xent):
    interrupt(xent, line := f"loss long.zarr ids.npy {BUDGET}", 1)
    assert xent(f"{line} --missing fill --resume").summary["blocks_resumed"] == 0
    assert xent(f"{line} --resume").summary["blocks_resumed"] == 1
