"""These tests skip what the machine lacks, unless TEST_SKIP_NOTHING is set, as it is in CI."""

import os

import pytest


def _fail_if_skipped(report):
    if os.environ.get("TEST_SKIP_NOTHING") and report.skipped:
        report.outcome, report.longrepr = "failed", f"it would be skipped: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
