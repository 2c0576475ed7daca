"""Sends one HTTP request from the proxy to a replica, and streams the response to the client."""

import asyncio
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any

from starlette.types import Receive, Send

import roost
from roost import ObjectRefGenerator
from roost.exceptions import RayError, RayTaskError
from roost.serve._common.http_messages import Headers, HttpRequest, ResponseChunk
from roost.serve._common.messages import RequestMetadata
from roost.serve._http.bodies import RequestRejected
from roost.serve._routing.router import Router
from roost.serve.exceptions import DeploymentUnavailableError, RayServeException

REQUEST_ID = b"x-request-id"
# A replica that is this far ahead of a slow client waits.
_MAX_UNREAD_CHUNKS = 16
_PIECE_BYTES = 2**18
_INFEASIBLE_POLL_S = 0.5


class Relay(ABC):
    """A request on its way to a replica, and the status that each failure on that way gets."""

    def __init__(
        self, router: Router, metadata: RequestMetadata, request_id: bytes, send: Send
    ) -> None:
        self._router = router
        self._metadata = metadata
        self._request_id = request_id
        self._send = send
        self._reply: ObjectRefGenerator[Any] | None = None
        self._response_started = False

    @abstractmethod
    async def _forward(self) -> None:
        """Send the request through the router, set `_reply`, and read from that."""

    async def _forward_until(self, client_leaves: Awaitable[Any], timeout_s: float | None) -> None:
        """Run `_forward` until it ends, the client leaves or `timeout_s` passes.

        A failure before the response has started raises RequestRejected. One after that leaves the
        response unfinished, which closes the connection.
        """
        forwarding = asyncio.create_task(self._forward())
        disconnect = asyncio.ensure_future(client_leaves)
        try:
            async with asyncio.timeout(timeout_s):
                await self._wait_for_either(forwarding, disconnect)
            if forwarding.done():
                forwarding.result()
        except TimeoutError:
            self._reject(408, self._with_problem(f"the request took over {timeout_s:g} s"))
        except DeploymentUnavailableError as error:
            # This error's text already has the deployment's problem.
            self._reject(503, _as_sentence(str(error)))
        except RayServeException as error:
            self._reject(503, self._with_problem(str(error)))
        except RayTaskError:
            self._reject(500, "Internal Server Error")
        except RayError:
            self._reject(500, "The replica was lost while it answered.")
        finally:
            forwarding.cancel()
            disconnect.cancel()

    async def _wait_for_either(self, *tasks: asyncio.Future[Any]) -> None:
        """Wait for one of the tasks. Reject a queued request if no replica can ever start."""
        while not any(task.done() for task in tasks):
            queued = self._reply is None
            if queued and self._router.infeasible:
                raise RequestRejected(503, self._with_problem("no replica can start"))
            poll_s = _INFEASIBLE_POLL_S if queued else None
            await asyncio.wait(tasks, timeout=poll_s, return_when=asyncio.FIRST_COMPLETED)

    def _cancel_at_replica(self) -> None:
        if self._reply is not None:
            with contextlib.suppress(RayError):
                roost.cancel(self._reply)

    def _with_request_id(self, headers: Headers) -> Headers:
        if any(name.lower() == REQUEST_ID for name, _ in headers):
            return headers
        return [*headers, (REQUEST_ID, self._request_id)]

    def _reject(self, status: int, text: str) -> None:
        """Raise RequestRejected, unless the response has started and it is too late."""
        if not self._response_started:
            raise RequestRejected(status, text) from None

    def _with_problem(self, clause: str) -> str:
        """Return the clause as a sentence, with why no replica runs if the router knows that."""
        problem = self._router.problem
        return _as_sentence(f"{clause}: {problem}" if problem else clause)


class RequestRelay(Relay):
    """One HTTP request. It is cancelled at the replica if it ends early for any reason."""

    def __init__(
        self,
        router: Router,
        metadata: RequestMetadata,
        request: HttpRequest,
        request_id: bytes,
        send: Send,
    ) -> None:
        super().__init__(router, metadata, request_id, send)
        self._request = request
        self._remaining_bytes = math.inf

    async def run(self, receive: Receive, timeout_s: float | None) -> None:
        """Relay the request until its response ends, its client leaves or `timeout_s` passes."""
        try:
            # The body has been read, so the only message that can still come is a disconnect.
            await self._forward_until(receive(), timeout_s)
        finally:
            if self._remaining_bytes > 0:
                self._cancel_at_replica()

    async def _forward(self) -> None:
        """Send the request to a replica, and write each chunk of its response to the client."""
        _, self._reply = await self._router.send(
            self._metadata, (self._request,), {}, _MAX_UNREAD_CHUNKS
        )
        async for ref in self._reply:
            chunk: ResponseChunk = await ref
            if not self._response_started:
                await self._start_response(chunk)
            # The response ends at its Content-Length, since the client may then leave before the
            # last chunk has come.
            self._remaining_bytes = 0 if chunk.last else self._remaining_bytes - len(chunk.body)
            more = self._remaining_bytes > 0
            await self._write(chunk.body, more)
            if not more:
                return

    async def _write(self, body: bytes | memoryview, more: bool) -> None:
        """Send a chunk's body in pieces, so the connection buffers little for a slow client."""
        starts = range(0, max(len(body), 1), _PIECE_BYTES)
        for start in starts:
            piece = bytes(body[start : start + _PIECE_BYTES])
            follows = more or start < starts[-1]
            await self._send({"type": "http.response.body", "body": piece, "more_body": follows})

    async def _start_response(self, chunk: ResponseChunk) -> None:
        self._response_started = True
        for name, value in chunk.headers:
            if name.lower() == b"content-length" and value.isdigit():
                self._remaining_bytes = int(value)
        headers = self._with_request_id(chunk.headers)
        await self._send(
            {"type": "http.response.start", "status": chunk.status, "headers": headers}
        )


def _as_sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."
