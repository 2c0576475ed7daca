"""One request's way to a replica, and its response's way back."""

import asyncio
import contextlib
import math
from typing import Any

from starlette.types import Receive, Send

import roost
from roost import ObjectRefGenerator
from roost.exceptions import RayError, RayTaskError
from roost.serve._http.bodies import Refusal
from roost.serve._http.messages import Chunk, HttpRequest
from roost.serve._records import Kind, Request
from roost.serve._router import Router
from roost.serve.exceptions import RayServeException

REQUEST_ID = b"x-request-id"
# A replica that is this far ahead of a slow client waits.
_MAX_UNREAD_CHUNKS = 16
_PIECE_BYTES = 2**18
_LOOK_EVERY_S = 0.5


class Relay:
    def __init__(self, router: Router, request: HttpRequest, request_id: bytes, send: Send) -> None:
        self._router = router
        self._request = request
        self._request_id = request_id
        self._send = send
        self._reply: ObjectRefGenerator[Any] | None = None
        self._begun = False
        self._owed_bytes = math.inf

    async def run(self, receive: Receive, timeout_s: float | None) -> None:
        """Raises Refusal only before the response has begun.

        After that it can only leave the response unfinished, which closes the connection.
        """
        passing = asyncio.create_task(self._pass_on())
        # The body has been read, so all that can still come is the client's leaving.
        leaving = asyncio.ensure_future(receive())
        try:
            async with asyncio.timeout(timeout_s):
                await self._until_either(passing, leaving)
            if passing.done():
                passing.result()
        except TimeoutError:
            self._refuse(408, self._with_trouble(f"the request took over {timeout_s:g} s"))
        except RayServeException as error:
            self._refuse(503, self._with_trouble(str(error)))
        except RayTaskError:
            self._refuse(500, "Internal Server Error")
        except RayError:
            self._refuse(500, "The replica was lost while it answered.")
        finally:
            passing.cancel()
            leaving.cancel()
            if self._reply is not None and self._owed_bytes > 0:
                with contextlib.suppress(RayError):
                    roost.cancel(self._reply)

    async def _until_either(self, *tasks: asyncio.Future[Any]) -> None:
        while not any(task.done() for task in tasks):
            queued = self._reply is None
            if queued and self._router.hopeless:
                raise Refusal(503, self._with_trouble("no replica can start"))
            patience_s = _LOOK_EVERY_S if queued else None
            await asyncio.wait(tasks, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)

    async def _pass_on(self) -> None:
        self._reply = await self._router.send(
            Request(Kind.HTTP), (self._request,), {}, _MAX_UNREAD_CHUNKS
        )
        async for ref in self._reply:
            chunk: Chunk = await ref
            if not self._begun:
                await self._begin(chunk)
            # A client that has its stated length may leave before the last chunk has come.
            self._owed_bytes = 0 if chunk.last else self._owed_bytes - len(chunk.body)
            more = self._owed_bytes > 0
            await self._write(chunk.body, more)
            if not more:
                return

    async def _write(self, body: bytes | memoryview, more: bool) -> None:
        """In pieces, so that the connection buffers little for a slow client."""
        starts = range(0, max(len(body), 1), _PIECE_BYTES)
        for start in starts:
            piece, follows = bytes(body[start : start + _PIECE_BYTES]), more or start < starts[-1]
            await self._send({"type": "http.response.body", "body": piece, "more_body": follows})

    async def _begin(self, chunk: Chunk) -> None:
        self._begun, named = True, {name.lower(): value for name, value in chunk.headers}
        if (length := named.get(b"content-length", b"")).isdigit():
            self._owed_bytes = int(length)
        headers = chunk.headers
        if REQUEST_ID not in named:
            headers = [*headers, (REQUEST_ID, self._request_id)]
        await self._send(
            {"type": "http.response.start", "status": chunk.status, "headers": headers}
        )

    def _refuse(self, status: int, text: str) -> None:
        if not self._begun:
            raise Refusal(status, text) from None

    def _with_trouble(self, clause: str) -> str:
        if (trouble := self._router.trouble) not in clause:
            clause = f"{clause}: {trouble}"
        return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."
