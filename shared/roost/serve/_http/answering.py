"""In a replica: runs an HTTP request as ASGI, and gives its response in chunks."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from roost.core.model.escapes import escaped
from roost.serve._http.ingress import application_of
from roost.serve._http.messages import Chunk, HttpRequest
from roost.serve._user_code import MAX_THREADS
from roost.serve.exceptions import BackPressureError, DeploymentUnavailableError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from roost.serve._http.lifespan import Lifespan

# An application that has written this much ahead of its client waits.
_UNSENT_BYTES = 2**16
_ANYIO_THREADS = 40
_THREAD_POLL_S = 0.01
_TEXT = [(b"content-type", b"text/plain; charset=utf-8")]
_SERVER_ERROR = Chunk(500, _TEXT, b"Internal Server Error", True)
_UNAVAILABLE = Chunk(503, _TEXT, b"A deployment that this one calls is full, or has failed.", True)


class Answerer:
    def __init__(self, target: Any, call: Callable[..., Awaitable[Any]]) -> None:
        """`target` is the deployment's instance or function, and `call(f, *args)` runs its code."""
        self._target = target
        self._call = call
        self._app: ASGIApp = self._plain
        self._lifespan: Lifespan | None = None

    async def start(self) -> None:
        if (app := await application_of(self._target)) is not None:
            from anyio.to_thread import current_default_thread_limiter

            from roost.serve._http.lifespan import Lifespan

            # Plain routes run in these threads, which would cap max_ongoing_requests at 40.
            if (threads := current_default_thread_limiter()).total_tokens == _ANYIO_THREADS:
                threads.total_tokens = MAX_THREADS
            self._app, self._lifespan = app, Lifespan(app)
            await self._lifespan.step("startup")

    @property
    def has_lifespan(self) -> bool:
        return self._lifespan is not None

    async def stop(self) -> None:
        if self._lifespan:
            await self._lifespan.step("shutdown")

    async def answer(self, request: HttpRequest) -> AsyncGenerator[Chunk]:
        """It ends after the last chunk only once the application has, background tasks and all.

        A response that fails midway has no last chunk.
        """
        exchange = _Exchange(request.body)
        scope = request.scope | {"state": dict(self._lifespan.state) if self._lifespan else {}}
        running = asyncio.create_task(exchange.run(self._app, scope))
        try:
            while chunk := await exchange.next_chunk():
                yield chunk
        finally:
            if not running.done():
                exchange.abandoned = True
                await _cancel_outside_threads(running)

    async def _plain(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        from starlette.exceptions import HTTPException
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        from roost.serve._http.responses import response_of

        target = self._target
        if not callable(target):
            raise TypeError(f"{type(target).__name__} needs __call__ or @ingress to answer HTTP")
        function = target if hasattr(target, "__code__") else target.__call__
        arguments = [Request(scope, receive, send)] if _takes_request(function) else []
        try:
            result = await self._call(function, *arguments)
        except HTTPException as error:
            result = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        await response_of(result)(scope, receive, send)


class _Exchange:
    """What the application writes gathers here, so a whole response is usually one chunk."""

    def __init__(self, body: bytes) -> None:
        # Nobody reads the response any more.
        self.abandoned = False
        self._body: bytes | None = body
        self._start: Message | None = None
        self._unsent = bytearray()
        self._begun = self._ended = self._owes_last = False
        self._failure: Chunk | None = None
        self._news = asyncio.Event()
        self._room = asyncio.Event()
        self._complete = asyncio.Event()

    async def run(self, app: "ASGIApp", scope: "Scope") -> None:
        try:
            await app(scope, self._receive, self._send)
            if not self._complete.is_set():
                raise RuntimeError("the ASGI application returned before it had sent a response")
        except (BackPressureError, DeploymentUnavailableError):
            if not self._begun:
                # In place of the 500 that Starlette sends before it raises.
                self._failure = _UNAVAILABLE
        except BaseException:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # An error's text often repeats what the client has sent.
            text = f"{scope['method']} {scope['path']!r} failed:\n{traceback.format_exc()}"
            print(escaped(text, keep="\n\t"), end="", file=sys.stderr)
        finally:
            self._ended = True
            self._news.set()

    async def next_chunk(self) -> Chunk | None:
        while not (self._start or self._unsent or self._owes_last or self._ended):
            self._news.clear()
            await self._news.wait()
        begun, self._begun = self._begun, True
        if not begun and self._ended and (self._failure or not self._complete.is_set()):
            self._start, self._unsent, self._owes_last = None, bytearray(), False
            return self._failure or _SERVER_ERROR
        if not (self._start or self._unsent or self._owes_last):
            return None
        start = self._start or {}
        headers = [(bytes(name), bytes(value)) for name, value in start.get("headers", ())]
        chunk = Chunk(int(start.get("status", 0)), headers, bytes(self._unsent), self._owes_last)
        self._start, self._unsent, self._owes_last = None, bytearray(), False
        self._room.set()
        return chunk

    async def _receive(self) -> "Message":
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        # A client that leaves sooner cancels the request instead.
        await self._complete.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: "Message") -> None:
        if self.abandoned:
            # Until it is cancelled. A plain generator would go straight back to its thread.
            await asyncio.Future()
        started = self._begun or self._start is not None
        expected = "http.response.body" if started else "http.response.start"
        if message["type"] != expected or self._complete.is_set():
            raise RuntimeError(f"the ASGI message {message['type']} is out of place")
        self._news.set()
        if not started:
            self._start = message
            return
        self._unsent += message.get("body", b"")
        if not message.get("more_body"):
            self._owes_last = True
            self._complete.set()
        elif len(self._unsent) >= _UNSENT_BYTES:
            self._room.clear()
            await self._room.wait()
        else:
            # Or a generator that computes between its items would keep all of them back.
            await asyncio.sleep(0)


async def _cancel_outside_threads(request: asyncio.Task[None]) -> None:
    """Cancels a request once it is not waiting for a thread, and waits for it to end.

    Starlette runs plain routes and generators in anyio's threads. Cancelling would leave such a
    thread running, unseen by `max_ongoing_requests`, `reconfigure` and a graceful stop.
    """
    from anyio.to_thread import current_default_thread_limiter

    while request in current_default_thread_limiter().statistics().borrowers:
        await asyncio.sleep(_THREAD_POLL_S)
    request.cancel()
    await asyncio.wait([request])


def _takes_request(function: Any) -> bool:
    """A handler that has no use for the request may leave it out."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS:
        return True
    return bool(code.co_argcount > inspect.ismethod(function))
