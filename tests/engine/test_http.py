"""Zarr from a plain web server on 127.0.0.1, which lists nothing and knows no ranges."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import zarr
from engine.harness import KILLED, facts

pytest.importorskip("aiohttp")
pytest.importorskip("fsspec")


class Handler(SimpleHTTPRequestHandler):
    def list_directory(self, path):
        self.send_error(self.server.refusal)

    def log_message(self, *arguments):
        pass


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("refusal", "layout"), [(403, {"zarr_format": 2}), (404, {"shards": (48, 32)})])
def test_an_array_is_read_without_a_listing(xent, refusal, layout):
    logits = np.load(xent / "x.npy")
    logits[16:32] = 0
    group = zarr.open_group(xent / "s.zarr", zarr_format=layout.get("zarr_format", 3))
    group.create_array("in/x", data=logits, chunks=(16, 32), shards=layout.get("shards"))
    zarr.consolidate_metadata(xent / "s.zarr")
    xent.environment["no_proxy"], xent.preload = "127.0.0.1", ["fsspec.implementations.http"]
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=xent.folder)) as server:
        server.refusal = refusal
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            line = f"loss http://127.0.0.1:{server.server_port}/s.zarr"
            served = xent(f"{line}/in/x y.npy --missing fill").summary
            # The group is known by its consolidated metadata, and each chunk is asked for.
            skipped = xent(f"{line} y.npy --missing skip").summary
            update = f"update x.zarr {line.split()[1]}/in/x --op add -o sum.zarr --threads 1 --memory LEAST"
            assert xent(update, after_blocks=1).status == KILLED
            group["in/x"][0, 0] += 1
            xent(f"{update} --resume").refused("s.zarr/in/x has changed")
            group["in/x"][0, 0] = logits[0, 0]
        finally:
            server.shutdown()
    assert (skipped["ignored"], skipped["warnings"]) == (16, [])
    local = facts(xent("loss s.zarr y.npy --missing fill").summary)
    assert (served["loss_mean"], served["missing_chunks"]) == (local["loss_mean"], 1)
