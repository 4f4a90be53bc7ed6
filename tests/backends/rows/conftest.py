"""These tests hold every backend to the protocol, below the public calls; `-k numpy` selects one."""

import pytest
from conformance.conftest import backend  # noqa: F401

from xentcli.backends import open_backend


@pytest.fixture
def kernels(backend):  # noqa: F811
    return open_backend(backend.name, 0)
