"""Tests the section "Cost" in Chromium, on a recorded hour."""

import pytest
from playwright.sync_api import expect

from tests.browser.recorded import HOUR_MS, recorded_cluster
from tests.support.sample_history import START_MS, VirtualLog
from tests.unit.core.bill.sums import priced_cluster


def an_hour():
    """Return a log in which a job holds half of a node, and a detached actor a quarter."""
    node_type = {"resources": {"CPU": 8, "GPU": 4}, "min_workers": 1, "max_workers": 1}
    cluster = priced_cluster(gpu=node_type | {"price": 12})
    cluster.provider.start_ms = 0
    cluster.actor("trainer", {"GPU": 2}, job="train")
    cluster.actor("cache", {"CPU": 2}, detached=True)
    cluster.wait(1)
    cluster.now_ms = START_MS + HOUR_MS
    return VirtualLog(cluster)


@pytest.fixture(scope="module")
def cluster():
    with recorded_cluster(an_hour()) as cluster:
        yield cluster


def test_the_cost_is_shown_by_job_and_by_type_for_the_charts_span(cluster, open_tab):
    tab = open_tab(cluster)
    section = tab.page.get_by_role("region", name="Cost")
    rows = section.locator("tbody tr")
    expect(rows).to_have_text(
        [
            "train$6.002.000.5050%",
            "cachedetached$3.000.000.2525%",
            "Idle$3.002.001.2525%",
            "Total$12.004.002.00",
        ]
    )
    expect(section).to_contain_text("No price is set for head")
    section.get_by_label("Cost by").select_option("queue")
    expect(rows.first).to_contain_text("default$9.00")
    tab.page.get_by_label("Span").select_option(label="Last 10 minutes")
    section.get_by_label("Cost by").select_option("type")
    tab.page.reload()
    expect(rows.first).to_contain_text("gpu$1.50idle: $0.50")
    expect(rows.nth(1)).to_contain_text("headno price")
    tab.page.get_by_label("Span").select_option(label="Last 24 hours")
    expect(section).to_contain_text("no earlier history is kept")
