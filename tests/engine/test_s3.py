"""Zarr on an object store: moto's S3 server on 127.0.0.1."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, facts


def local(xent, line):
    """What the line writes to the local disk, in the place of OUT."""
    assert xent(f"{line.replace('OUT', 'local.zarr')} --overwrite").status == 0
    return xent.contents("local.zarr")


def test_shards_are_read_and_written_and_absent_chunks_counted(xent, s3):
    logits = np.load(xent / "x.npy")
    logits[16:32] = 0
    zarr.create_array(xent / "s.zarr", data=logits, chunks=(16, 32), shards=(48, 32))
    s3.upload("s.zarr")
    summary = xent(f"softmax {s3.url}/s.zarr --missing fill -o {s3.url}/out.zarr").summary
    assert summary["missing_chunks"] == 1
    assert s3.contents("out.zarr") == local(xent, "softmax s.zarr --missing fill -o OUT")
    assert s3.requests("PUT", "out.zarr")[-1] == "zarr.json"
    assert not [key for key in s3.objects() if "xent" in key]


def test_a_head_is_fitted_from_a_bucket_into_it(xent, s3):
    s3.upload("x.zarr")
    assert xent(f"fit {s3.url}/x.zarr y.npy -o {s3.url}/head.zarr").summary["converged"]
    assert s3.contents("head.zarr") == local(xent, "fit x.zarr y.npy -o OUT")


def test_a_label_image_is_listed_in_its_group(xent, s3):
    zarr.create_array(
        xent / "s.zarr", data=np.load(xent / "x.npy").reshape(3, 32, 32), dimension_names=list("cyx")
    )
    for line in ("-o OUT", "--indices OUT/labels/a", "--indices OUT/labels/a --overwrite"):
        for place in (f"{s3.url}/out.zarr", "out.zarr"):
            assert xent(f"softmax s.zarr --axis c --ome {line.replace('OUT', place)}").status == 0
    assert s3.contents("out.zarr") == xent.contents("out.zarr")
    assert (
        xent(f"softmax {s3.url}/out.zarr/0 --axis c --from-probs --ome -o back.zarr").summary["classes"] == 3
    )


def test_two_label_images_written_at_once_are_both_listed(xent, s3):
    zarr.create_array(xent / "s.zarr", data=np.ones((3, 4, 4)).cumsum(0), dimension_names=list("cyx"))
    line = f"softmax s.zarr --axis c --ome --indices {s3.url}/out.zarr/labels/"
    # The first has read the list of labels, and is about to write it.
    first = xent(f"{line}a", at_put="put zarr.json", put_below="/labels", signal="SIGSTOP")
    asked = s3.requests("GET", "out.zarr/labels").count(".metadata.xent-lock")
    try:
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(xent, f"{line}b")
            while (
                not second.done()
                and s3.requests("GET", "out.zarr/labels").count(".metadata.xent-lock") == asked
            ):
                time.sleep(0.05)
            os.kill(first.pid, signal.SIGCONT)
        assert second.result().status == 0
    finally:
        xent.kill(first)
    listed = json.loads(s3.contents("out.zarr/labels")["zarr.json"])["attributes"]["ome"]["labels"]
    assert sorted(listed) == ["a", "b"]


def test_one_thread_has_several_requests_in_flight(xent, s3):
    url = f"{s3.url}/paired.zarr"
    assert xent(f"update p.npy u.zarr --op assign -o {url} --chunks 48,-1 --threads 1").status == 0
    assert xent(f"update u.zarr {url} --op assign -o back.zarr --threads 1").status == 0
    np.testing.assert_array_equal(zarr.open_array(xent / "back.zarr")[:], np.load(xent / "u.npy"))
    assert sorted(key for key in s3.requests("GET", "paired.zarr") if key[0] == "c") == ["c/0/0", "c/1/0"]
    assert "c/0/0" not in s3.requests("HEAD", "paired.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_group_is_published_by_its_last_object(xent, s3):
    group = zarr.open_group(xent / "g.zarr", mode="w", zarr_format=2, attributes={"step": 3})
    for name in ("a", "deep/b"):
        group.create_array(name, data=np.arange(6.0))
    zarr.consolidate_metadata(xent / "g.zarr")
    s3.upload("g.zarr")
    assert xent(f"update {s3.url}/g.zarr g.zarr --op add -o {s3.url}/sum.zarr").summary["tensors"] == 2
    assert s3.contents("sum.zarr") == local(xent, "update g.zarr g.zarr --op add -o OUT")
    assert s3.requests("PUT", "sum.zarr")[-1] == ".zgroup"


def test_a_failed_overwrite_leaves_the_old_array(xent, s3):
    s3.upload("p.zarr")
    np.load(xent / "y.npy", mmap_mode="r+")[-1] = 32
    xent(f"loss x.zarr y.npy --backprop {s3.url}/p.zarr --overwrite").refused("y.npy")
    assert s3.contents("p.zarr") == xent.contents("p.zarr")
    assert not [key for key in s3.objects() if "xent" in key]


@pytest.mark.parametrize(
    ("mishap", "left"),
    [
        ({"after_blocks": 1}, "old"),
        ({"at_put": "remove zarr.json"}, "old"),
        ({"at_put": "remove c/0/0"}, "none"),
        ({"at_put": "put zarr.json"}, "none"),
        ({"at_put": "remove .xent-job"}, "new"),
    ],
)
def test_a_killed_overwrite_leaves_no_mixture_and_resumes(xent, s3, mishap, left):
    s3.upload("p.zarr")
    line = "update x.zarr x.zarr --op add --threads 1 --memory 48KiB -o OUT"
    remote, new = line.replace("OUT", f"{s3.url}/p.zarr --overwrite"), local(xent, line)
    assert xent(remote, **mishap).status == KILLED
    found = {key: data for key, data in s3.contents("p.zarr").items() if "xent" not in key}
    assert (found if "zarr.json" in found else None) == {"old": xent.contents("p.zarr"), "new": new}.get(left)
    assert xent(f"{remote} --resume").summary["blocks_resumed"] >= 1
    assert s3.contents("p.zarr") == new
    assert not [key for key in s3.objects() if "xent" in key]


def test_a_second_job_is_refused_until_the_first_is_killed(xent, s3):
    line = f"update x.zarr x.zarr --op add --threads 1 --memory 48KiB -o {s3.url}/out.zarr"
    other = f"softmax p.zarr -o {s3.url}/out.zarr --overwrite"
    first = xent(line, after_blocks=1, signal="SIGSTOP")
    try:
        xent(other).refused("out.zarr is being written by another job")
    finally:
        xent.kill(first)
    assert xent(other).status == 0
    assert s3.contents("out.zarr") == local(xent, "softmax p.zarr -o OUT")
    assert not [key for key in s3.objects() if "xent" in key]


def test_a_lease_from_another_machine_holds_while_it_is_renewed(s3, monkeypatch):
    from xentcli.stores.io import leases

    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    shared, held = {}, [leases.Lease(f"{s3.url}/{name}") for name in "ab"]
    assert all(lease.acquire(shared) for lease in held)
    # Another machine does not have this file.
    held[0]._local.release()
    assert not leases.Lease(f"{s3.url}/b").acquire({})
    # A killed job renews nothing.
    held[0]._released.set()
    held[0]._renewer.join()
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.3)
    taker = leases.Lease(f"{s3.url}/b")
    assert taker.acquire({})
    for lease in reversed(held):
        lease.release()
    assert s3.objects() == [".b.xent-lock"]
    taker.release()


def test_a_store_that_is_busy_for_a_while_is_asked_again(xent, s3):
    s3.upload("p.zarr")
    xent.environment["AWS_MAX_ATTEMPTS"] = "1"
    failure = error("InternalError", "<Key>p.zarr/zarr.json</Key>")
    busy = (503, error("SlowDown"), 5)
    s3.answer({"POST ": (200, f"<DeleteResult>{failure}</DeleteResult>", 1), "PUT p.zarr/c/0/0": busy})
    assert xent(f"softmax x.zarr -o {s3.url}/p.zarr --overwrite").status == 0
    assert s3.contents("p.zarr") == local(xent, "softmax x.zarr -o OUT")


def test_a_provider_without_conditional_writes_is_written_too(xent, s3):
    s3.answer({"PUT .out.zarr.xent-lock": (501, error("NotImplemented"), 1)})
    assert xent(f"softmax x.zarr -o {s3.url}/out.zarr").status == 0
    assert not [key for key in s3.objects() if "xent" in key]


@pytest.mark.parametrize("mishap", [{"after_blocks": 1}, {"at_put": "put zarr.json"}])
def test_a_killed_job_has_no_metadata_and_resumes(xent, s3, mishap):
    # A remote block is several local ones, but no more than its share of the memory.
    line = "update x.zarr x.zarr --op add --threads 1 --memory 48KiB -o OUT"
    remote = line.replace("OUT", f"{s3.url}/out.zarr")
    assert xent(remote, **mishap).status == KILLED
    assert "out.zarr/zarr.json" not in s3.objects()
    assert xent(f"{remote} --resume").summary["blocks_resumed"] >= 1
    assert s3.requests("PUT", "out.zarr").count("c/0/0") == 1
    assert s3.contents("out.zarr") == local(xent, line)
    assert not [key for key in s3.objects() if "xent" in key]


def test_a_changed_object_is_not_resumed(xent, s3):
    s3.upload("x.zarr")
    line = f"update x.zarr {s3.url}/x.zarr --op add --threads 1 --memory 48KiB -o out.zarr"
    assert xent(line, after_blocks=1).status == KILLED
    s3.client.put_object(Bucket=s3.name, Key="x.zarr/c/0/0", Body=xent.contents("p.zarr/c/0/0"))
    xent(f"{line} --resume").refused(f"{s3.url}/x.zarr has changed")
    assert facts(xent(line).summary)["elements"] == 96 * 32


def test_refusals(xent, s3):
    s3.upload("u.zarr")
    s3.client.put_object(Bucket=s3.name, Key="notes/today.txt", Body=b"mine")
    before = s3.objects()
    xent(f"update {s3.url}/u.zarr u.zarr --op add --in-place").refused("--in-place", status=2)
    xent(f"softmax x.zarr -o {s3.url}/notes --overwrite").refused("today.txt")
    xent("softmax s3://absent/x.zarr -o out.npy").refused("s3://absent/x.zarr", "bucket")
    ended = xent("softmax x.zarr -o s3://absent/out.zarr")
    ended.refused("s3://absent", "bucket")
    assert "--resume" not in ended.stderr
    np.load(xent / "y.npy", mmap_mode="r+")[-1] = 32
    xent(f"loss x.zarr y.npy --backprop {s3.url}/grad.zarr").refused("y.npy")
    assert s3.objects() == before


def error(code, more=""):
    return f"<Error>{more}<Code>{code}</Code><Message>{code}</Message></Error>"


def test_keys_are_not_patterns(xent, s3):
    for folder in ("lr1", "lr[1]", "lr[1]"):
        assert xent(f"softmax u.zarr -o {s3.url}/{folder}/w.zarr --overwrite").status == 0
    assert s3.contents("lr1/w.zarr") == s3.contents("lr[1]/w.zarr") == local(xent, "softmax u.zarr -o OUT")
    assert not [key for key in s3.objects() if "xent" in key]


@pytest.mark.parametrize(
    ("code", "phrase"), [("NoSuchBucket", "NoSuchBucket"), ("NoSuchKey", "is listed but cannot be found")]
)
def test_a_listed_chunk_that_is_not_served_is_no_fill_value(xent, s3, code, phrase):
    s3.upload("x.zarr")
    s3.answer({"GET x.zarr/c/1/0": (404, error(code))})
    old = xent.contents("p.npy")
    xent(f"update p.npy {s3.url}/x.zarr --op add --in-place").refused(phrase)
    assert xent.contents("p.npy") == old


@pytest.mark.parametrize(
    ("failures", "phrase"),
    [(error("AccessDenied", "<Key>x.zarr/zarr.json</Key>"), "cannot be deleted"), ("", "is still there")],
    ids=["listed", "silent"],
)
def test_no_chunk_is_written_under_metadata_that_was_not_deleted(xent, s3, failures, phrase):
    s3.upload("x.zarr")
    s3.answer({"POST ": (200, f"<DeleteResult>{failures}</DeleteResult>")})
    xent(f"softmax p.zarr -o {s3.url}/x.zarr --overwrite").refused(phrase)
    assert s3.contents("x.zarr").items() >= xent.contents("x.zarr").items()


def test_a_bucket_that_may_not_be_listed_is_read_but_not_written(xent, s3):
    s3.upload("x.zarr")
    forbidden = (403, error("AccessDenied"))
    # S3 then says the same of absent keys.
    faults = dict.fromkeys(
        ["GET ", "GET x.zarr/.zarray", "GET x.zarr/.zgroup", "GET x.zarr/.zattrs"], forbidden
    )
    s3.answer(faults)
    line = f"loss {s3.url}/x.zarr y.npy"
    assert xent(line).summary["loss_mean"] == xent("loss x.zarr y.npy").summary["loss_mean"]
    xent(f"softmax x.zarr -o {s3.url}/out.zarr").refused("out.zarr cannot be listed")
    s3.answer(faults | {"GET x.zarr/c/1/0": forbidden})
    xent(line).refused("AccessDenied")
