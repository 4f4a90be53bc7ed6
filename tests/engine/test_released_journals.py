"""Jobs that an earlier xent was killed in, with journals of formats 1 and 2. released/make.py made them."""

import json
import os
import re
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import zarr
from engine.harness import VARYING

ALL = "all"
# The blocks that each job, or each step of a run, had finished.
FORMAT_1 = {
    "loss": [1],
    "loss_without_output": [1],
    "loss_publishing": [ALL],
    "softmax": [1],
    "compare": [1],
    "compare_with_labels": [1],
    "update_working": [1],
    "update_before_the_swap": [ALL],
    "update_after_the_swap": [ALL],
    "update_of_a_file_after_the_swap": [ALL],
    "run": [ALL, 2, 0],
}
# Format 1 did not gather the figures of labels.
FORMAT_1["compare_with_labels"] = [0]
FORMAT_2 = (
    FORMAT_1 | {"compare_with_labels": [1], "head": [0]} | {"loss_with_figures": [1], "fit_temperature": [2]}
)
KEPT = {f"format_1/{name}": kept for name, kept in FORMAT_1.items()}
KEPT |= {f"format_2/{name}": kept for name, kept in FORMAT_2.items()}


def checksum(value):
    """Some journals are named after it."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def unpack(name, folder):
    """Leaves the interrupted job in `folder`, as if it had run there, and the finished outputs beside it."""
    with tarfile.open(Path(__file__).with_name("released") / f"{name}.tar.xz") as tar:
        for entry in tar:
            path = folder.parent / entry.name
            if entry.isdir():
                path.mkdir(parents=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar.extractfile(entry).read())
            if entry.name.startswith("interrupted/"):
                os.utime(path, ns=(0, int(entry.pax_headers["mtime"].replace(".", ""))))
    shutil.rmtree(folder)
    (folder.parent / "interrupted").rename(folder)
    job = json.loads((folder.parent / "job.json").read_text())
    for path in [*folder.glob(".*.xent-journal"), *folder.glob(".*.xent-run*"), *folder.glob("state/*/*")]:
        text = path.read_text().replace(job["folder"], str(folder))
        path.write_text(text)
        if path.suffix == ".json":
            path.rename(path.with_stem(checksum(json.loads(text)["options"])))
        else:
            old, new = (checksum(f"{root}/steps.toml") for root in (job["folder"], folder))
            path.rename(path.with_name(path.name.replace(old, new)))
    return f"{job['line']} --threads 1", json.loads(
        json.dumps(job["summary"]).replace(job["folder"], str(folder))
    )


def restore_inodes(journal):
    """Format 1 knows a new output by nothing but its inode, which an archive cannot keep."""
    record = json.loads(journal.read_text())
    for path in map(Path, record["marks"]):
        (holder,) = [*path.with_name(f".{path.name}.xent").iterdir()] or [path]
        record["marks"][str(path)] = f"inode {holder.stat().st_ino}"
    journal.write_text(json.dumps(record))


def assert_holds(found, expected, key=None):
    """Summaries have gained keys since, and kernels may round in another way."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"device", "warnings", "blocks", *VARYING}:
            assert_holds(found[key], expected[key], key)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair, key)
    else:
        assert found == (pytest.approx(expected, rel=1e-5) if isinstance(expected, float) else expected), key


def load(path):
    return zarr.open_array(path)[...] if path.is_dir() else np.load(path)


@pytest.mark.parametrize("name", KEPT)
def test_it_resumes_with_its_finished_blocks_to_the_same_result(xent, name):
    line, expected = unpack(name, xent.folder)
    if name == "format_1/loss_publishing":
        restore_inodes(xent / ".loss.npy.xent-journal")
    summary = xent(f"{line} --resume").summary
    steps = summary.get("steps", [summary])
    assert [ALL if s["blocks_resumed"] == s["blocks"] else s["blocks_resumed"] for s in steps] == KEPT[name]
    warnings = [text for text in steps[0]["warnings"] if "no standard error" not in text]
    assert ["done again" in text for text in warnings] == [True] * (KEPT[name] == [0])
    assert_holds(summary, expected)
    if summary.get("command") == "loss" and KEPT[name] not in ([0], [ALL]):
        # The older blocks have no sums for it.
        assert summary["loss_stderr"] is None
        assert "no standard error" in summary["warnings"][0]
    for output in xent.folder.parent.glob("finished/*"):
        np.testing.assert_allclose(load(xent / output.name), load(output), rtol=1e-5)
    assert not xent.scratch()


@pytest.mark.parametrize("name", ["loss_of_sequences", "documents", "head_of_a_model"])
def test_a_job_whose_answer_has_been_corrected_since_resumes_to_the_answer_of_today(xent, name):
    line, _ = unpack(f"format_2/{name}", xent.folder)
    outputs = [output.name for output in xent.folder.parent.glob("finished/*")]
    summary, found = xent(f"{line} --resume").summary, [load(xent / name) for name in outputs]
    assert not xent.scratch()
    afresh = xent(f"{line} --overwrite").summary
    assert_holds(
        summary, afresh | ({"loss_stderr": None, "stderr_unit": None} if summary["blocks_resumed"] else {})
    )
    for name, values in zip(outputs, found, strict=True):
        np.testing.assert_allclose(values, load(xent / name), rtol=1e-5)


@pytest.mark.parametrize(("name", "kept"), [("s3_working", 1), ("s3_sealed", ALL)])
def test_an_output_on_s3_resumes(xent, s3, name, kept):
    line, _ = unpack(f"format_2/{name}", xent.folder)
    for key, data in xent.contents("../bucket").items():
        data = data.replace(b"s3://released", s3.url.encode())
        data = re.sub(rb'/[^"]*/work(?=/)', bytes(xent.folder), data) if "journal" in key else data
        s3.client.put_object(Bucket=s3.name, Key=key, Body=data)
    summary = xent(f"{line.replace('s3://released', s3.url)} --resume").summary
    assert summary["blocks"] > 1
    assert summary["blocks_resumed"] == (summary["blocks"] if kept == ALL else kept)
    assert s3.contents("out.zarr") == xent.contents("../finished/out.zarr")
    assert not [key for key in s3.objects() if "xent" in key]


@pytest.mark.parametrize("name", [name for name in KEPT if name.endswith("after_the_swap")])
def test_its_update_is_not_applied_again_even_without_resume(xent, name):
    line, _ = unpack(name, xent.folder)
    assert "already applied" in xent(line).summary["warnings"][0]
    (output,) = xent.folder.parent.glob("finished/*")
    np.testing.assert_array_equal(load(xent / output.name), load(output))


@pytest.mark.parametrize("name", ["format_1/softmax", "format_2/softmax"])
def test_a_changed_option_is_still_refused(xent, name):
    line, _ = unpack(name, xent.folder)
    xent(f"{line.replace('--temperature 2', '')} --resume").refused("cannot resume", "--temperature")
    xent(f"{line} --log --resume").refused("cannot resume", "--log")
    assert xent(f"{line} --axis -1 --resume").summary["blocks_resumed"] == 1
