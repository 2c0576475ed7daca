"""Provides a uvicorn server that slow, silent or numerous clients cannot exhaust.

The dashboard and Serve's proxy use it. Every wait for a client has a timeout. Connections are also
counted, so that the process keeps file descriptors for its own work. At the limit, those that have
waited longest for their clients are evicted in favour of new ones.
"""

import asyncio
import contextlib
import heapq
import math
import resource
import socket
import time
from typing import NamedTuple

import uvicorn
from starlette.responses import PlainTextResponse

from roost.net.http_connection import Awaited, HttpConnection

_MAX_CONNECTIONS = 10_000
_RESERVED_FILES = 128
_MAX_BEING_REFUSED = 32
# A connection is evicted only if its client has made no progress for this long.
_EVICTION_GRACE_S = 1.0
_RETRY_S = 0.02
# Finding the stalest connections looks at all of them, so this share is ended at a time.
_EVICTED_SHARE = 0.05
_SERVER_FULL_RESPONSE = PlainTextResponse(
    "The server has as many requests under way as it may.", 503, {"connection": "close"}
)


class HttpLimits(NamedTuple):
    """The timeouts of an `HttpServer`, and its cap on connections."""

    # The time that a client has to send all of a request's headers.
    headers_timeout_s: float = 10.0
    # The time for which a request's body, or the reading of a response, may make no progress.
    stall_timeout_s: float = 60.0
    # The most open connections. By default, as many as the limit on open files allows.
    connections: int | None = None


class HttpServer(uvicorn.Server):
    """An HTTP/1.1 server for the listening sockets that are passed to `serve`."""

    def __init__(self, config: uvicorn.Config, limits: HttpLimits | None = None) -> None:
        super().__init__(config)
        self.limits = limits or HttpLimits()
        self._max_connections = self.limits.connections or _default_max_connections()
        # Maps each connection to the task that lasts as long as it, from before any TLS handshake.
        self._open: dict[HttpConnection, asyncio.Task[None]] = {}
        self._accepting: list[asyncio.Task[None]] = []
        self._had_space_s = time.monotonic()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start accepting on the sockets, in a loop of this class's own.

        Asyncio's servers are not used, as they accept until no file descriptor is left.
        """
        await super().startup([])
        for listener in sockets or ():
            listener.setblocking(False)
            listener.listen(self.config.backlog)
            self._accepting.append(asyncio.create_task(self._accept(listener)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)
        for connection in list(self._open):
            self._drop(connection)

    async def on_tick(self, counter: int) -> bool:
        """End overdue connections twice a second. Uvicorn calls this ten times a second."""
        if counter % 5 == 0:
            self._end_overdue()
        return await super().on_tick(counter)

    async def _accept(self, listener: socket.socket) -> None:
        """Accept clients for ever. One for which no space can be made is answered with a 503."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:
                # Other work of the process may have used up the file descriptors.
                self._evict()
                await asyncio.sleep(_RETRY_S)
                continue
            try:
                # `sock_accept` does not yield while clients are queued.
                await asyncio.sleep(0)
                has_space = await self._make_space()
            except asyncio.CancelledError:
                client.close()
                raise
            connection = HttpConnection(self.config, self.server_state, self.lifespan.state)
            if not has_space:
                connection.app, connection.ws_protocol_class = _SERVER_FULL_RESPONSE, None
            self._open[connection] = asyncio.create_task(self._serve_connection(connection, client))

    async def _serve_connection(self, connection: HttpConnection, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection, client, ssl=self.config.ssl
                )
                await connection.closed.wait()
        finally:
            self._open.pop(connection, None)

    async def _make_space(self) -> bool:
        """Evict connections until a new client fits. Return False if it has to be refused.

        It is refused if no other connection is waiting for its client, or none has stalled in time.
        A refusal needs a connection too, so this waits while too many are being refused.
        """
        while len(self._open) >= self._max_connections:
            may_free = (
                self._evict() and time.monotonic() - self._had_space_s < 2 * _EVICTION_GRACE_S
            )
            if len(self._open) < self._max_connections:
                break
            if not may_free and len(self._open) < self._max_connections + _MAX_BEING_REFUSED:
                return False
            await asyncio.sleep(_RETRY_S)
        self._had_space_s = time.monotonic()
        return True

    def _evict(self) -> bool:
        """End the connections that have stalled longest, if their grace has passed.

        Returns False if no connection is waiting for its client.
        """
        count = math.ceil(self._max_connections * _EVICTED_SHARE)
        waiting = (each for each in self._open if each.awaited is not Awaited.NOTHING)
        stalest = heapq.nsmallest(count, waiting, key=lambda each: each.since_s)
        for connection in stalest:
            connection.refresh()
            if time.monotonic() - connection.since_s > _EVICTION_GRACE_S:
                self._drop(connection)
        return bool(stalest)

    def _end_overdue(self) -> None:
        """End each connection whose client has kept it waiting for longer than its timeout."""
        idle_s = max(self.config.timeout_keep_alive, _EVICTION_GRACE_S)
        # Uvicorn itself times the wait for a next request.
        timeouts_s = {
            Awaited.FIRST_REQUEST: min(self.limits.headers_timeout_s, idle_s),
            Awaited.HEADERS: self.limits.headers_timeout_s,
            Awaited.BODY: self.limits.stall_timeout_s,
            Awaited.READING: self.limits.stall_timeout_s,
        }
        now_s = time.monotonic()
        for connection in list(self._open):
            connection.refresh()
            timeout_s = timeouts_s.get(connection.awaited, math.inf)
            if now_s - connection.since_s <= timeout_s:
                continue
            if connection.transport is None:
                self._drop(connection)
            else:
                connection.time_out(timeout_s)

    def _drop(self, connection: HttpConnection) -> None:
        task = self._open.pop(connection)
        if connection.transport is None:
            task.cancel()
        elif connection.scheme == "http" or not connection.transport.is_closing():
            connection.transport.abort()


def _default_max_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    return min(max(files - _RESERVED_FILES, files // 2), _MAX_CONNECTIONS)
