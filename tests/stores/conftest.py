import pytest


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Names are relative, as users type them."""
    monkeypatch.chdir(tmp_path)
