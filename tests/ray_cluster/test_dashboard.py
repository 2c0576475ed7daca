"""Tests `roost dashboard --ray` as a process: its guard, its load on Ray, and Ray's outages."""

import threading
from urllib.parse import urlsplit

import pytest

from roost.core.model.errors import InvalidInput
from roost.ray_cluster import connection as calls
from roost_cli.definitions.services import dashboard
from tests.ray_cluster.replay import only
from tests.ray_cluster.watching import file_of, start_dashboard
from tests.support.dashboard_client import Viewer
from tests.support.metrics import samples
from tests.support.waiting import wait_until


def metrics(viewer):
    return [(each.name, each.value) for each in samples(viewer.get("/metrics").text)]


def test_it_is_guarded_and_viewers_add_no_load(replay, sandbox):
    ray = replay("max_workers", token="rays-own")
    sandbox.env["RAY_AUTH_TOKEN"] = "rays-own"
    options = "--cluster", file_of("mixed")
    process, access = start_dashboard(sandbox, ray.address, *options, pause_s=3600)
    assert urlsplit(access["url"]).hostname == "127.0.0.1"
    viewer = Viewer(access["url"], access["key"])
    assert only(viewer.ask("/api/status").json())["reason"] == "MAX_WORKERS"
    calls_made = len(ray.headers)
    for path in ("/", "/api/status", "/metrics", "/static/source.js"):
        assert viewer.get(path).status == 200
        assert "rays-own" not in viewer.get(path).text
        for secret in (None, "rays-own"):
            assert "--link --ray ADDRESS" in Viewer(access["url"], secret).get(path).error
        assert viewer.get(path, Host="other.example").status == 403
        assert viewer.get(path, "POST").status == 405
    for path in ("/api/history", "/api/timeline", "/api/jobs/"):
        assert viewer.get(path).status == 404
    assert len(ray.headers) == calls_made

    process.terminate()
    assert access["key"] not in "".join(process.communicate())
    assert process.returncode == 0
    assert "start one with" in sandbox.roost("dashboard", "--link", "--ray", ray.address).stderr
    assert start_dashboard(sandbox, ray.address)[1]["key"] == access["key"]


def test_it_says_when_ray_is_away_or_frozen_and_recovers(replay, sandbox):
    ray = replay("busy")
    replies, ray.replies = ray.replies, {}
    _, access = start_dashboard(sandbox, ray.address, overdue_s=0.3)
    viewer = Viewer(access["url"], access["key"])

    def expect_outage(words):
        wait_until(lambda: words in viewer.get("/api/status").json().get("error", ""))
        assert metrics(viewer) == [("roost_up", 0)]

    def expect_recovery():
        wait_until(viewer.answers)
        wait_until(lambda: any(n == "roost_waiting" and value for n, value in metrics(viewer)))

    expect_outage("is not the GCS of a Ray")
    ray.replies = replies
    expect_recovery()
    thawed = threading.Event()
    ray.before_status = lambda *_: thawed.wait()
    try:
        expect_outage("is overdue")
    finally:
        thawed.set()
    expect_recovery()
    ray.reply(calls.VERSION).version = "3.0.0"
    ray.drop(calls.STATUS)
    expect_outage("runs Ray 3.0.0")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ray": "127.0.0.1:1", "address": "127.0.0.1:2"}, "give one"),
        ({"cluster": file_of("mixed")}, "--cluster needs --ray"),
        ({"ray": "127.0.0.1:1", "cluster": file_of("mixed"), "link": True}, "drop --cluster"),
        ({"ray": "ray://127.0.0.1:1", "link": True}, "is Ray Client's"),
    ],
)
def test_options_that_do_not_go_together(options, words):
    with pytest.raises(InvalidInput, match=words):
        dashboard(**options)
