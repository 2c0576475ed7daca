"""Tests the dashboard's page when there is little to show, or the cluster cannot be reached."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.support.control_client import Control, cluster_file, shape

WORKER = {"resources": {"CPU": 1}}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_file(WORKER), "--dashboard")


def test_an_empty_cluster_says_so_and_then_shows_a_failing_launch(cluster, open_tab):
    page = open_tab(cluster).page
    expect(page.locator("#waiting")).to_contain_text("Nothing is waiting")
    expect(page.locator("#instances")).to_contain_text("No instance has been launched")
    # A file where the provider keeps its records makes every launch fail.
    obstacle = cluster.state_dir / "instances"
    obstacle.touch()
    control = Control(cluster.address, cluster.token)
    group = control.CreateGroup(bundles=[shape(CPU=1)]).group
    expect(page.locator("#waiting")).to_contain_text("LAUNCH_FAILING")
    expect(page.locator("#instances")).to_contain_text("Launches of worker fail: cannot start")
    control.RemoveGroup(group_id=group.id)
    obstacle.unlink()


def test_an_expired_sign_in_says_how_to_sign_in_and_notices_when_it_is_done(cluster, open_tab):
    tab = open_tab(cluster)
    tab.expects_failed_requests = True
    expect(tab.page.locator(".mode")).to_have_text("Live")
    tab.context.clear_cookies()
    expect(tab.page.get_by_role("alert")).to_contain_text("roost dashboard --link")
    tab.context.request.get(cluster.started["dashboard"]["link"])
    expect(tab.page.get_by_role("alert")).to_be_empty()


def test_what_is_shown_of_an_unreachable_cluster_is_marked_stale(cluster, open_tab):
    tab = open_tab(cluster)
    tab.expects_failed_requests = True
    page, alert = tab.page, tab.page.get_by_role("alert")
    expect(page.locator("#waiting h2")).to_have_text("Nothing is waiting")
    (gcs,) = [each for each in cluster.started["services"] if each["role"] == "gcs"]
    os.kill(gcs["pid"], signal.SIGSTOP)
    try:
        expect(alert).to_contain_text("The cluster cannot be reached.What you see is stale")
        expect(page.locator(".mode")).to_have_text("Not live")
        expect(page.locator("#waiting h2")).to_contain_text("nothing was waiting")
        expect(page.locator(".node h3", has_text="head")).to_be_visible()
    finally:
        os.kill(gcs["pid"], signal.SIGCONT)
    expect(page.locator(".mode")).to_have_text("Live")
    expect(alert).to_be_empty()

    assert cluster.roost("down").returncode == 0
    expect(alert).to_contain_text("service does not answer. See if roost status does")
