import math
import os

import pytest
from hypothesis import settings

pytest_plugins = [
    "tests.support.configuration",
    "tests.support.accounts",
    "tests.support.databases",
    "tests.support.engine",
    "tests.support.gateway",
    "tests.support.joining",
    "tests.support.real",
    "tests.support.serve",
    "tests.support.simulated.engine",
]

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every server and browser, so there a skipped test is a failed one."""
    report = yield
    if report.skipped and os.environ.get("LLMFLOW_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"may not be skipped here: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _no_earlier_rebuild(monkeypatch):
    """For a while after an erasure has rebuilt SQLite, the process counts no budget as stale."""
    monkeypatch.setattr("llmflow.core.db.compaction.rebuilds._ended_at", -math.inf)
