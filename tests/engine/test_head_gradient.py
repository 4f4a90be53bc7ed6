"""A large head's gradient is the same however it is summed, interrupted or stored."""

import shutil

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, large_head

BY_CLASSES = "the head's gradient"
TIGHT = "--threads 1 --memory LEAST"


def written(xent):
    return xent.contents("g.npy"), xent.contents("b.npy")


@pytest.fixture
def job(xent):
    """Its line without the output's name, and what it writes when nothing happens to it."""
    line = large_head(xent)
    assert xent(f"{line} g.npy --threads 2").summary["blocks"] == 3
    expected = written(xent)
    for name in ("g.npy", "b.npy"):
        (xent / name).unlink()
    return line, expected


def test_any_budget_and_any_other_output_give_the_same_bits(xent, job):
    line, expected = job
    for options in (TIGHT, "--threads 3 -o loss.zarr --write rank=rank.npy --backprop back.zarr"):
        assert xent(f"{line} g.npy --overwrite {options}").status == 0
        assert (written(xent), xent.scratch()) == (expected, [])
    assert xent(f"{line} g.zarr --overwrite --chunks 700,300").status == 0
    np.testing.assert_array_equal(zarr.open_array(xent / "g.zarr"), np.load(xent / "g.npy"))


@pytest.mark.parametrize("killed_in", ["rows", BY_CLASSES])
def test_it_resumes_in_either_pass_though_the_sums_were_in_memory(xent, job, killed_in):
    line, expected = job
    assert xent(f"{line} g.npy --threads 1", after_blocks=1, of_pass=[killed_in]).status == KILLED
    summary = xent(f"{line} g.npy --threads 2 --resume").summary
    assert summary["blocks_resumed"] == (1 if killed_in == "rows" else 3)
    assert (written(xent), xent.scratch()) == (expected, [])


def test_it_resumes_while_the_temperature_is_fitted(xent):
    line = f"{large_head(xent)} g.npy --fit-temperature --overwrite --threads 1"
    logits = np.load(xent / "h.npy") @ np.load(xent / "w.npy").T
    np.save(xent / "t.npy", (2 * logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1))
    expected = xent(line).summary["temperature"], written(xent)
    assert xent(line, after_blocks=1, of_pass=["fitting the temperature, pass 1"]).status == KILLED
    assert (xent(f"{line} --resume").summary["temperature"], written(xent)) == expected


def test_classes_are_written_again_if_the_staged_output_is_lost(xent, job):
    line, expected = job
    assert xent(f"{line} g.npy --threads 1", after_blocks=1, of_pass=[BY_CLASSES]).status == KILLED
    shutil.rmtree(xent / ".g.npy.xent")
    assert xent(f"{line} g.npy --threads 1 --resume").summary["blocks_resumed"] == 0
    assert written(xent) == expected


def test_a_lost_scratch_file_is_an_error(xent, job):
    line, _ = job
    assert xent(f"{line} g.npy --threads 1", after_blocks=1).status == KILLED
    next(xent.folder.glob(".*.xent/spare-*/rows-0-0-*")).unlink()
    xent(f"{line} g.npy --resume").refused("is missing or damaged", "without --resume")
    assert written(xent) == (None, None)


def test_scratch_files_on_an_object_store_serve_a_resumed_job_and_then_go(xent, job, s3):
    line, expected = job
    line = f"{line.replace('b.npy', f'{s3.url}/b.zarr')} {s3.url}/g.zarr --threads 1"
    assert xent(line, after_blocks=1).status == KILLED
    assert [key for key in s3.objects() if "xent-spare" in key]
    assert xent(f"{line} --resume").summary["blocks_resumed"] == 1
    assert not [key for key in s3.objects() if "xent" in key]
    for name in "gb":
        assert xent(f"merge {s3.url}/{name}.zarr -o {name}.npy").status == 0
    assert written(xent) == expected
