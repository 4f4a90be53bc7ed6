"""Files of `(positions, classes)` are one sequence each."""

import numpy as np
import oracle
import pytest

import xentcli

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
