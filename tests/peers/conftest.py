"""Tests beside PyTorch, JAX and transformers. `make test-peers` installs all that they need."""

import pytest


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"nothing may be skipped here: {call.excinfo.value}"
    return report
