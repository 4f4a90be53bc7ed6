import os

import pytest

from xentcli.stores.io.filesystems import libc


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Names are relative, as users type them."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    """What is synced, and when, is tested in tests/engine."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(libc, "syncfs", lambda descriptor: 0, raising=False)
