"""`pytest --require sycl` fails the tests that would be skipped for want of SYCL."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="WORD",
        help="fail a test that cannot be set up, if WORD is in its name or in that of one of its fixtures",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and call.when == "setup":
        names = " ".join([item.nodeid, *item.fixturenames])
        if word := next((word for word in item.config.getoption("require") if word in names), None):
            report.outcome, report.longrepr = "failed", f"{word} is required here: {call.excinfo.value}"
    return report
