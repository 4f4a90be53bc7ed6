import shutil
import sys

import pytest

pytest.register_assert_rewrite("engine.harness")

from engine.buckets import s3, s3_server  # noqa: E402, F401
from engine.harness import Launcher, Workplace, write_inputs  # noqa: E402

# The launcher forks, and reads /proc.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def launchers(tmp_path_factory):
    """The second is for jobs that need large libraries, which slow every later fork."""
    started = [Launcher(tmp_path_factory.mktemp("logs")) for _ in range(2)]
    yield started
    for each in started:
        each.close()


@pytest.fixture(scope="session")
def engine_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder


@pytest.fixture
def xent(launchers, engine_inputs, tmp_path, request):
    # The long inputs take time to copy, and room to keep.
    has_long = "long." in request.path.read_text()
    inputs = [path for path in engine_inputs.iterdir() if has_long or path.stem != "long"]
    yield Workplace(launchers, inputs, tmp_path.resolve() / "work")
    shutil.rmtree(tmp_path, ignore_errors=True)
