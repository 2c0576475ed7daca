"""Reads request bodies in the proxy, within limits on each one and on their total.

The proxy buffers a body whole, so that the request can go to another replica if one refuses it.
"""

import asyncio
import contextlib
from typing import Self

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

# The budget for the bodies of all unanswered requests, unless two of the largest need more.
_MIN_BUDGET_BYTES = 512 * 2**20
_DISCARD_TIMEOUT_S = 5.0


class RequestRejected(Exception):
    """The proxy answers the request itself, with this status and text."""

    def __init__(self, status: int, text: str) -> None:
        self.status = status
        self.text = text


class BodyBudget:
    """The limit on one body, and the bytes that the proxy may still buffer for all of them."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.free_bytes = max(_MIN_BUDGET_BYTES, 2 * max_body_bytes)


class RequestBody:
    """One request's body. It counts against the budget until its `with` block ends."""

    def __init__(self, receive: Receive, budget: BodyBudget) -> None:
        self._receive = receive
        self._budget = budget
        self._parts: list[bytes] = []
        self._buffered_bytes = 0
        self._more = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._free()

    async def read(self, headers: Headers) -> bytes:
        """Return the whole body. Raise RequestRejected as soon as it is known not to fit."""
        self._check_size(int(headers.get("content-length", 0)))
        while self._more:
            part = await self._next()
            self._check_size(self._buffered_bytes + len(part))
            if len(part) > self._budget.free_bytes:
                raise RequestRejected(503, "The proxy holds as many request bodies as it may.")
            self._budget.free_bytes -= len(part)
            self._buffered_bytes += len(part)
            self._parts.append(part)
        parts, self._parts = self._parts, []
        return b"".join(parts)

    async def discard(self) -> None:
        """Read and drop the rest of the body, for a limited time.

        Closing on a client that still writes would reset it before it has read its answer.
        """
        # The bytes are freed first, or in a burst the rejected bodies would crowd out all others.
        self._free()
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_DISCARD_TIMEOUT_S):
                while self._more:
                    await self._next()

    def _free(self) -> None:
        self._budget.free_bytes += self._buffered_bytes
        self._parts, self._buffered_bytes = [], 0

    async def _next(self) -> bytes:
        if (message := await self._receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        self._more = message.get("more_body", False)
        return bytes(message.get("body", b""))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (limit_bytes := self._budget.max_body_bytes):
            limit = f"the limit of {limit_bytes:,} bytes (max_body_bytes in http_options)"
            raise RequestRejected(413, f"The request's body is larger than {limit}.")
