"""Plans that would be right but ruinously slow."""

import numpy as np
import zarr
from numpy.lib.format import open_memmap

import xentcli


def sparse_file(path, shape):
    open_memmap(path, "w+", np.float32, shape)
    return path


def test_many_threads_on_a_small_budget_still_get_real_blocks(tmp_path):
    params = sparse_file(tmp_path / "params.npy", (10**7,))
    options = {"memory": "32MiB", "threads": 64, "dry_run": True}
    assert xentcli.update(params, params, op="add", output=tmp_path / "new.npy", **options).blocks < 200


def test_a_per_row_output_leaves_blocks_for_every_thread(tmp_path):
    logits = sparse_file(tmp_path / "logits.npy", (1000, 50257))
    options = {"output": tmp_path / "loss.npy", "threads": 2, "dry_run": True}
    assert xentcli.loss(logits, np.zeros(1000, int), **options).blocks >= 3


def test_blocks_follow_the_chunks_of_a_second_input(tmp_path):
    reference = sparse_file(tmp_path / "reference.npy", (1600, 4000))
    zarr.create_array(tmp_path / "candidate.zarr", shape=(1600, 4000), dtype="f4", chunks=(1600, 500))
    options = {"memory": "32MiB", "threads": 8, "dry_run": True}
    assert xentcli.compare(reference, tmp_path / "candidate.zarr", **options).blocks == 1


def test_many_threads_get_larger_blocks_within_the_budget(tmp_path):
    logits = sparse_file(tmp_path / "logits.npy", (100_000, 50257))

    def planned(threads, memory):
        return xentcli.softmax(
            logits, output=tmp_path / "p.npy", threads=threads, memory=memory, dry_run=True
        )

    assert planned(32, "16GiB").blocks < planned(2, "16GiB").blocks / 4
    assert planned(32, "1GiB").plan["memory"] <= 1 << 30


def test_short_rows_have_large_blocks_on_many_threads(tmp_path):
    logits = sparse_file(tmp_path / "logits.npy", (10**8, 10))
    labels = np.broadcast_to(np.int64(0), 10**8)
    sixteen = xentcli.loss(logits, labels, threads=16, dry_run=True)
    assert sixteen.blocks < 250
    assert sixteen.plan["threads"] == 16


def test_a_very_wide_row_is_written_in_chunks(tmp_path):
    logits = sparse_file(tmp_path / "logits.npy", (1, 500_000_000))
    plan = xentcli.softmax(logits, output=tmp_path / "p.zarr", memory="64MiB", dry_run=True).plan
    assert plan["memory"] <= 64 << 20
