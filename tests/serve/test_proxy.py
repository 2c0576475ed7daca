"""Tests the HTTP proxy, on a real cluster."""

import asyncio
import contextlib
import http.client
import itertools
import os
import select
import signal
import socket
import tracemalloc
from pathlib import Path

import pytest
from starlette.datastructures import Headers
from starlette.responses import StreamingResponse

import roost
from roost import serve
from roost.net.http_server import HttpLimits
from roost.serve._client.proxy_lifecycle import PROXY_NAME
from roost.serve._http.bodies import BodyBudget, RequestBody, RequestRejected
from roost.serve.config import HTTPOptions
from roost.serve.exceptions import RayServeException
from tests.serve.web import Web, free_port, reply_of
from tests.support.driving import cluster_of, driving, is_gone, script
from tests.support.waiting import wait_until

MAX_BODY_BYTES = 2**20


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 16}))
    with driving(cluster):
        yield cluster


@pytest.fixture(scope="module")
def web(cluster):
    port = free_port()
    serve.start(http_options=HTTPOptions(port=port, max_body_bytes=MAX_BODY_BYTES))
    serve.run(Site.bind(), name="site", route_prefix="/site")
    return Web(port)


async def until_exists(path):
    while not os.path.exists(path):
        await asyncio.sleep(0.01)


@serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
class Site:
    """Answers each request with the method that the last segment of its path names."""

    async def __call__(self, request):
        method = getattr(self, request.url.path.rpartition("/")[2], self.echo)
        return await method(request)

    async def echo(self, request):
        size = len(await request.body())
        return {"root": request.scope["root_path"], "size": size, **request.query_params}

    async def hold(self, request):
        folder = Path(request.query_params["in"])
        (folder / "begun").touch()
        try:
            await until_exists(folder / "go")
        except asyncio.CancelledError:
            (folder / "cancelled").touch()
            raise

    async def stream(self, request):
        async def lines():
            yield "one\n"
            await until_exists(Path(request.query_params["in"], "go"))
            if "break" in request.query_params:
                raise ValueError
            yield "two\n"

        return StreamingResponse(lines())

    async def large(self, request):
        return StreamingResponse("x" * 10**6 for _ in range(7))

    async def whole(self, request):
        return b"x" * 2**24

    async def endless(self, request):
        return StreamingResponse("x" * 2**20 for _ in itertools.count())

    async def fail(self, request):
        raise ValueError("private")

    async def crash(self, request):
        os._exit(1)


def test_the_longest_prefix_of_whole_segments_wins(web):
    assert web.ask("/sitemap").status == 404
    serve.run(Site.bind(), name="root", route_prefix="/")
    serve.run(Site.bind(), name="deep", route_prefix="/site/a")
    paths = {"/site": "/site", "/site/ab": "/site", "/site/a/b": "/site/a", "/sitemap": ""}
    assert {path: web.ask(path).json()["root"] for path in paths} == paths
    assert web.ask("/-/routes").json() == {"/": "root", "/site": "site", "/site/a": "deep"}
    assert web.text("/-/healthz") == "success"
    serve.delete("root")
    serve.delete("deep")
    assert web.ask("/other")[:2] == (404, "Path '/other' not found. /-/routes lists the routes.")


def test_a_request_arrives_whole_and_keeps_its_id(web):
    reply = web.ask(
        "/site?q=%C3%A9", iter([bytes(MAX_BODY_BYTES - 1), b"x"]), {"X-Request-Id": "7"}
    )
    assert reply.json() == {"root": "/site", "size": MAX_BODY_BYTES, "q": "é"}
    assert reply.headers["x-request-id"] == "7"
    assert len(web.ask("/site/large").text) == 7 * 10**6


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (f"Content-Length: {2**40}", b""),
        ("Content-Length: 2000000\r\nExpect: 100-continue", b""),
        ("Transfer-Encoding: chunked", b"fffffff\r\n" + bytes(MAX_BODY_BYTES + 1)),
    ],
    ids=["stated", "announced", "chunked"],
)
def test_a_large_body_is_refused_before_its_end(web, header, start):
    with socket.create_connection(("127.0.0.1", web.port), timeout=60) as client:
        client.sendall(f"POST /site HTTP/1.1\r\nHost: a\r\n{header}\r\n\r\n".encode() + start)
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_sends_all_of_a_large_body_still_reads_the_refusal(web):
    reply = web.ask("/site", bytes(16 * MAX_BODY_BYTES), {"Connection": "close"})
    assert reply.status == 413
    assert "1,048,576 bytes (max_body_bytes" in reply.text


async def test_a_refused_body_leaves_its_budget_to_the_others():
    def body_of(*sizes):
        parts = [{"type": "http.request", "body": bytes(n), "more_body": n > 0} for n in sizes]
        return RequestBody(lambda: asyncio.sleep(0, parts.pop(0)), budget)

    budget = BodyBudget(100)
    budget.free_bytes = 10
    with body_of(6, 6, 0) as refused, body_of(10, 0) as other:
        with pytest.raises(RequestRejected) as raised:
            await refused.read(Headers())
        assert raised.value.status == 503
        await refused.discard()
        assert await other.read(Headers()) == bytes(10)
    assert budget.free_bytes == 10


def test_failures_are_named_without_the_applications_secrets(web):
    assert web.ask("/site/fail")[:2] == (500, "Internal Server Error")
    assert web.ask("/site/crash")[:2] == (500, "The replica was lost while it answered.")
    assert web.ask("/site").status == 200


def one_of_two_is_queued(web):
    """Send two requests to a queue with space for one, and return the connection that got it."""
    both = {(each := web.send("/site")).sock: each for _ in range(2)}
    (answered, *_), _, _ = select.select(list(both), [], [], 60)
    refused = reply_of(both.pop(answered))
    assert refused.status == 503
    assert "max_queued_requests=1" in refused.text
    return both.popitem()[1]


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(web, tmp_path):
    running = web.send(f"/site/hold?in={tmp_path}")
    wait_until((tmp_path / "begun").exists)
    one_of_two_is_queued(web).close()
    # The proxy sees that disconnect before it reads a request which was sent later.
    for _ in range(3):
        web.ask("/-/healthz")
    queued = one_of_two_is_queued(web)
    running.close()
    assert reply_of(queued).status == 200
    assert (tmp_path / "cancelled").exists()


@pytest.mark.parametrize("breaks", [False, True])
def test_a_stream_arrives_as_it_is_written(web, tmp_path, breaks):
    with contextlib.closing(web.send(f"/site/stream?in={tmp_path}{'&break' * breaks}")) as client:
        response = client.getresponse()
        assert response.readline() == b"one\n"
        (tmp_path / "go").touch()
        with pytest.raises(http.client.IncompleteRead) if breaks else contextlib.nullcontext():
            assert response.read() == b"two\n"


def in_proxy(function):
    return roost.get(roost.get_actor(PROXY_NAME, "serve").__ray_call__.remote(lambda _: function()))


def test_a_client_that_stops_reading_gives_up_its_replica(web):
    def set_limits(limits):
        proxy = roost.get_actor(PROXY_NAME, "serve")
        roost.get(proxy.__ray_call__.remote(lambda self: setattr(self._server, "limits", limits)))

    set_limits(HttpLimits(stall_timeout_s=0.1))
    try:
        with contextlib.closing(web.send("/site/endless")) as stalled:
            assert stalled.getresponse().status == 200
            assert web.ask("/site").status == 200
    finally:
        set_limits(HttpLimits())


def test_the_proxy_keeps_no_copy_of_a_response_that_is_not_being_read(web):
    in_proxy(tracemalloc.start)
    with contextlib.ExitStack() as stack:
        stack.callback(in_proxy, tracemalloc.stop)
        unread = [
            stack.enter_context(contextlib.closing(web.send("/site/whole"))).getresponse()
            for _ in range(3)
        ]
        held_bytes, _ = in_proxy(tracemalloc.get_traced_memory)
        assert held_bytes < 2**24
        assert all(response.read() == b"x" * 2**24 for response in unread)


def test_a_deployment_that_can_never_start_says_why(web, cluster):
    serve.run(
        Site.options(name="Huge", ray_actor_options={"num_gpus": 1}).bind(),
        name="shop",
        route_prefix="/shop",
        _blocking=False,
    )
    reply = wait_until(lambda: "NO_NODE_TYPE" in (reply := web.ask("/shop")).text and reply)
    assert reply.status == 503
    for name in ("Huge", "shop", "shop/Huge"):
        (waiting,) = cluster.json("why", name)["waiting"]
        assert (waiting["reason"], waiting["name"].split("#")[0]) == ("NO_NODE_TYPE", "shop/Huge")
    assert "is not waiting" in cluster.roost("why", "Site").stdout
    assert cluster.roost("why", "Hug").returncode
    assert "site/Site" in [actor["class_name"] for actor in cluster.status()["actors"]]
    serve.delete("shop")


def test_a_ray_program_serves_fastapi_from_its_own_script(web, cluster):
    source = """
        from fastapi import FastAPI, Request
        from pydantic import BaseModel
        from ray import serve

        app = FastAPI()

        class Order(BaseModel):
            count: int

        @serve.deployment
        @serve.ingress(app)
        class Shop:
            def __init__(self, price):
                self.price = price

            @app.post("/orders/{item}")
            def order(self, item: str, order: Order, request: Request) -> Order:
                assert request.url_for("order", item=item).path == "/api/orders/pen"
                return Order(count=order.count * self.price)

            def direct(self):
                return self.price

        handle = serve.run(Shop.bind(3), name="api", route_prefix="/api")
        assert handle.direct.remote().result() == 3
    """
    done = cluster.roost("run", "--as-ray", script(cluster, source)[-1])
    assert done.returncode == 0, done.stderr
    reply = web.ask("/api/orders/pen", '{"count": 2}', {"Content-Type": "application/json"})
    assert reply.json() == {"count": 6}
    assert "/api/openapi.json" in web.text("/api/docs")
    assert web.ask("/api/openapi.json").json()["servers"] == [{"url": "/api"}]
    serve.delete("api")


def test_it_comes_back_on_its_port_after_a_crash(web):
    pid = in_proxy(os.getpid)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))
    wait_until(lambda: web.text("/site"))


def test_other_options_need_a_shutdown_and_a_taken_port_is_named(web, tmp_path):
    """This test must come last, as it replaces the module's proxy."""
    options = {"port": web.port, "request_timeout_s": 0.2, "root_path": "/behind"}
    with pytest.warns(UserWarning, match="keeps its root_path, request_timeout_s"):
        serve.start(http_options=options)
    serve.shutdown()
    taken = f"cannot listen on 127.0.0.1:{web.port}: Address already in use"
    with (
        socket.create_server(("127.0.0.1", web.port)),
        pytest.raises(RayServeException, match=taken),
    ):
        serve.start(http_options=options)
    serve.start(http_options=options)
    serve.run(Site.bind(), route_prefix="/site")
    assert "/behind/site" in wait_until(lambda: web.text("/site"))
    assert web.ask(f"/site/hold?in={tmp_path}").status == 408


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"prot": 1}, TypeError, "unknown option prot"),
        ({"port": "80"}, TypeError, "port must be an int"),
        ({"port": 70000}, ValueError, "from 0 to 65535"),
        ({"ssl_keyfile": "key"}, NotImplementedError, "ssl_keyfile"),
        ({"location": "Moon"}, ValueError, "HeadOnly"),
        ({"request_timeout_s": float("nan")}, TypeError, "finite"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        HTTPOptions(**options)
