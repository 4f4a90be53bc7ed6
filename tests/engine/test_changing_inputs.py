"""Nothing is published or reported from an input that changed, or from a read that failed."""

import fcntl
import mmap
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from engine.harness import KILLED
from safetensors.numpy import save_file

import xentcli

RANDOM = np.random.default_rng(3)
# Large enough to be mapped.
LOGITS = RANDOM.normal(size=(300, 512)).astype(np.float32)
LABELS = RANDOM.integers(512, size=300)
CHANGED = "changed while it was being read"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    np.save("a.npy", LOGITS)
    np.save("b.npy", LABELS)


@pytest.fixture
def after(monkeypatch):
    """Has something happen just after the first system call of a kind."""

    def arrange(module, name, act):
        original = getattr(module, name)

        def call(*arguments, **keywords):
            result = original(*arguments, **keywords)
            setattr(module, name, original)
            act()
            return result

        monkeypatch.setattr(module, name, call)

    return arrange


def save_with_its_time(target, like, values):
    status = os.stat(like)
    np.save(target, values)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def rename_another_over(path="a.npy"):
    save_with_its_time("other.npy", path, -np.load(path))
    os.rename("other.npy", path)


def rewrite_in_place():
    before = os.stat("a.npy").st_ctime_ns
    while os.stat("a.npy").st_ctime_ns == before:
        save_with_its_time("a.npy", "a.npy", -LOGITS)


@pytest.mark.parametrize("change", [rename_another_over, rewrite_in_place, lambda: os.truncate("a.npy", 999)])
@pytest.mark.parametrize(
    ("labels", "options"), [("b.npy", {}), (LABELS, {}), ("b.npy", {"backprop": "out.npy"})], ids=range(3)
)
def test_a_change_during_any_job(after, change, labels, options):
    after(mmap, "mmap", change)
    with pytest.raises(xentcli.XentError, match=f"a.npy {CHANGED}"):
        xentcli.loss("a.npy", labels, **options)
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]


@pytest.mark.parametrize(
    "harmless",
    [lambda: os.chmod("a.npy", 0o400), lambda: os.link("a.npy", "backup"), lambda: np.load("a.npy")],
)
def test_what_changes_no_value_is_no_change(after, harmless):
    expected = xentcli.loss(LOGITS, LABELS).loss_mean
    after(mmap, "mmap", harmless)
    assert xentcli.loss("a.npy", "b.npy").loss_mean == pytest.approx(expected, rel=1e-12)


def save_model(name, values):
    os.makedirs(name, exist_ok=True)
    save_file({"w": values}, f"{name}/model.safetensors")


SAVERS = {
    "a.npy": np.save,
    "a.zarr": lambda name, values: zarr.create_array(name, data=values, compressors=None, overwrite=True),
    "model": save_model,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_header_that_changes_before_the_inputs_are_stamped(after, name):
    SAVERS[name](name, LOGITS)
    after(fcntl, "flock", lambda: SAVERS[name](name, LOGITS.view(np.int32)))
    with pytest.raises(xentcli.XentError, match=CHANGED):
        xentcli.softmax(name, output="out.npy")
    assert not os.path.exists("out.npy")


@pytest.mark.parametrize("moved", ["a.zarr/c/2/0", "a.zarr/c/2", "a.zarr"])
def test_a_chunk_that_is_away_for_a_while_is_not_the_fill_value(monkeypatch, moved):
    zarr.create_array("a.zarr", data=LOGITS, chunks=(100, 512))
    real_open = os.open

    def open_while_away(path, *rest, **more):
        if not str(path).endswith("c/2/0"):
            return real_open(path, *rest, **more)
        os.rename(moved, "away")
        try:
            return real_open(path, *rest, **more)
        finally:
            os.rename("away", moved)

    monkeypatch.setattr(os, "open", open_while_away)
    with pytest.raises(xentcli.XentError, match=f"{CHANGED}|is listed but cannot be found"):
        xentcli.update("a.zarr", "a.npy", op="add", in_place=True)
    monkeypatch.setattr(os, "open", real_open)
    np.testing.assert_array_equal(zarr.open_array("a.zarr")[:], LOGITS)


def test_the_command_survives_a_truncated_input(xent):
    ended = xent("softmax long.npy -o out.npy", truncate=str(xent / "long.npy"))
    ended.refused(f"long.npy {CHANGED}")
    assert (xent.contents("out.npy"), xent.scratch()) == (None, [])


def test_a_bus_error_of_the_callers_own_still_ends_the_process():
    script = """
import os, numpy, xentcli
xentcli.loss("a.npy", "b.npy")
own = numpy.load("a.npy", mmap_mode="r")
os.truncate("a.npy", 0)
own.sum()
"""
    ended = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", script], capture_output=True, timeout=60
    )
    assert (ended.returncode, b"Bus error" in ended.stderr) == (-7, True)


def test_another_file_of_the_same_size_and_time_is_not_resumed_but_a_copy_is(xent):
    line = "softmax long.npy -o out.npy --threads 2"
    assert xent(line, after_blocks=1).status == KILLED
    assert xent.journal("out.npy")["format"] == 3
    shutil.copy2(xent / "long.npy", "copy.npy")
    rename_another_over(xent / "long.npy")
    xent(f"{line} --resume").refused("long.npy has changed")
    os.rename("copy.npy", xent / "long.npy")
    assert xent(f"{line} --resume").summary["blocks_resumed"] >= 1


def test_a_fault_in_one_call_fails_no_other(after):
    np.save("cut.npy", LOGITS)

    def fail_another_call():
        after(mmap, "mmap", lambda: os.truncate("cut.npy", 999))
        with pytest.raises(xentcli.XentError, match=r"cut\.npy"):
            xentcli.loss("cut.npy", LABELS)

    def meanwhile():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail_another_call).result()

    after(mmap, "mmap", meanwhile)
    found = xentcli.loss("a.npy", LABELS, threads=1)
    assert os.path.getsize("cut.npy") == 999
    assert found.loss_mean == pytest.approx(xentcli.loss(LOGITS, LABELS).loss_mean, rel=1e-12)
