"""Tests the dashboard's routes and request guard, against a control plane with scripted answers."""

import asyncio
import contextlib
import itertools
import json
import queue
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from roost.state_dir.dashboard_key import cookie_name, read_only_key
from roost.v1 import control_plane_pb2 as api
from roost.v1 import control_plane_pb2_grpc
from roost.v1.status_pb2 import Node
from roost_dashboard.control_plane_client import ControlPlaneClient
from roost_dashboard.errors import HttpError
from roost_dashboard.routes import MAX_OPEN_QUESTIONS
from roost_dashboard.shared_cache import SharedCache
from tests.support.dashboard_client import Viewer, read
from tests.support.redis import taken_port
from tests.support.sandbox import Sandbox
from tests.support.waiting import wait_until

TOKEN = "the-clusters-token"
KEY = read_only_key(TOKEN)
COOKIE = f"{cookie_name(TOKEN)}={KEY}"
PATHS = ["/", "/static/index.html", "/api/status", "/api/history", "/api/timeline", "/metrics"]


class Plane(control_plane_pb2_grpc.ControlPlaneServicer):
    def __init__(self):
        # For each question that is left unanswered, an event that is set when it is cancelled.
        self.unanswered = queue.Queue()
        self.asked = None

    def GetStatus(self, request, context):
        nodes = [Node(id=f"<n{index}>", total={"CPU": 2}) for index in range(50)]
        return api.GetStatusResponse(time_ms=request.at.unix_ms, nodes=nodes)

    def GetHistory(self, request, context):
        if request.id in grpc.StatusCode.__members__:
            context.abort(grpc.StatusCode[request.id], "its own words")
        if request.id == "slow":
            context.add_callback((ended := threading.Event()).set)
            self.unanswered.put(ended)
            ended.wait()
        self.asked = request
        return api.GetHistoryResponse()

    def GetTimeline(self, request, context):
        self.asked = request
        return api.GetTimelineResponse()

    def GetMetrics(self, request, context):
        return api.GetMetricsResponse(text="roost_nodes 50\n")


@pytest.fixture(scope="module")
def plane():
    plane, server = Plane(), grpc.server(ThreadPoolExecutor(2 * MAX_OPEN_QUESTIONS))
    control_plane_pb2_grpc.add_ControlPlaneServicer_to_server(plane, server)
    plane.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield plane
    server.stop(0).wait()


def serve(sandbox, address, *options):
    """Start a dashboard, and return its process and its URL."""
    process = sandbox.spawn_roost(
        "dashboard", "--address", address, *options, env={"ROOST_TOKEN": TOKEN}
    )
    return process, json.loads(process.stderr.readline())["url"]


@pytest.fixture(scope="module")
def url(plane):
    with contextlib.closing(Sandbox()) as sandbox:
        yield serve(sandbox, plane.address, "--allow-host", "Roost.example")[1]


@pytest.fixture
def viewer(url):
    return Viewer(url, KEY)


@pytest.mark.parametrize("path", [*PATHS, "/nowhere"])
def test_every_route_needs_the_key_or_the_token(url, path):
    for wrong in ({}, {"Authorization": f"Bearer {KEY[:-1]}"}, {"Cookie": f"{COOKIE}é"}):
        refused = Viewer(url).get(path, **wrong)
        assert (refused.status, "roost dashboard --link" in refused.error) == (401, True)
    expected = 200 if path in PATHS else 404
    assert Viewer(url, KEY).get(path).status == expected
    assert Viewer(url, TOKEN).get(path).status == expected
    assert Viewer(url).get(path, Cookie=f"other=1; {COOKIE}").status == expected


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "OPTIONS"])
def test_no_method_or_path_gets_round_a_check(url, viewer, method):
    for path in (*PATHS, "/nowhere"):
        assert Viewer(url).get(path, method).status == 401, path
        assert viewer.get(path, method, Host="other.example").status == 403, path
        assert viewer.get(path, method, Origin="https://other.example").status == 403, path


def test_the_link_sets_a_cookie_and_leaves_the_address_bar(url):
    reply = Viewer(url).get(f"/?key={KEY}&view=nodes")
    assert (reply.status, reply.headers["location"]) == (303, "./?view=nodes")
    cookie, *attributes = reply.headers["set-cookie"].split("; ")
    assert cookie == COOKIE
    assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
    assert "Secure" not in attributes
    proxied = Viewer(url).get(f"/?key={KEY}", X_Forwarded_Proto="https")
    assert "Secure" in proxied.headers["set-cookie"]
    assert cookie_name(TOKEN) != cookie_name("another cluster's")


def test_a_link_of_another_cluster_signs_nobody_in_or_out(url):
    refused = Viewer(url).get("/?key=old", Accept="text/html")
    assert (refused.status, refused.headers.get_content_type()) == (401, "text/plain")
    assert "this link is not for this cluster" in refused.text
    kept = Viewer(url).get("/?key=old", Cookie=COOKIE)
    assert (kept.status, kept.headers["set-cookie"]) == (303, None)
    assert Viewer(url).get(f"/api/status?key={KEY}").status == 401


def test_only_known_names_are_answered(viewer):
    for host in ("localhost:9", "[::1]:8265", "10.1.2.3", "roost.example", "ROOST.example.:443"):
        assert viewer.get("/api/status", Host=host).status == 200, host
    for host in (
        "other.example",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "a@::1",
        "",
    ):
        refused = viewer.get(f"/?key={KEY}", Host=host)
        assert (refused.status, "--allow-host" in refused.error) == (403, True), host


def test_only_its_own_pages_are_answered(viewer):
    for origin in (viewer.url, "https://roost.example"):
        assert viewer.get("/api/status", Origin=origin).status == 200, origin
    for origin in ("https://other.example", "http://127.0.0.1:1", "null", ""):
        assert viewer.get("/api/status", Origin=origin).status == 403, origin
    neighbour = viewer.get("/", Host="roost.example:8265", Origin="http://roost.example:81")
    assert neighbour.status == 403


def test_every_reply_has_the_security_headers(viewer):
    replies = [viewer.get(path) for path in (*PATHS, "/nowhere", f"/?key={KEY}")]
    for reply in (*replies, Viewer(viewer.url).get("/")):
        policy = reply.headers["content-security-policy"]
        sources = {word for rule in policy.split("; ") for word in rule.split()[1:]}
        assert sources == {"'self'", "'none'"}
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert reply.headers["x-content-type-options"] == "nosniff"
        assert reply.headers["referrer-policy"] == "no-referrer"


def test_it_only_reads_and_only_its_own_files(viewer):
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert viewer.get("/api/status", method).status == 405
        assert Viewer(viewer.url).get(f"/?key={KEY}", method).status == 401
    for path in ("/static/../guard.py", "/static/%2e%2e/guard.py", "/static/%00", "/static/"):
        assert (reply := viewer.get(path)).status == 404
        assert "nothing at this path" in reply.error


def test_questions_reach_the_cluster_and_answers_are_plain_json(viewer, plane):
    reply = viewer.get("/api/status?at=1700000000000", Accept_Encoding="gzip")
    assert reply.headers["content-encoding"] == "gzip"
    assert reply.json()["time_ms"] == 1700000000000
    node = reply.json()["nodes"][0]
    assert (node["id"], node["total"], node["idle_s"]) == ("<n0>", {"CPU": 2}, None)
    viewer.get("/api/history?id=caf%C3%A9&until=7&since=&limit=3")
    assert plane.asked == api.GetHistoryRequest(id="café", until={"unix_ms": 7}, limit=3)
    viewer.get("/api/timeline?since=0&max_points=9")
    assert plane.asked == api.GetTimelineRequest(since={"unix_ms": 0}, max_points=9)
    assert "roost_up 1.0\nroost_nodes 50\n" in viewer.get("/metrics").text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("status?at=noon", 400, "at is 'noon'"),
        ("status?at=-1", 400, "Unix epoch"),
        (f"status?at={2**63}", 400, "Unix epoch"),
        (f"timeline?max_points={2**32}", 400, "max_points"),
        ("status?time=1", 400, "no parameter 'time'"),
        ("history?id=NOT_FOUND", 404, "its own words"),
        ("history?id=OUT_OF_RANGE", 400, "its own words"),
        ("history?id=UNAVAILABLE", 503, "its own words"),
        ("history?id=UNAUTHENTICATED", 502, "refused the token"),
    ],
)
def test_an_error_is_plain_words_with_a_fitting_status(viewer, path, status, words):
    reply = viewer.get(f"/api/{path}")
    assert (reply.status, words in reply.error) == (status, True), reply.text


def test_open_questions_are_bounded_and_end_when_their_viewers_leave(viewer, plane):
    connections = [viewer.send("/api/history?id=slow") for _ in range(MAX_OPEN_QUESTIONS)]
    cancelled = [plane.unanswered.get(timeout=60) for _ in connections]
    assert viewer.get("/api/history").status == 429
    assert viewer.get("/api/status").status == 200
    for connection in connections:
        connection.close()
    wait_until(lambda: all(event.is_set() for event in cancelled))
    wait_until(lambda: viewer.get("/api/history").status == 200)


def test_it_stops_cleanly_with_a_question_open_and_logs_no_secret(sandbox, plane):
    process, url = serve(sandbox, plane.address)
    assert Viewer(url).get(f"/?key={KEY}").status == 303
    probe = sys.executable, "-m", "roost_dashboard.health_check", url.rpartition(":")[2]
    assert sandbox.run(*probe).returncode == 0
    connection = Viewer(url, TOKEN).send("/api/history?id=slow")
    plane.unanswered.get(timeout=60)
    process.send_signal(signal.SIGTERM)
    assert read(connection).status == 503
    assert (*process.communicate(), process.returncode) == ("", "", 0)
    assert "no dashboard answers" in sandbox.run(*probe).stderr


def test_bad_options_are_named(sandbox, plane):
    env = {"ROOST_TOKEN": TOKEN, "ROOST_ADDRESS": plane.address}
    with taken_port() as port:
        for options, status, words in (
            (["--port", port], 1, f"cannot listen on 127.0.0.1:{port}"),
            (["--allow-host", "*"], 2, "--allow-host takes one name"),
            (["--address", "head"], 2, "HOST:PORT"),
            (["--link", "--url", "https://me:secret@a"], 2, "--url must be like"),
            (["--link"], 1, "lists no dashboard"),
        ):
            done = sandbox.roost("dashboard", *options, env=env)
            assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    link = sandbox.roost("dashboard", "--link", "--url", "https://a.example/roost/", env=env)
    assert link.stdout == f"https://a.example/roost/?key={KEY}\n"


async def test_a_call_that_hangs_ends_when_another_gcs_leads(plane, monkeypatch, tmp_path):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    leader = plane.address

    async def find():
        return leader

    cluster = ControlPlaneClient(find, TOKEN)
    asking = asyncio.create_task(cluster.ask("GetHistory", api.GetHistoryRequest(id="slow"), 900))
    cancelled = await asyncio.to_thread(plane.unanswered.get, timeout=60)
    leader = "127.0.0.1:1"
    with pytest.raises(HttpError, match="leader has changed"):
        await asking
    await cluster.close()
    assert cancelled.wait(60)


async def test_viewers_share_one_answer_until_it_is_old(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("roost_dashboard.shared_cache.time", clock)
    answers = itertools.count()

    async def ask():
        await asyncio.sleep(0)
        return next(answers)

    cache = SharedCache(ask)
    assert await asyncio.gather(*(cache.get() for _ in range(100))) == [0] * 100
    assert await cache.get() == 0
    clock.monotonic = lambda: 1
    assert await cache.get() == 1


async def test_an_answer_that_is_too_slow_for_one_viewer_serves_the_next(monkeypatch):
    monkeypatch.setattr("roost_dashboard.shared_cache.ANSWER_TIMEOUT_S", 0)
    answer = asyncio.get_running_loop().create_future()
    cache = SharedCache(lambda: answer)
    with pytest.raises(HttpError, match="has not answered"):
        await cache.get()
    monkeypatch.undo()
    answer.set_result("late")
    assert await cache.get() == "late"
