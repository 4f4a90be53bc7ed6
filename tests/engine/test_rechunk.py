"""Layouts that lie across each other cost no more than a few passes."""

import os
import pickle
import tempfile
from collections import Counter
from math import prod

import numpy as np
import oracle
import pytest
import zarr
from stores.forms import sample

import xentcli
from xentcli.engine.plan import Budget
from xentcli.engine.rechunk import Rechunked, uncrossed
from xentcli.stores.boxes import extent, index
from xentcli.stores.buffers import Buffers
from xentcli.stores.inputs import open_parts
from xentcli.stores.io.folders import LocalFolder

SIDE = 2100


def stored(path, array, chunks, **settings):
    zarr.create_array(path, data=array, chunks=chunks, **settings)
    return open_parts(str(path), "input").joined()


@pytest.mark.parametrize("has_room", [True, False])
def test_any_box_reads_the_same(tmp_path, monkeypatch, has_room):
    array = sample((13, 9, 17))
    array[:, :2, 3:6] = 0
    source = stored(tmp_path / "x.zarr", array, (13, 2, 3))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "absent"))
    original = Rechunked(source, (2, 4, 17), Budget(8 * 700, 1))
    rng = np.random.default_rng(0)
    for rechunked in (original, pickle.loads(pickle.dumps(original))) * 10:
        box = tuple(tuple(sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in array.shape)
        holes = rechunked.read(box, out := np.empty(extent(box), array.dtype), Buffers(), "")
        oracle.assert_same_bits(out, array[index(box)])
        expected = source.read(box, out, Buffers(), "")
        assert sum(each.starting_in(box) for each in holes) == sum(e.starting_in(box) for e in expected)
    assert os.listdir(tmp_path) == ["x.zarr"]


def test_rows_with_columns_read_each_chunk_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (np.resize(sample((1013,), seed=seed), (SIDE, SIDE)) for seed in (0, 1))
    sources = [stored("rows.zarr", first, (64, SIDE)), stored("columns.zarr", second, (SIDE, 64))]
    assert uncrossed(sources[:1] * 2, None, Budget(40 << 20, 2)) == sources[:1] * 2
    fetched, fetch = Counter(), LocalFolder.fetch_chunks

    def counting(folder, requests):
        fetched.update(folder.path(request.key) for request in requests)
        return fetch(folder, requests)

    monkeypatch.setattr(LocalFolder, "fetch_chunks", counting)
    options = {"memory": "40MiB", "threads": 2}
    kl = xentcli.compare("columns.zarr", "rows.zarr", output=True, **options).output
    xentcli.update("rows.zarr", "columns.zarr", op="sub", output="a.npy", **options)
    xentcli.update("columns.zarr", "rows.zarr", op="sub", output="b.zarr", compression="none", **options)
    assert set(fetched.values()) == {3}
    oracle.assert_kl_close(kl[::50], oracle.compare(second[::50], first[::50]).output)
    oracle.assert_same_bits(np.load("a.npy"), first - second)
    oracle.assert_same_bits(zarr.open_array("b.zarr")[...], second - first)


def test_fortran_order_is_not_written_element_by_element(tmp_path, monkeypatch):
    logits = np.asfortranarray(sample((10, 5, 5, 5, 5, 5, 5)))
    np.save(tmp_path / "x.npy", logits)
    writes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: writes.append(1) or pwrite(*arguments))
    xentcli.softmax(tmp_path / "x.npy", axis=3, output=tmp_path / "p.npy", memory="1MiB", threads=1)
    oracle.assert_close(np.load(tmp_path / "p.npy")[::9], oracle.softmax(logits[::9], axis=3))
    assert 0 < len(writes) < prod(logits.shape) / 20
