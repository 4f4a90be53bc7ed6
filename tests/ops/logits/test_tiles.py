"""Tiles that are cut otherwise than a provider loads them."""

import numpy as np
import oracle
import pytest
import zarr

import xentcli
from xentcli.ops.logits.provider import Tiles


@pytest.mark.parametrize("with_head", [False, True])
def test_an_output_whose_chunks_never_meet_the_tiles(tmp_path, monkeypatch, with_head):
    random, get, starts = np.random.default_rng(0), Tiles.get, set()
    hidden, head = (random.standard_normal((rows, 4), np.float32) for rows in (64, 50_000))
    zarr.create_array(tmp_path / "x.zarr", data=hidden @ head.T, chunks=(64, 960))
    logits, options = (hidden, {"head": head}) if with_head else (tmp_path / "x.zarr", {})
    roomy = xentcli.softmax(logits, output=True, **options)

    monkeypatch.setattr(Tiles, "get", lambda self, classes: starts.add(classes[0]) or get(self, classes))
    options |= {"chunks": (64, 1001), "memory": "10MiB", "threads": 1}
    tight = xentcli.softmax(logits, output=tmp_path / "p.zarr", **options)
    assert 1001 in starts
    assert tight.bytes_read == roomy.bytes_read
    oracle.assert_same_bits(zarr.open_array(tmp_path / "p.zarr")[...], roomy.output)
