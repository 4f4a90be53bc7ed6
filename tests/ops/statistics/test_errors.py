"""Standard errors: against a bootstrap, and however blocks and bands cut the sequences."""

import pickle

import numpy as np
import oracle
import pytest
import zarr
from conformance.samples import write_zarr
from conformance.test_ranking import documents, noisy

import xentcli
from xentcli.ops.passes.rows import RowPass

BUDGETS = [{}, {"memory": "600KiB", "threads": 1}, {"memory": "2MiB", "threads": 3}]


def test_they_agree_with_a_bootstrap_over_documents(tmp_path):
    x, labels = documents((300, 40), 6)
    labels[np.arange(40) >= np.random.default_rng(1).integers(3, 41, (300, 1))] = -100
    near, far, counts = noisy(x, 0.3, 1), noisy(x, 0.32, 2), (labels >= 0).sum(-1)
    picks = np.random.default_rng(2).integers(300, size=(4000, 300))

    def resampled(values):
        return float((values.astype(float).sum(-1)[picks].sum(-1) / counts[picks].sum(-1)).std())

    losses = oracle.loss(x, labels).output
    assert xentcli.loss(x, labels).loss_stderr == pytest.approx(resampled(losses), rel=0.04)
    # Taking the rows for independent would be far off.
    assert resampled(losses) > 2 * losses[labels >= 0].std() / np.sqrt(counts.sum())
    one, other = (oracle.compare(x, each, labels=labels).output for each in (near, far))
    best, second = sorted(xentcli.compare(x, near, far, labels=labels).candidates, key=lambda c: c["kl_mean"])
    assert best["kl_stderr"] == pytest.approx(resampled(min(one, other, key=np.sum)), rel=0.04)
    assert second["difference_stderr"] == pytest.approx(resampled(other - one), rel=0.04)


@pytest.mark.parametrize("layout", ["in C order", "in Fortran order", "chunked", "classes first", "by file"])
def test_they_do_not_depend_on_the_cut(tmp_path, layout):
    x, labels = documents((4, 6, 1800), 3)
    plain, options = oracle.loss(x, labels), {"axis": -1}
    if layout == "in Fortran order":
        np.save(x := tmp_path / "x.npy", np.asfortranarray(documents((4, 6, 1800), 3)[0]))
    elif layout == "chunked":
        x = write_zarr(tmp_path / "x.zarr", x, (3, 4, 250, 3))
    elif layout == "classes first":
        x, options = write_zarr(tmp_path / "x.zarr", np.moveaxis(x, -1, 0), (1, 2, 5, 400)), {"axis": 0}
    elif layout == "by file":
        for number, part in enumerate(x):
            np.save(tmp_path / f"x{number}.npy", part[None])
        x, options = tmp_path / "x*.npy", {"output": tmp_path / "loss*.npy", "overwrite": True}
    first, *others = (xentcli.loss(x, labels, **options, **budget) for budget in BUDGETS)
    assert first.loss_stderr == pytest.approx(oracle.standard_error(plain.output, plain.live), rel=1e-5)
    assert [each.loss_stderr for each in others] == pytest.approx([first.loss_stderr] * 2, rel=1e-12)
    assert others[0].blocks > 1


@pytest.mark.parametrize("options", [{}, {"shift": True}, {"output": "loss*.npy", "overwrite": True}])
def test_each_file_of_positions_is_a_sequence(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    lengths = np.array([5000, 3, 0, 700, 1, 9000, 40, 41, 2, 300, 7, 1200, 0])
    x, labels = documents((len(lengths), lengths.max()), 3)
    labels[np.arange(lengths.max()) >= lengths[:, None]] = -100
    other = noisy(x, 0.3, 1)
    for number, length in enumerate(lengths):
        for name, values in {"x": x, "y": labels, "z": other}.items():
            np.save(f"{name}{number}.npy", values[number, :length])
    plain = oracle.loss(x, labels, shift="shift" in options)
    first, *others = (xentcli.loss("x*.npy", "y*.npy", **options, **budget) for budget in BUDGETS)
    assert first.stderr_unit == "sequence"
    assert first.loss_stderr == pytest.approx(oracle.standard_error(plain.output, plain.live), rel=1e-5)
    assert [each.loss_stderr for each in others] == pytest.approx([first.loss_stderr] * 2, rel=1e-12)
    if not options:
        same, worse = xentcli.compare("x*.npy", "x*.npy", "z*.npy", labels="y*.npy", memory="2MiB").candidates
        assert (same["difference"], same["difference_stderr"]) == (0, 0)
        expected = oracle.compare(x, other, labels=labels).kl_stderr
        assert worse["difference_stderr"] == pytest.approx(expected, rel=1e-4)


def test_sequences_go_on_past_the_chunks_that_are_skipped(tmp_path):
    x, labels = documents((24, 600), 3)
    stored = zarr.create_array(tmp_path / "x.zarr", shape=x.shape, chunks=(6, 200, 3), dtype="f4")
    present = np.ones((24, 600), bool)
    present[:6, 200:400] = present[6:12, 400:] = present[18:] = False
    stored[...] = np.where(present[..., None], x, 0)
    plain = oracle.loss(x, labels, mask=present)
    for budget in BUDGETS:
        result = xentcli.loss(tmp_path / "x.zarr", labels, missing="skip", per_file=True, **budget)
        assert result.loss_stderr == pytest.approx(oracle.standard_error(plain.output, plain.live), rel=1e-5)
        assert result.files[0]["ignored"] == result.ignored == (~plain.live).sum()


def test_what_is_kept_does_not_grow_with_the_sequences(tmp_path, monkeypatch):
    sizes, merge = [], RowPass.merge

    def measured(self, earlier, later):
        sizes.append(len(pickle.dumps(merged := merge(self, earlier, later))))
        return merged

    monkeypatch.setattr(RowPass, "merge", measured)
    largest = []
    for sequences in (200, 2000):
        x, labels = documents((sequences, 400), 3)
        x = write_zarr(tmp_path / f"{sequences}.zarr", x, (50, 100, 3))
        assert xentcli.loss(x, labels, memory="300KiB", threads=1).blocks >= sequences // 25
        largest.append(max(sizes))
    assert largest[1] < 1.1 * largest[0]


@pytest.mark.parametrize("source", ["chunks", "head"])
def test_class_weights_leave_the_error_of_dense_labels_alone(tmp_path, source):
    random = np.random.default_rng(3)
    hidden, head = random.standard_normal((12, 9, 8), "f4"), random.standard_normal((3000, 8), "f4")
    soft, options = random.dirichlet([0.1] * 3000, (12, 9)), {"backprop": True, "mask": hidden[..., 0] < 1}
    x = hidden if source == "head" else write_zarr(tmp_path / "x.zarr", hidden @ head.T, (5, 4, 700))
    options |= {"head": head} if source == "head" else {}
    weighted = xentcli.loss(x, soft, class_weights=random.uniform(0, 9, 3000), **options)
    assert weighted.loss_stderr == pytest.approx(xentcli.loss(x, soft, **options).loss_stderr, rel=1e-6)
