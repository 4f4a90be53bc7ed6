import numpy as np
import pytest

from xentcli.backends.cpu import CpuBackend, describe
from xentcli.backends.protocol import RowMath, Rows, Tile
from xentcli.errors import XentError


def test_the_best_instruction_set_is_the_default(core, monkeypatch):
    monkeypatch.delenv("XENT_CPU_PATH", raising=False)
    assert CpuBackend().device == core.usable[0]
    assert core.device in describe()


def test_an_unknown_instruction_set_is_refused(core, monkeypatch):
    monkeypatch.setenv("XENT_CPU_PATH", "mmx")
    with pytest.raises(XentError, match=f"mmx.*{core.device}"):
        CpuBackend()


def test_a_buffer_of_the_wrong_size_is_refused(core):
    logits = np.zeros((2, 3, 1), np.float32)
    with pytest.raises(ValueError, match="12 bytes in place of 24"):
        core.whole(RowMath("none", 3, logits.dtype), Rows(2, 1), Tile(0, logits, None, logits[:1].copy()))
