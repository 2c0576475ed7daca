"""Tests WebSockets, batches and multiplexed models on a real cluster, through the proxy."""

import asyncio
import contextlib
import os
import signal
import threading
from collections import Counter

import pytest
from fastapi import APIRouter, Depends, FastAPI, WebSocket, WebSocketDisconnect
from starlette.responses import PlainTextResponse
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import roost
from roost import serve
from roost.serve._client.proxy_lifecycle import PROXY_NAME
from roost.serve._common.discovery import CONTROLLER_NAME, find_actor
from roost.serve._common.messages import DeploymentId
from tests.serve.deploying import NO_CPU, states_of
from tests.serve.web import Web, free_port
from tests.support.driving import cluster_of, driving
from tests.support.waiting import wait_until

MIB = 2**20


def chat_application():
    """Return an application whose class is pickled by value, as a script's is."""
    app, rooms = FastAPI(), APIRouter(prefix="/rooms")

    @serve.deployment(
        ray_actor_options=NO_CPU,
        max_ongoing_requests=3,
        max_queued_requests=1,
        graceful_shutdown_timeout_s=2,
    )
    @serve.ingress(app)
    class Chat:
        def __init__(self):
            self.events, self.sent, self.go = [], 0, asyncio.Event()

        async def greeting(self):
            return "hello"

        @app.websocket("/echo")
        async def echo(self, socket: WebSocket):
            await socket.accept(subprotocol=next(iter(socket.scope["subprotocols"]), None))
            while (message := await socket.receive())["type"] == "websocket.receive":
                match message.get("text"):
                    case "close":
                        return await socket.close(4001, "é" * 100)
                    case "return":
                        return None
                    case "fail":
                        raise ValueError("a secret")
                    case "bad code":
                        await socket.close(7)
                    case "crash":
                        os._exit(1)
                    case "hold":
                        await self.go.wait()
                        sizes = [len(await socket.receive_bytes()) for _ in range(48)]
                        return await socket.send_json(sum(sizes))
                await socket.send(message | {"type": "websocket.send"})
            return self.events.append((message["code"], message.get("reason")))

        @rooms.websocket("/{room}")
        async def room(self, socket: WebSocket, room: int, text: str = Depends(greeting)):
            if room == 403:
                return await socket.close()
            if room == 401:
                return await socket.send_denial_response(PlainTextResponse("Sign in.", 401))
            await socket.accept()
            return await socket.send_json([text, 6 // room, serve.get_multiplexed_model_id()])

        @app.websocket("/feed")
        async def feed(self, socket: WebSocket):
            await socket.accept()
            try:
                while True:
                    await socket.send_bytes(bytes(MIB))
                    self.sent += 1
            except WebSocketDisconnect:
                self.events.append("feed ended")

        async def take_events(self):
            events, self.events = self.events, []
            return events

        async def count_sent(self):
            return self.sent

        async def release(self):
            self.go.set()

    app.include_router(rooms)
    return Chat.bind()


def models_application():
    @serve.deployment(ray_actor_options=NO_CPU, num_replicas=2, max_ongoing_requests=20)
    class Models:
        def __init__(self):
            self.go = asyncio.Event()

        @serve.multiplexed(max_num_models_per_replica=2)
        async def load(self, model_id):
            return model_id, os.getpid()

        async def __call__(self, request=None):
            return await self.load(serve.get_multiplexed_model_id())

        def in_thread(self):
            yield serve.get_multiplexed_model_id()

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=600)
        async def pairs(self, items):
            model_id, _ = await self.load(serve.get_multiplexed_model_id())
            yield [(model_id, sorted(items))] * len(items)
            own = serve.get_app_handle("models").options(multiplexed_model_id=model_id)
            call = own.wait.remote()
            await call._accepted()
            yield ["called"] * len(items)
            yield [await call] * len(items)

        async def wait(self):
            await self.go.wait()
            return "released"

        async def release(self):
            self.go.set()

    return Models.bind()


@pytest.fixture(scope="module")
def web(start_module_cluster):
    with driving(start_module_cluster(cluster_of({"CPU": 1}))):
        serve.start(http_options={"port": (port := free_port()), "max_body_bytes": 2 * MIB})
        serve.run(models_application(), name="models", route_prefix="/models", _blocking=False)
        serve.run(chat_application(), name="chat", route_prefix="/chat")
        wait_until(lambda: states_of("Models", "models") == {"RUNNING": 2})
        yield Web(port)


@pytest.fixture
def chat(web):
    return serve.get_app_handle("chat")


def opened(web, path="/chat/echo", **options):
    address = f"ws://127.0.0.1:{web.port}{path}"
    return connect(address, proxy=None, open_timeout=60, max_size=None, **options)


def refusal_of(web, path):
    with pytest.raises(InvalidStatus) as refused, opened(web, path):
        pass
    return refused.value.response.status_code, refused.value.response.body.decode()


def close_of(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(60)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def wait_for_event(chat, event):
    wait_until(lambda: event in chat.take_events.remote().result())


def test_text_and_bytes_go_both_ways_in_order_and_the_clients_close_reaches_the_handler(web, chat):
    messages = ["é", b"\0\xff", "", b"", bytes(MIB), *map(str, range(300))]
    with opened(web, subprotocols=["v2"], max_queue=None) as socket:
        assert (socket.subprotocol, "x-request-id" in socket.response.headers) == ("v2", True)
        for message in messages:
            socket.send(message)
        assert [socket.recv(60) for _ in messages] == messages
        socket.close(4002, "bye")
    wait_for_event(chat, (4002, "bye"))


@pytest.mark.parametrize(
    ("message", "close"),
    [
        ("close", (4001, "é" * 61)),
        ("return", (1000, "")),
        ("fail", (1011, "Internal Server Error")),
        ("bad code", (1011, "The application sent an invalid message.")),
    ],
)
def test_the_client_learns_how_the_handler_ended(web, message, close):
    with opened(web) as socket:
        socket.send(message)
        assert close_of(socket) == close


def test_a_message_over_the_limit_closes_the_connection(web, chat):
    with opened(web) as socket, contextlib.suppress(ConnectionClosed):
        socket.send(bytes(2 * MIB + 1))
    wait_until(lambda: 1009 in dict(chat.take_events.remote().result()))


def test_an_included_route_gets_self_its_dependencies_and_the_model(web):
    with opened(web, "/chat/rooms/2", additional_headers={"serve_multiplexed_model_id": "m"}) as s:
        assert s.recv(60) == '["hello",3,"m"]'


def test_a_handshake_is_refused_with_a_status(web):
    assert refusal_of(web, "/chat/rooms/401") == (401, "Sign in.")
    for path in ("/chat/rooms/403", "/chat/rooms/x", "/chat/nothing"):
        assert refusal_of(web, path)[0] == 403
    assert refusal_of(web, "/nothing")[0] == 404
    assert refusal_of(web, "/models")[0] == 501


def test_websockets_count_as_ongoing_requests(web, chat):
    with opened(web) as first, opened(web), opened(web):
        queued = chat.count_sent.remote()
        with pytest.raises(TimeoutError, match="has no replica with room"):
            queued.result(timeout_s=0.2)
        first.close()
        assert queued.result(timeout_s=60) >= 0


def test_a_handler_waits_for_a_client_that_does_not_read_and_ends_when_it_leaves(web, chat):
    with opened(web, "/chat/feed", max_queue=1, close_timeout=0) as socket:
        counts = [-1]

        def has_stalled():
            counts.append(chat.count_sent.remote().result())
            return 0 < counts[-1] == counts[-2]

        wait_until(has_stalled, interval_s=0.1)
        assert counts[-1] < 64
        assert all(len(socket.recv(60)) == MIB for _ in range(counts[-1] + 2))
    wait_for_event(chat, "feed ended")


def test_a_client_waits_for_a_handler_that_does_not_read(web, chat):
    with opened(web) as socket:
        socket.send("hold")
        sending = threading.Thread(target=lambda: [socket.send(bytes(MIB)) for _ in range(48)])
        sending.start()
        sending.join(0.5)
        assert sending.is_alive()
        chat.release.remote().result()
        assert socket.recv(60) == str(48 * MIB)
        sending.join()


def test_requests_for_a_model_go_to_the_replica_that_has_it(web):
    handle = serve.get_app_handle("models")
    calls = [handle.options(multiplexed_model_id=each).remote() for each in "abcd" * 3]
    placed = {call.result() for call in calls}
    assert sorted(dict(placed)) == sorted(model_id for model_id, _ in placed) == [*"abcd"]
    assert sorted(Counter(pid for _, pid in placed).values()) == [2, 2]

    def published():
        watch = find_actor(CONTROLLER_NAME).watch.remote(DeploymentId("models", "Models"), "")
        return set().union(*roost.get(watch)[1].models.values())

    # The proxy's router has sent none of these, and knows of them only from the controller.
    wait_until(lambda: published() == set("abcd"))
    for model_id, pid in placed:
        for header in ("serve_multiplexed_model_id", "Serve-Multiplexed-Model-Id"):
            assert web.ask("/models", None, {header: model_id}).json() == [model_id, pid]
    streaming = handle.options(multiplexed_model_id="a").options(stream=True)
    assert list(roost.get(roost.put(streaming)).in_thread.remote()) == ["a"]
    with pytest.raises(ValueError, match="the model's id is empty"):
        handle.remote().result()


def test_a_batch_has_its_model_and_its_calls_outlive_a_cancelled_request(web):
    handle = serve.get_app_handle("models").options(multiplexed_model_id="a")
    handle.remote().result()
    streams = [handle.options(stream=True).pairs.remote(n) for n in range(2)]
    assert [(next(each), next(each)) for each in streams] == [(("a", [0, 1]), "called")] * 2
    streams[1].cancel()
    handle.release.remote().result()
    assert list(streams[0]) == ["released"]


def test_a_handler_is_told_when_the_proxy_dies(web, chat):
    with opened(web):
        pid = roost.get(find_actor(PROXY_NAME).__ray_call__.remote(lambda _: os.getpid()))
        os.kill(pid, signal.SIGKILL)
        wait_for_event(chat, (1006, ""))
    wait_until(lambda: web.text("/-/healthz"))


def test_a_client_is_told_when_its_replica_dies_or_stops(web):
    with opened(web) as socket:
        socket.send("crash")
        assert close_of(socket) == (1011, "The replica was lost.")
    with opened(web) as socket:
        serve.delete("chat", _blocking=False)
        socket.send("still here")
        assert socket.recv(60) == "still here"
        assert close_of(socket) == (1012, "The replica is stopping.")
