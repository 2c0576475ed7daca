"""Tests the HTTP server of Serve's proxy and the dashboard, with slow, silent or many clients."""

import asyncio
import contextlib
import ssl

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from roost.net.http_connection import BODY_STEP_BYTES
from roost.net.http_server import HttpLimits, HttpServer
from roost.net.sockets import listen
from tests.support.certificates import Authority
from tests.support.waiting import wait_until

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
SHORT = HttpLimits(headers_timeout_s=0.3, stall_timeout_s=0.3)


class Site:
    def __init__(self):
        self.held, self.go = asyncio.Semaphore(0), asyncio.Event()
        self.writers = []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            if scope["path"] == "/large":
                await send({"type": "websocket.send", "bytes": bytes(2**25)})
            await receive()
            return
        with contextlib.suppress(ClientDisconnect):
            await Request(scope, receive).body()
            if scope["path"] == "/hold":
                self.held.release()
                await self.go.wait()
            await Response(bytes(2**25) if scope["path"] == "/large" else b"")(scope, receive, send)

    async def connect(self, data=b"", **options):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, **options)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def hold(self):
        reader, _ = await self.connect(GET.replace(b"/", b"/hold", 1))
        await self.held.acquire()
        return reader


@contextlib.asynccontextmanager
async def serving(limits, **options):
    site = Site()
    config = uvicorn.Config(site, lifespan="off", log_config=None, timeout_keep_alive=90, **options)
    site.server = HttpServer(config, limits)
    with listen("127.0.0.1", 0) as listener:
        site.port = listener.getsockname()[1]
        running = asyncio.create_task(site.server.serve([listener]))
        try:
            yield site
        finally:
            for writer in site.writers:
                writer.transport.abort()
            site.go.set()
            site.server.should_exit = True
            await running


async def status_of(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def trickle(writer, piece, until):
    """Write `piece` every 50 ms, as a slow client would, and return the result of `until`."""
    while not (await asyncio.wait([until], timeout=0.05))[0]:
        writer.write(piece)
    return until.result()


async def test_a_silent_client_is_dropped_and_one_that_is_being_served_is_not():
    async with serving(SHORT) as site:
        served = await site.hold()
        silent, _ = await site.connect()
        assert await silent.read() == b""
        site.go.set()
        assert await status_of(served) == 200


@pytest.mark.parametrize("start", [GET[:-2] + b"X: ", POST % 10**6], ids=["headers", "body"])
@pytest.mark.parametrize("piece", [b"", b"x"], ids=["stalls", "trickles"])
async def test_a_later_request_that_does_not_arrive_gets_a_408(start, piece):
    async with serving(SHORT) as site:
        reader, writer = await site.connect(GET)
        assert await status_of(reader) == 200
        writer.write(start)
        assert await trickle(writer, piece, asyncio.create_task(status_of(reader))) == 408


async def test_a_body_that_keeps_coming_may_take_longer_than_the_limit():
    async with serving(HttpLimits(stall_timeout_s=0.6)) as site:
        reader, writer = await site.connect(POST % (30 * BODY_STEP_BYTES))
        answer = asyncio.create_task(status_of(reader))
        assert await trickle(writer, bytes(BODY_STEP_BYTES), answer) == 200


async def test_a_finished_response_that_is_never_read_is_dropped():
    async with serving(SHORT) as site:
        reader, _ = await site.connect(GET.replace(b"/", b"/large", 1))
        assert await status_of(reader) == 200
        await asyncio.to_thread(wait_until, lambda: not site.server.server_state.connections)


async def test_at_the_limit_stale_connections_make_way_and_busy_ones_do_not():
    async with serving(HttpLimits(600, 600, connections=3)) as site:
        served = [await site.hold()]
        stale = [await site.connect(start) for start in (b"", POST % 10)]
        served += [await site.hold(), await site.hold()]
        assert [await reader.read() for reader, _ in stale] == [b"", b""]
        refused, _ = await site.connect(GET)
        assert await status_of(refused) == 503
        site.go.set()
        assert [await status_of(reader) for reader in served] == [200] * 3


async def test_a_websocket_may_be_silent_must_read_and_counts_until_it_closes():
    async with serving(SHORT._replace(connections=2), ws="websockets-sansio") as site:
        silent, writer = await site.connect(UPGRADE)
        unread, _ = await site.connect(UPGRADE.replace(b"/", b"/large", 1))
        assert [await status_of(silent), await status_of(unread)] == [101, 101]
        await asyncio.to_thread(wait_until, lambda: len(site.server._open) == 1)
        await site.hold()
        assert await status_of((await site.connect(UPGRADE))[0]) == 503
        writer.close()
        await asyncio.to_thread(wait_until, lambda: len(site.server._open) == 1)
        assert await status_of((await site.connect(UPGRADE))[0]) == 101


async def test_a_tls_handshake_that_never_comes_is_dropped(tmp_path):
    issued = Authority(tmp_path).issue("site")
    trusting = ssl.create_default_context(cafile=issued.ca)
    trusting.check_hostname = False
    async with serving(SHORT, ssl_certfile=issued.cert, ssl_keyfile=issued.key) as site:
        silent, _ = await site.connect()
        assert await silent.read() == b""
        reader, writer = await site.connect(GET, ssl=trusting)
        assert await status_of(reader) == 200
        writer.write(GET[:-2])
        assert await status_of(reader) == 408
