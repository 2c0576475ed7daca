"""Request bodies, which the proxy holds whole so that a request can go to another replica."""

import asyncio
import contextlib
from typing import Self

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

# For the bodies of all the requests that have not been answered.
HELD_BYTES = 512 * 2**20
_LINGER_S = 5.0


class Refusal(Exception):
    """The proxy answers a request itself."""

    def __init__(self, status: int, text: str) -> None:
        self.status = status
        self.text = text


class Allowance:
    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.free_bytes = max(HELD_BYTES, 2 * max_body_bytes)


class Body:
    """It counts against the allowance until its block ends."""

    def __init__(self, receive: Receive, allowance: Allowance) -> None:
        self._receive = receive
        self._allowance = allowance
        self._parts: list[bytes] = []
        self._held_bytes = 0
        self._more = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._release()

    async def read(self, headers: Headers) -> bytes:
        """Raises Refusal as soon as the size is known to be too large."""
        self._check_size(int(headers.get("content-length", 0)))
        while self._more:
            part = await self._next()
            self._check_size(self._held_bytes + len(part))
            if len(part) > self._allowance.free_bytes:
                raise Refusal(503, "The proxy holds as many request bodies as it may.")
            self._allowance.free_bytes -= len(part)
            self._held_bytes += len(part)
            self._parts.append(part)
        parts, self._parts = self._parts, []
        return b"".join(parts)

    async def discard(self) -> None:
        """Closing on a client that still writes would reset it before it has read its answer."""
        # At once, or in a burst the refused bodies would get all the others refused too.
        self._release()
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_LINGER_S):
                while self._more:
                    await self._next()

    def _release(self) -> None:
        self._allowance.free_bytes += self._held_bytes
        self._parts, self._held_bytes = [], 0

    async def _next(self) -> bytes:
        if (message := await self._receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        self._more = message.get("more_body", False)
        return bytes(message.get("body", b""))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (most := self._allowance.max_body_bytes):
            limit = f"the limit of {most:,} bytes (max_body_bytes in http_options)"
            raise Refusal(413, f"The request's body is larger than {limit}.")
