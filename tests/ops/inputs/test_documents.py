"""Files of `(positions, classes)` are one sequence each."""

import numpy as np
import oracle
import pytest
from stores import forms

import xentcli
from xentcli.stores.patterns import Joined

LENGTHS = (3, 1, 0, 700, 5)
random = np.random.default_rng(0)
LOGITS = [random.normal(size=(length, 300)).astype(np.float32) for length in LENGTHS]
IDS = [random.integers(0, 300, length) for length in LENGTHS]
LOSSES = [oracle.loss(x, y, shift=True).output if len(y) else y for x, y in zip(LOGITS, IDS, strict=True)]


@pytest.fixture(autouse=True)
def documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, parts in {"x": LOGITS, "y": IDS, "other": [-x for x in LOGITS]}.items():
        np.save(f"{name}.npy", np.concatenate(parts))
        for number, part in enumerate(parts):
            np.save(f"{name}_{number}.npy", part)


@pytest.mark.parametrize("labels", ["y_*.npy", "y.npy"])
@pytest.mark.parametrize("memory", ["600KiB", "64MiB"])
def test_shift_never_crosses_a_file_and_each_has_its_own_sums(labels, memory):
    write = {"sequence_sum": True, "sequence_rows": "rows.npy"}
    result = xentcli.loss("x_*.npy", labels, shift=True, output=True, write=write, memory=memory, strict=True)
    oracle.assert_close(result.output, np.concatenate(LOSSES))
    np.testing.assert_allclose(result.sequence_sum, [float(each.sum()) for each in LOSSES], rtol=1e-6)
    assert np.load("rows.npy").tolist() == [2, 0, 0, 699, 4]


def test_an_output_for_each_file():
    xentcli.loss("x_*.npy", "y.npy", shift=True, output="loss_*.npy", write={"sequence_sum": "sum_*.npy"})
    for number, expected in enumerate(LOSSES):
        np.testing.assert_allclose(np.load(f"loss_{number}.npy"), expected.astype(float), rtol=1e-5)
        np.testing.assert_allclose(np.load(f"sum_{number}.npy"), float(expected.sum()), rtol=1e-6)


def test_compare_ignores_the_last_row_of_each_file():
    assert xentcli.compare("x_*.npy", "other_*.npy", shift=True).ignored == 4


@pytest.mark.parametrize(
    ("job", "inputs"), [(xentcli.loss, ["x.npy", "y_*.npy"]), (xentcli.compare, ["x.npy", "other_*.npy"])]
)
def test_inputs_that_disagree_on_where_a_document_ends(job, inputs):
    with pytest.raises(xentcli.XentError, match="not cut into files alike"):
        job(*inputs, shift=True)
    assert job(*inputs).ignored == 0


@pytest.mark.parametrize("ending", ["npy", "safetensors", "zarr"])
def test_files_with_a_batch_axis_share_bands_and_keep_their_shapes(ending):
    head, lengths = random.normal(size=(500, 300)).astype(np.float32) / 20, [n for n in LENGTHS if n]
    states, ids = ([each[None] for each in parts if len(each)] for parts in (LOGITS, IDS))
    for number, (x, y) in enumerate(zip(states, ids, strict=True)):
        np.savez(f"text_{number}.npz", x=x, y=y)
    names = {name: f"{name}_*.{ending}" for name in ("output", "backprop", "sequence_sum")}
    write = {"sequence_sum": names.pop("sequence_sum")}
    options = {"head": head, "shift": True, "worst": 1, "threads": 1}
    result = xentcli.loss("text_*.npz/x", "text_*.npz/y", write=write, **names, **options)
    assert result.blocks == (len(lengths) if ending == "zarr" else 1)
    for number, (x, y) in enumerate(zip(states, ids, strict=True)):
        alone = xentcli.loss(x, y, output=True, backprop=True, write={"sequence_sum": True}, **options)
        for name in ("output", "backprop", "sequence_sum"):
            found = forms.read(f"{name}_{number}.{ending}")
            (found,) = found.values() if ending == "safetensors" else [found]
            np.testing.assert_allclose(found, getattr(alone, name), rtol=1e-6, strict=True)
        if number == 2:
            assert result.worst == [alone.worst[0] | {"file": "text_2.npz/x"}]


def test_a_bad_label_in_a_file_with_a_batch_axis_is_placed_as_it_is_stored():
    for number, length in enumerate((3, 5)):
        np.savez(f"text_{number}.npz", x=LOGITS[3][None, :length], y=np.arange(length)[None] * 99)
    with pytest.raises(xentcli.XentError, match=r"text_1.npz/y: label 396 at \[0, 4\]"):
        xentcli.loss("text_*.npz/x", "text_*.npz/y")
    with pytest.raises(xentcli.XentError, match="must be a pattern"):
        xentcli.softmax("text_*.npz/x", output="p.npy")


def test_bands_end_with_large_files_so_that_none_is_copied(monkeypatch):
    logits = random.normal(size=(3, 1100, 1000)).astype(np.float32)
    for number, part in enumerate(logits):
        np.save(f"large_{number}.npy", part)
    read, copied = Joined.read, []
    monkeypatch.setattr(
        Joined, "read", lambda self, box, *rest: copied.append(box[0]) or read(self, box, *rest)
    )
    found = xentcli.softmax("large_*.npy", indices=True, threads=1)
    assert found.blocks > 3
    assert all(stop - start < 100 for start, stop in copied)
    np.testing.assert_array_equal(found.indices, logits.argmax(-1).reshape(-1))
