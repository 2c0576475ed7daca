"""Tracks what one HTTP connection is waiting for from its client, and since when.

`HttpServer` reads this to time out slow clients, and to choose which connections to evict.
"""

import asyncio
import math
import time
from enum import Enum, auto
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

# A request's body counts as making progress each time that this much more of it has come.
BODY_STEP_BYTES = 2**14


class Awaited(Enum):
    """What a client has to do next."""

    # The client is waiting for the server.
    NOTHING = auto()
    FIRST_REQUEST = auto()
    NEXT_REQUEST = auto()
    HEADERS = auto()
    BODY = auto()
    # The client has to read the response that has been written for it.
    READING = auto()


_TIMEOUT_MESSAGES = {
    Awaited.HEADERS: "The request's headers took over {:g} s.",
    Awaited.BODY: f"The request's body brought under {BODY_STEP_BYTES // 1024} KiB in {{:g}} s.",
}


class HttpConnection(H11Protocol):
    """Uvicorn's HTTP/1.1 protocol, extended to track every wait for the client.

    Uvicorn by itself times only the silence between requests.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.awaited = Awaited.FIRST_REQUEST
        # When the client last made progress, on the monotonic clock. Infinite if nothing is
        # awaited.
        self.since_s = time.monotonic()
        self.closed = asyncio.Event()
        self._request_begun = self._upgraded = False
        self._received_bytes = self._unsent_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._request_begun = True
        self._received_bytes += len(data)
        super().data_received(data)
        self.refresh()

    def on_response_complete(self) -> None:
        self._request_begun = False
        super().on_response_complete()
        self._restart_wait(self._current_wait())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart_wait(self.awaited)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: Any) -> None:
        """Hand the transport to a WebSocket protocol, and go on tracking the client's reading."""
        super().handle_websocket_upgrade(event)
        self._upgraded = True
        websocket = cast(asyncio.Protocol, self.transport.get_protocol())
        self.transport.set_protocol(_UpgradedProtocol(websocket, self))

    def refresh(self) -> None:
        """Bring `awaited` and `since_s` up to date."""
        unsent_before_bytes, awaited = self._unsent_bytes, self._current_wait()
        if (
            awaited is not self.awaited
            or (awaited is Awaited.BODY and self._received_bytes >= BODY_STEP_BYTES)
            or self._unsent_bytes < unsent_before_bytes
        ):
            self._restart_wait(awaited)

    def time_out(self, timeout_s: float) -> None:
        """End the connection, with a 408 if a request has begun and has no answer yet."""
        answered = self.cycle is not None and self.cycle.response_started and self.cycle.more_body
        if self.awaited in _TIMEOUT_MESSAGES and not answered:
            text = _TIMEOUT_MESSAGES[self.awaited].format(timeout_s)
            self.transport.write(
                "HTTP/1.1 408 Request Timeout\r\ncontent-type: text/plain\r\nconnection: close\r\n"
                f"content-length: {len(text)}\r\n\r\n{text}".encode()
            )
        # Unlike `close`, this does not wait for the client to read.
        self.transport.abort()

    def _restart_wait(self, awaited: Awaited) -> None:
        self.awaited, self._received_bytes = awaited, 0
        self.since_s = math.inf if awaited is Awaited.NOTHING else time.monotonic()

    def _current_wait(self) -> Awaited:
        """Return what this connection is waiting for its client to do."""
        if self.transport is None:
            return Awaited.FIRST_REQUEST
        # Asyncio bounds the closing of TLS itself, and its transport is unusable meanwhile.
        if self.scheme == "https" and self.transport.is_closing():
            return Awaited.NOTHING
        self._unsent_bytes, cycle = self.transport.get_write_buffer_size(), self.cycle
        if self._unsent_bytes:
            return Awaited.READING
        # A WebSocket may be silent for any time. Its pings find a client that has gone.
        if self._upgraded:
            return Awaited.NOTHING
        if cycle is not None and not cycle.response_complete:
            server_not_reading = self.flow.read_paused or cycle.waiting_for_100_continue
            awaits_body = cycle.more_body and not (server_not_reading or cycle.response_started)
            return Awaited.BODY if awaits_body else Awaited.NOTHING
        if self._request_begun:
            return Awaited.HEADERS
        return Awaited.FIRST_REQUEST if cycle is None else Awaited.NEXT_REQUEST


class _UpgradedProtocol(asyncio.Protocol):
    """Passes a transport's events to its WebSocket, and those that it tracks to its connection."""

    def __init__(self, websocket: asyncio.Protocol, connection: HttpConnection) -> None:
        self._websocket = websocket
        self._connection = connection

    def data_received(self, data: bytes) -> None:
        self._websocket.data_received(data)

    def pause_writing(self) -> None:
        self._websocket.pause_writing()

    def resume_writing(self) -> None:
        self._websocket.resume_writing()
        self._connection.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.closed.set()
        self._websocket.connection_lost(exc)
