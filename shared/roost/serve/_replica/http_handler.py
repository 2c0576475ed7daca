"""Runs an HTTP request in a replica as an ASGI call, and yields the response in chunks.

This runs on the user's loop. Starlette is imported only when it is needed, so a replica that gets
no HTTP does not load it.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from roost.serve._common.http_messages import HttpRequest, ResponseChunk
from roost.serve._common.request_metrics import count_error
from roost.serve._common.tracebacks import print_failure
from roost.serve._ingress.decorator import application_of
from roost.serve._replica.user_code import MAX_THREADS
from roost.serve._replica.websocket_session import WebSocketSession
from roost.serve.exceptions import BackPressureError, DeploymentUnavailableError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from roost.serve._replica.lifespan import Lifespan

# An application that has written this much more than was sent on waits for its client.
_MAX_UNSENT_BYTES = 2**16
_ANYIO_DEFAULT_THREADS = 40
_THREAD_POLL_S = 0.01
_TEXT = [(b"content-type", b"text/plain; charset=utf-8")]
_SERVER_ERROR = ResponseChunk(500, _TEXT, b"Internal Server Error", True)
_UNAVAILABLE = ResponseChunk(
    503, _TEXT, b"A deployment that this one calls is full, or has failed.", True
)


class HttpHandler:
    """Answers HTTP with a deployment's `ingress` application, or else with its `__call__`."""

    def __init__(self, target: Any, call: Callable[..., Awaitable[Any]]) -> None:
        """`target` is the deployment's instance or function, and `call(f, *args)` runs its code."""
        self._target = target
        self._call = call
        self._app: ASGIApp = self._call_target
        self._lifespan: Lifespan | None = None
        self._websockets: dict[str, WebSocketSession] = {}

    async def start(self) -> None:
        """Make the `ingress` application, if there is one, and run its lifespan's start-up."""
        if (app := await application_of(self._target)) is not None:
            from anyio.to_thread import current_default_thread_limiter

            from roost.serve._replica.lifespan import Lifespan

            # Plain routes run in these threads, which would cap max_ongoing_requests at 40.
            if (threads := current_default_thread_limiter()).total_tokens == _ANYIO_DEFAULT_THREADS:
                threads.total_tokens = MAX_THREADS
            self._app, self._lifespan = app, Lifespan(app)
            await self._lifespan.step("startup")

    @property
    def has_lifespan(self) -> bool:
        return self._lifespan is not None

    async def stop(self) -> None:
        """Run the shutdown of the application's lifespan."""
        if self._lifespan:
            await self._lifespan.step("shutdown")

    async def handle(self, request: HttpRequest) -> AsyncGenerator[ResponseChunk]:
        """Run one request, and yield the chunks of its response.

        The generator ends only when the application returns, which is after its background tasks. A
        response that fails midway has no chunk that is marked as the last.
        """
        exchange = _AsgiExchange(request.body)
        running = asyncio.create_task(exchange.run(self._app, self._with_state(request.scope)))
        try:
            while chunk := await exchange.next_chunk():
                yield chunk
        finally:
            if not running.done():
                exchange.abandoned = True
                await _cancel_outside_threads(running)

    async def handle_websocket(
        self, session_id: str, scope: dict[str, Any]
    ) -> AsyncGenerator[list["Message"]]:
        """Run one WebSocket, and yield lists of what the application sends, until it returns."""
        session = self._websockets[session_id] = WebSocketSession()
        app = self._app if self._lifespan else _refuse_websocket
        try:
            async with contextlib.aclosing(session.run(app, self._with_state(scope))) as sent:
                async for messages in sent:
                    yield messages
        finally:
            del self._websockets[session_id]

    async def deliver(self, session_id: str, messages: list["Message"] | None) -> None:
        """Pass a client's messages to its WebSocket's session, unless that has ended."""
        if session := self._websockets.get(session_id):
            await session.deliver(messages)

    async def close_websockets(self) -> None:
        for session in self._websockets.values():
            session.close_for_restart()

    def _with_state(self, scope: dict[str, Any]) -> dict[str, Any]:
        return scope | {"state": dict(self._lifespan.state) if self._lifespan else {}}

    async def _call_target(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        """The ASGI application of a deployment without `ingress`: it calls the target itself."""
        from starlette.exceptions import HTTPException
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        from roost.serve._replica.responses import response_of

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


class _AsgiExchange:
    """The `receive` and `send` of one ASGI call.

    What the application sends is buffered, so a whole response usually leaves as one chunk.
    """

    def __init__(self, body: bytes) -> None:
        # This is set once nobody reads the response.
        self.abandoned = False
        self._body: bytes | None = body
        self._start_message: Message | None = None
        self._unsent = bytearray()
        self._first_chunk_sent = self._app_returned = self._last_chunk_due = False
        self._failure: ResponseChunk | None = None
        self._output_ready = asyncio.Event()
        self._buffer_emptied = asyncio.Event()
        self._response_complete = asyncio.Event()

    async def run(self, app: "ASGIApp", scope: "Scope") -> None:
        """Call the application. Its error becomes a 500, or a 503 if a callee is unavailable."""
        try:
            await app(scope, self._receive, self._send)
            if not self._response_complete.is_set():
                raise RuntimeError("the ASGI application returned before it had sent a response")
        except (BackPressureError, DeploymentUnavailableError) as error:
            count_error(error)
            if not self._first_chunk_sent:
                # This replaces the 500 that Starlette sends before it raises.
                self._failure = _UNAVAILABLE
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            count_error(error)
            print_failure(f"{scope['method']} {scope['path']!r}", error)
        finally:
            self._app_returned = True
            self._output_ready.set()

    async def next_chunk(self) -> ResponseChunk | None:
        """Wait for output, and return all that is buffered. Return None when no more will come."""
        while not (
            self._start_message or self._unsent or self._last_chunk_due or self._app_returned
        ):
            self._output_ready.clear()
            await self._output_ready.wait()
        first_chunk_sent, self._first_chunk_sent = self._first_chunk_sent, True
        if (
            not first_chunk_sent
            and self._app_returned
            and (self._failure or not self._response_complete.is_set())
        ):
            self._start_message, self._unsent, self._last_chunk_due = None, bytearray(), False
            return self._failure or _SERVER_ERROR
        if not (self._start_message or self._unsent or self._last_chunk_due):
            return None
        start = self._start_message or {}
        headers = [(bytes(name), bytes(value)) for name, value in start.get("headers", ())]
        chunk = ResponseChunk(
            int(start.get("status", 0)), headers, bytes(self._unsent), self._last_chunk_due
        )
        self._start_message, self._unsent, self._last_chunk_due = None, bytearray(), False
        self._buffer_emptied.set()
        return chunk

    async def _receive(self) -> "Message":
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        # The disconnect is reported only after the response. A client that leaves sooner cancels
        # the request instead.
        await self._response_complete.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: "Message") -> None:
        """Buffer one ASGI message of the response, and wait if too much is still unsent."""
        if self.abandoned:
            # Block until the request is cancelled. If this returned, a plain generator would go
            # straight back to its thread, where it cannot be cancelled.
            await asyncio.Future()
        started = self._first_chunk_sent or self._start_message is not None
        expected = "http.response.body" if started else "http.response.start"
        if message["type"] != expected or self._response_complete.is_set():
            raise RuntimeError(f"the ASGI message {message['type']} is out of place")
        self._output_ready.set()
        if not started:
            self._start_message = message
            return
        self._unsent += message.get("body", b"")
        if not message.get("more_body"):
            self._last_chunk_due = True
            self._response_complete.set()
        elif len(self._unsent) >= _MAX_UNSENT_BYTES:
            self._buffer_emptied.clear()
            await self._buffer_emptied.wait()
        else:
            # Let the reader run, or a generator that computes between its items would send none of
            # them until its end.
            await asyncio.sleep(0)


async def _refuse_websocket(scope: "Scope", receive: "Receive", send: "Send") -> None:
    from starlette.responses import PlainTextResponse

    text = "Only a deployment with @serve.ingress takes WebSockets."
    await PlainTextResponse(text, 501)(scope, receive, send)


async def _cancel_outside_threads(request: asyncio.Task[None]) -> None:
    """Cancel a request once it is not waiting for a thread, and wait for it to end.

    Starlette runs plain routes and generators in anyio's threads. Cancelling would leave such a
    thread running, unseen by `max_ongoing_requests`, `reconfigure` and a graceful stop.
    """
    from anyio.to_thread import current_default_thread_limiter

    while request in current_default_thread_limiter().statistics().borrowers:
        await asyncio.sleep(_THREAD_POLL_S)
    request.cancel()
    await asyncio.wait([request])


def _takes_request(function: Any) -> bool:
    """True if the handler has a parameter for the request. One that needs none may omit it."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS:
        return True
    bound_arguments = 1 if inspect.ismethod(function) else 0
    return bool(code.co_argcount > bound_arguments)
