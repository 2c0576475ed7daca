"""A uvicorn server that slow, silent or numerous clients cannot exhaust.

Every wait for a client has a time limit. Connections are also counted, so that the process keeps
file descriptors for its own work. At the limit, those that have waited longest for their clients
make way for new ones.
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
# A client has this long to make its move before its connection can be given to another.
_GRACE_S = 1.0
_RETRY_S = 0.02
# Finding the stalest connections looks at all of them, so this share is ended at a time.
_EVICTED_SHARE = 0.05
_FULL = PlainTextResponse(
    "The server has as many requests under way as it may.", 503, {"connection": "close"}
)


class Limits(NamedTuple):
    # For all of a request's headers.
    headers_s: float = 10.0
    # For a request's body or a response to move on.
    stall_s: float = 60.0
    # By default, as many as the limit on open files leaves room for.
    connections: int | None = None


class HttpServer(uvicorn.Server):
    """It speaks HTTP/1.1 on the listening sockets that `serve` is given."""

    def __init__(self, config: uvicorn.Config, limits: Limits | None = None) -> None:
        super().__init__(config)
        self.limits = limits or Limits()
        self._most = self.limits.connections or _room_for_connections()
        # Each with the task that lasts as long as it does, from before any TLS handshake.
        self._open: dict[HttpConnection, asyncio.Task[None]] = {}
        self._accepting: list[asyncio.Task[None]] = []
        self._had_room_s = time.monotonic()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Asyncio's own servers accept until no file descriptor is left, so none is started."""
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
        """Uvicorn calls this ten times a second."""
        if counter % 5 == 0:
            self._end_overdue()
        return await super().on_tick(counter)

    async def _accept(self, listener: socket.socket) -> None:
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
                has_room = await self._make_room()
            except asyncio.CancelledError:
                client.close()
                raise
            connection = HttpConnection(self.config, self.server_state, self.lifespan.state)
            if not has_room:
                connection.app = _FULL
            self._open[connection] = asyncio.create_task(self._keep(connection, client))

    async def _keep(self, connection: HttpConnection, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection, client, ssl=self.config.ssl
                )
                await connection.closed.wait()
        finally:
            self._open.pop(connection, None)

    async def _make_room(self) -> bool:
        """False if the new client has to be refused, as all the others are being served."""
        while len(self._open) >= self._most:
            may_free = self._evict() and time.monotonic() - self._had_room_s < 2 * _GRACE_S
            if len(self._open) < self._most:
                break
            if not may_free and len(self._open) < self._most + _MAX_BEING_REFUSED:
                return False
            await asyncio.sleep(_RETRY_S)
        self._had_room_s = time.monotonic()
        return True

    def _evict(self) -> bool:
        """Ends the stalest connections. False if none is waiting for its client."""
        count = math.ceil(self._most * _EVICTED_SHARE)
        waiting = (each for each in self._open if each.awaited is not Awaited.NOTHING)
        stalest = heapq.nsmallest(count, waiting, key=lambda each: each.since_s)
        for connection in stalest:
            connection.refresh()
            if time.monotonic() - connection.since_s > _GRACE_S:
                self._drop(connection)
        return bool(stalest)

    def _end_overdue(self) -> None:
        idle_s = max(self.config.timeout_keep_alive, _GRACE_S)
        # Uvicorn itself times the wait for a next request.
        limits_s = {
            Awaited.FIRST_REQUEST: min(self.limits.headers_s, idle_s),
            Awaited.HEADERS: self.limits.headers_s,
            Awaited.BODY: self.limits.stall_s,
            Awaited.READING: self.limits.stall_s,
        }
        now_s = time.monotonic()
        for connection in list(self._open):
            connection.refresh()
            limit_s = limits_s.get(connection.awaited, math.inf)
            if now_s - connection.since_s <= limit_s:
                continue
            if connection.transport is None:
                self._drop(connection)
            else:
                connection.time_out(limit_s)

    def _drop(self, connection: HttpConnection) -> None:
        task = self._open.pop(connection)
        if connection.transport is None:
            task.cancel()
        elif connection.scheme == "http" or not connection.transport.is_closing():
            connection.transport.abort()


def _room_for_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    return min(max(files - _RESERVED_FILES, files // 2), _MAX_CONNECTIONS)
