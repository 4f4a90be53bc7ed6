"""Options that turn skips into failures, so that a missing backend cannot pass for a working one."""

import compileall

import cuda_emulator
import pytest

import xentcli


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="WORD",
        help="fail a test that cannot be set up, if WORD is in its name or in that of one of its fixtures",
    )
    parser.addoption(
        "--cuda",
        choices=("gpu", "emulator"),
        help="run only the tests of the cuda backend, on that, and fail any that skips",
    )


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
    compileall.compile_dir(xentcli.__path__[0], quiet=1)
    if config.getoption("cuda") == "emulator":
        cuda_emulator.install()


def pytest_collection_modifyitems(config, items):
    cuda = config.getoption("cuda")

    def is_wanted(item):
        cannot_run = "real_gpu" if cuda == "emulator" else "emulator"
        if item.get_closest_marker(cannot_run):
            return False
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = [each for each in parameters if isinstance(each, str)]
        is_parameter = "cuda" in names and {"backend", "device_backend"} & set(item.fixturenames)
        return not cuda or is_parameter or "gpu" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("cuda") and not item.get_closest_marker("real_gpu"):
        report.outcome, report.longrepr = "failed", f"no CUDA test may be skipped: {call.excinfo.value}"
    elif report.skipped and call.when == "setup":
        names = " ".join([item.nodeid, *item.fixturenames])
        if word := next((word for word in item.config.getoption("require") if word in names), None):
            report.outcome, report.longrepr = "failed", f"{word} is required here: {call.excinfo.value}"
    return report
