import sys

import pytest

pytest.register_assert_rewrite("engine.harness")

from engine.buckets import s3, s3_server  # noqa: E402, F401
from engine.harness import Launcher, Workplace, write_inputs  # noqa: E402

# The launcher forks, and reads /proc.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    started = Launcher(tmp_path_factory.mktemp("logs"))
    yield started
    started.close()


@pytest.fixture(scope="session")
def engine_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder


@pytest.fixture
def xent(launcher, engine_inputs, tmp_path):
    return Workplace(launcher, engine_inputs, tmp_path.resolve() / "work")
