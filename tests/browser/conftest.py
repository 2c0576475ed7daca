"""Fixtures for tests in Chromium. A test fails at teardown if its tab has collected any fault."""

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import NAMES, Tab, find_chromium, running_chromium

expect.set_options(timeout=30_000)


# The browser lasts only for a module, as Playwright's event loop would break others' async tests.
@pytest.fixture(scope="module", autouse=True)
def browser():
    if not find_chromium():
        pytest.skip(f"needs one of {', '.join(NAMES)} on PATH")
    with running_chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """Give a function that opens a cluster's dashboard.

    `options` go to Playwright's `new_context`.
    """
    tabs = []

    def open_tab(cluster, fragment="", **options):
        tabs.append(Tab(browser, cluster.started["dashboard"]["link"] + fragment, **options))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
