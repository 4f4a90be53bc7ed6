import command
import numpy as np
import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, holding small logits and labels."""
    random = np.random.default_rng(0)
    np.save(tmp_path / "logits.npy", random.normal(size=(50, 7)).astype(np.float32))
    np.save(tmp_path / "labels.npy", random.integers(0, 7, 50))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path


@pytest.fixture
def xent(folder):
    return command.xent
