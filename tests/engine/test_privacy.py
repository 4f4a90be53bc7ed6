"""Nobody gains access through a job: not to what it replaces, its scratch files, or credentials."""

import os
import stat
import struct
import threading
import traceback
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from engine.harness import KILLED, SMALL

import xentcli
from xentcli.printable import redacted

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
# As Linux stores it: the owner and user 1234 may read and write, the group and others nothing.
ENTRIES = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


def modes(path):
    return {stat.S_IMODE(each.stat().st_mode) for each in (path, *path.rglob("*"))}


def set_acl(path, name):
    try:
        os.setxattr(path, name, ACL)
    except OSError:
        pytest.skip("this file system has no ACLs")


def test_an_overwritten_output_keeps_its_modes_even_in_other_chunks(xent):
    for path in (xent / "p.npy", xent / "u.zarr", *(xent / "u.zarr").rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    assert xent("loss x.zarr y.npy -o p.npy --backprop u.zarr --overwrite").status == 0
    assert (xent / "u.zarr/c/2/0").exists()
    assert (modes(xent / "p.npy"), modes(xent / "u.zarr")) == ({0o600}, {0o600, 0o700})


@pytest.mark.parametrize("how", ["--in-place", "-o p.npy --overwrite"])
def test_an_acl_is_kept(xent, how):
    set_acl(xent / "p.npy", ACCESS)
    assert xent(f"update {'p' if 'place' in how else 'x'}.npy u.npy --op add {how}").status == 0
    assert os.getxattr(xent / "p.npy", ACCESS) == ACL


def test_the_default_acl_of_a_folder_is_for_new_outputs_alone(xent):
    set_acl(xent.folder, DEFAULT)
    assert xent("softmax x.npy -o p.npy --indices new.npy --overwrite").status == 0
    assert ACCESS not in os.listxattr(xent / "p.npy")
    assert os.getxattr(xent / "new.npy", ACCESS) == ACL


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to a group that it is not in")
def test_a_group_that_cannot_be_kept_passes_on_no_rights(xent):
    os.chown(xent / "p.npy", -1, 4321)
    (xent / "p.npy").chmod(0o664)
    assert xent("softmax x.npy -o p.npy --overwrite", unprivileged=True).status == 0
    assert modes(xent / "p.npy") == {0o644}


@pytest.mark.parametrize("outputs", ["", "-o loss.npy --backprop new.zarr"])
def test_scratch_files_are_private_and_new_outputs_follow_the_umask(xent, outputs):
    line = f"loss x.zarr y.npy --worst 3 {outputs} {SMALL}"
    assert xent(line, after_blocks=1).status == KILLED
    left = [xent / name for name in xent.scratch() if not name.endswith("lock")]
    assert {path.stat().st_mode & 0o077 for path in left} == {0}
    assert xent(f"{line} --resume").status == 0
    if outputs:
        assert modes(xent / "loss.npy") | modes(xent / "new.zarr") == modes(xent / "x.zarr")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:p@ss@host:80/a.zarr: no", "http://***@host:80/a.zarr: no"),
        ("https://token@host/a.zarr?sv=1&sig=a%2Fb/zarr.json; see", "https://***@host/a.zarr?***; see"),
        ("url='http://host/a?sig=x', s3://KEY:a/b@bucket/x", "url='http://host/a?***', s3://***@bucket/x"),
        (r'{"http://host/a?sig=x\"y": 1}', '{"http://host/a?***": 1}'),
        ("http://host:8000/model@v2/a.zarr s3://b/a?lr=1 abfs://box@account/a http://[::1]:80/a@b", None),
    ],
)
def test_urls_are_redacted(text, expected):
    assert redacted(text) == redacted(redacted(text)) == (expected or text)


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == f"Basic {b64encode(b'me:hunter2').decode()}":
            return super().send_head()
        return self.send_error(401)

    def list_directory(self, path):
        self.send_error(404)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(xent, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    xent.environment["no_proxy"], xent.preload = "127.0.0.1", ["fsspec.implementations.http"]
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=xent.folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_run_resumes_with_a_password_that_it_neither_shows_nor_stores(xent, host):
    step = f'[[steps]]\ncommand = "update"\nparams = "x.zarr"\nupdate = "http://me:hunter2@{host}/x.zarr"\n'
    step += 'op = "add"\nthreads = 1\nmemory = "{}"\noutput = "{}"\n'
    (xent / "c.toml").write_text(step.format("9MiB", "a.zarr") + step.format("48KiB", "b.zarr"))
    steps = xent("run c.toml", at_step=-1).steps
    expected = xent.contents("b.zarr")
    last = max(n for n, each in enumerate(steps) if each[0] == "write" and each[1].endswith("c/2/0"))
    xent.reset()
    (xent / "c.toml").write_text(step.format("9MiB", "a.zarr") + step.format("48KiB", "b.zarr"))
    assert xent("run c.toml", at_step=last).status == KILLED
    journals = [
        (xent / name).read_text("latin-1") for name in xent.scratch() if name.endswith(("journal", "run"))
    ]
    ended = xent("run c.toml --resume")
    assert all(each["blocks_resumed"] for each in ended.summary["steps"])
    assert xent.contents("b.zarr") == expected
    described = xent(f"info http://me:hunter2@{host}/x.zarr").stdout
    assert [(host in text, "hunter2" in text) for text in (*journals, described)] == [(True, False)] * 3


@pytest.mark.parametrize("url", ["http://you:hunter2@{}/x.zarr", "http://{}/x.zarr?sig=hunter2"])
def test_no_error_shows_a_secret(xent, host, url):
    ended = xent(f"loss {url.format(host)} y.npy")
    ended.refused(host, "401")
    with pytest.raises(xentcli.XentError) as caught:
        xentcli.loss(url.format(host), xent / "y.npy")
    told = [ended.stdout, ended.stderr, repr(caught.value), *traceback.format_exception(caught.value)]
    assert "hunter2" not in "".join(told)
