"""One HTTP connection, which knows what it awaits from its client and since when."""

import asyncio
import math
import time
from enum import Enum, auto
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

# A request's body counts as moving each time that this much more of it has come.
BODY_STEP_BYTES = 2**14


class Awaited(Enum):
    """What a client has to do next."""

    # The server has the next move.
    NOTHING = auto()
    FIRST_REQUEST = auto()
    NEXT_REQUEST = auto()
    HEADERS = auto()
    BODY = auto()
    READING = auto()


_TOO_SLOW = {
    Awaited.HEADERS: "The request's headers took over {:g} s.",
    Awaited.BODY: f"The request's body brought under {BODY_STEP_BYTES // 1024} KiB in {{:g}} s.",
}


class HttpConnection(H11Protocol):
    """Uvicorn's protocol times only the silence between requests. This tracks every wait."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.awaited = Awaited.FIRST_REQUEST
        # When the client last made progress, on the monotonic clock. Infinite if it owes nothing.
        self.since_s = time.monotonic()
        self.closed = asyncio.Event()
        self._has_spoken = False
        self._received_bytes = self._unsent_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._has_spoken = True
        self._received_bytes += len(data)
        super().data_received(data)
        self.refresh()

    def on_response_complete(self) -> None:
        self._has_spoken = False
        super().on_response_complete()
        self._restart(self._now_awaited())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart(self.awaited)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        super().connection_lost(exc)

    def refresh(self) -> None:
        """Brings `awaited` and `since_s` up to date."""
        before, awaited = self._unsent_bytes, self._now_awaited()
        if (
            awaited is not self.awaited
            or (awaited is Awaited.BODY and self._received_bytes >= BODY_STEP_BYTES)
            or self._unsent_bytes < before
        ):
            self._restart(awaited)

    def time_out(self, limit_s: float) -> None:
        """Ends the connection, with a 408 if a request had begun and has no answer yet."""
        answered = self.cycle is not None and self.cycle.response_started and self.cycle.more_body
        if self.awaited in _TOO_SLOW and not answered:
            text = _TOO_SLOW[self.awaited].format(limit_s)
            self.transport.write(
                "HTTP/1.1 408 Request Timeout\r\ncontent-type: text/plain\r\nconnection: close\r\n"
                f"content-length: {len(text)}\r\n\r\n{text}".encode()
            )
        # Unlike `close`, this does not wait for the client to read.
        self.transport.abort()

    def _restart(self, awaited: Awaited) -> None:
        self.awaited, self._received_bytes = awaited, 0
        self.since_s = math.inf if awaited is Awaited.NOTHING else time.monotonic()

    def _now_awaited(self) -> Awaited:
        if self.transport is None:
            return Awaited.FIRST_REQUEST
        # Asyncio bounds the closing of TLS itself, and its transport is unusable meanwhile.
        if self.scheme == "https" and self.transport.is_closing():
            return Awaited.NOTHING
        self._unsent_bytes, cycle = self.transport.get_write_buffer_size(), self.cycle
        if self._unsent_bytes:
            return Awaited.READING
        if cycle is not None and not cycle.response_complete:
            held_back = self.flow.read_paused or cycle.waiting_for_100_continue
            owes_body = cycle.more_body and not (held_back or cycle.response_started)
            return Awaited.BODY if owes_body else Awaited.NOTHING
        if self._has_spoken:
            return Awaited.HEADERS
        return Awaited.FIRST_REQUEST if cycle is None else Awaited.NEXT_REQUEST
