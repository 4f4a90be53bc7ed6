"""Places that lack something: a job works another way there, or is refused before any work."""

import fcntl
import json
import mmap
import os
import shutil

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, SMALL, facts, large_update, step_of
from engine.places import NOT_ALLOWED

from xentcli.stores.io.durable import sync
from xentcli.stores.io.writing import write_mapped

UPDATE = "update p.zarr u.npy --op add --in-place"
LONG_NAME = "é" * 122 + "n"


def mounted(xent, line, *mounts, watched=True):
    """Watching its steps also makes a job run on one thread."""
    ended = xent(line, mounts=mounts, **({"at_step": -1} if watched else {}))
    if ended.status == NOT_ALLOWED:
        pytest.skip("this user may not mount, even privately")
    return ended


def assert_refused_first(xent, ended, *phrases):
    ended.refused(*phrases)
    assert not [step for step in ended.steps if step[0] == "write"]
    assert not xent.scratch()


@pytest.mark.parametrize(
    ("line", "target", "phrase"),
    [
        (UPDATE, "p.zarr", "it is a mount point"),
        ("softmax x.npy -o p.npy --overwrite", "p.npy", "it is a mount point"),
        ("softmax x.npy -o p.zarr --overwrite", "p.zarr/c/0", "p.zarr/c/0 is mounted inside it"),
    ],
)
def test_a_mount_point_is_not_replaced(xent, line, target, phrase):
    old = xent.contents(target)
    assert_refused_first(xent, mounted(xent, line, (target, target, None, None)), phrase)
    assert xent.contents(target) == old


def test_a_folder_of_a_container_image_is_refused_but_its_files_are_not(xent):
    for name in ("image", "upper", "work", "root"):
        (xent / name).mkdir()
    for name in ("p.zarr", "p.npy"):
        (xent / name).rename(xent / "image" / name)
    overlay = ("overlay", "root", "overlay", "lowerdir=image,upperdir=upper,workdir=work,userxattr")
    ended = mounted(xent, UPDATE.replace("p.zarr", "root/p.zarr"), overlay)
    assert_refused_first(xent, ended, "root/p.zarr", "container's image")
    assert mounted(xent, UPDATE.replace("p.zarr", "root/p.npy"), overlay).status == 0
    for _ in range(2):
        assert (
            mounted(xent, "update root/p.npy u.npy --op sub -o root/q.zarr --overwrite", overlay).status == 0
        )
    np.testing.assert_allclose(
        zarr.open_array(xent / "upper/q.zarr")[:], np.load(xent / "image/p.npy"), atol=1e-5
    )


def test_threads_share_a_file_on_tmpfs_and_a_full_one_is_said(xent):
    line, _ = large_update(xent)
    (xent / "shm").mkdir()
    # The mount ends with its process, so that process copies the output out.
    steps = [
        {
            "command": "update",
            "params": "large.npy",
            "update": "large.npy",
            "op": "add",
            "output": "shm/a.npy",
        },
        {"command": "update", "params": "shm/a.npy", "update": "large.npy", "op": "sub", "output": "out.npy"},
    ]
    (xent / "c.yaml").write_text(json.dumps({"defaults": {"threads": 4}, "steps": steps}))
    assert mounted(xent, "run c.yaml", ("tmpfs", "shm", "tmpfs", "size=64m"), watched=False).status == 0
    np.testing.assert_array_equal(np.load(xent / "out.npy"), np.load(xent / "large.npy"))
    small = ("tmpfs", "shm", "tmpfs", "size=48m")
    assert_refused_first(
        xent, mounted(xent, line.replace("-o ", "--dtype float64 -o shm/"), small), "No space left"
    )
    # Each of two outputs would fit alone.
    np.save(xent / "large2.npy", np.load(xent / "large.npy"))
    mounted(xent, "softmax large*.npy -o shm/p*.npy --threads 4", small, watched=False).refused(
        "No space left"
    )


def test_a_mapped_write_that_faults_is_known_to_have_failed(tmp_path, monkeypatch):
    path, data = tmp_path / "file", np.random.default_rng(1).integers(256, size=5_000_001, dtype=np.uint8)
    path.write_bytes(bytes(len(data) + 200))
    assert write_mapped(str(path), data, 123)
    assert path.read_bytes() == bytes(123) + data.tobytes() + bytes(77)
    real = mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *given, **more: (real(*given, **more), os.truncate(path, 0))[0])
    assert not write_mapped(str(path), data[:9000], 123)


def test_a_read_only_folder_is_refused(xent):
    (xent / "p.zarr").chmod(0o555)
    assert_refused_first(xent, xent(UPDATE, unprivileged=True, at_step=-1), "p.zarr", "read-only")
    (xent / "p.zarr").chmod(0o755)


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        ("loss long.npy ids.npy -o a.npy --backprop b.zarr", ["a.npy", "b.zarr"]),
        ("update long.zarr long.npy --op add --in-place", ["long.zarr"]),
    ],
)
def test_fuse_with_direct_io_gives_the_same_bits(xent, line, outputs):
    expected = xent.unbroken(line, *outputs)
    summary = facts(xent(line, fuse=[]).summary)
    assert (summary, [xent.contents(name) for name in outputs]) == expected
    assert not xent.scratch()


def test_fuse_has_every_chunk_synced_before_it_is_published(xent):
    steps = xent("softmax x.npy -o out.zarr --chunks 2,-1", fuse=[], at_step=-1).steps
    published = next(n for n, step in enumerate(steps) if step[-1] == str(xent / "out.zarr"))
    written = {path for kind, path, *_ in steps if kind == "write"}
    assert len(written) == 48 + 1
    assert written <= {path for kind, path, *_ in steps[:published] if kind == "fsync"}


@pytest.mark.parametrize(
    ("lacking", "phrase"), [("flock", "without flock"), ("folder rename", "rename folders")]
)
def test_fuse_without_what_is_needed(xent, lacking, phrase):
    ended = xent("softmax x.npy -o out.zarr", fuse=[lacking], at_step=-1)
    ended.refused(phrase)
    assert not [step for step in ended.steps if step[0] == "write"]


def test_macos_has_the_drive_empty_its_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    (tmp_path / "chunk").touch()
    sync([str(tmp_path / "chunk"), str(tmp_path / ".")])
    assert calls[-2:] == ["fsync", 51]


@pytest.mark.parametrize("params", ["p.npy", "p.zarr"])
@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copy], ids=["new inodes", "new inodes and times"])
def test_an_update_is_applied_once_across_a_new_mount(xent, params, copy):
    line = f"update {params} x.zarr --op add --in-place {SMALL}"
    _, once = xent.unbroken(line, params)
    assert xent(line, at_step=step_of(xent, line, "remove", "journal")).status == KILLED
    before = (xent / params).rename(xent / "before")
    if before.is_dir():
        shutil.copytree(before, xent / params, copy_function=copy)
    else:
        copy(before, xent / params)
    assert xent(f"{line} --resume").status == 0
    assert [xent.contents(params)] == once


def test_names_of_250_bytes(xent):
    names = [f"{LONG_NAME}.zarr", f"{LONG_NAME[:-1]}m.zarr"]
    line = f"loss x.zarr y.npy -o {names[0]} --backprop {names[1]} --overwrite {SMALL}"
    assert xent(line, after_blocks=1).status == KILLED
    assert xent(f"{line} --resume").summary["blocks_resumed"] >= 1
    assert [zarr.open_array(xent / name).shape for name in names] == [(96,), (96, 32)]
    assert not xent.scratch()


def test_a_reader_restores_a_displaced_folder_of_a_long_name(xent):
    line = f"softmax x.npy -o {LONG_NAME}.zarr --overwrite"
    assert xent(line).status == 0
    steps = xent(line, at_step=-1, without_exchange=True).steps
    step = next(n for n, step in enumerate(steps) if step[-1].endswith("displaced")) + 1
    assert xent(line, at_step=step, without_exchange=True).status == KILLED
    assert xent.contents(f"{LONG_NAME}.zarr") is None
    assert xent("softmax é*.zarr --from-probs -o out.npy").status == 0


def write_parts(xent, count):
    (xent / "parts").mkdir()
    for number in range(count):
        np.save(xent / f"parts/{number}.npy", np.zeros((1, 4), np.float32))
    return "softmax parts/*.npy -o out/*.npy"


def test_descriptors_do_not_grow_with_the_outputs(xent):
    assert xent(write_parts(xent, 300), descriptors=32).status == 0
    assert [np.load(xent / f"out/{number}.npy").tolist() for number in range(300)] == [[[0.25] * 4]] * 300
    assert not xent.scratch()


def test_each_of_many_outputs_is_locked_and_a_kill_frees_each_alone(xent):
    line = write_parts(xent, 3)
    steps = xent(line, at_step=-1).steps
    shutil.rmtree(xent / "out")
    writing = next(n for n, step in enumerate(steps) if step[0] == "write")
    first = xent(line, at_step=writing, signal="SIGSTOP")
    try:
        xent("softmax x.npy -o out/2.npy").refused("being written by another job")
    finally:
        xent.kill(first)
    second = xent("softmax long.npy -o out/1.npy --threads 2", after_blocks=1, signal="SIGSTOP")
    try:
        assert xent("softmax x.npy -o out/2.npy").status == 0
    finally:
        xent.kill(second)
