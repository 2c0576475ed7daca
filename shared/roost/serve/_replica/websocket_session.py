"""Runs one WebSocket in a replica as an ASGI call, on the user's loop.

What the application sends leaves as the items of the request's reply. What the client sends comes
in calls from the proxy, each of which returns once there is space for more.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from roost.serve._common.tracebacks import print_failure
from roost.serve._common.websocket_messages import (
    CloseCode,
    Message,
    MessageBuffer,
    close_message,
    disconnect_message,
)
from roost.serve.exceptions import BackPressureError, DeploymentUnavailableError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Scope

# How long an application has to return by itself, once its request has been cancelled.
_CANCEL_AFTER_S = 5.0
_MAX_REASON_BYTES = 123
_ACCEPT, _SEND, _CLOSE = "websocket.accept", "websocket.send", "websocket.close"
_DENIAL_START, _DENIAL_BODY = "websocket.http.response.start", "websocket.http.response.body"
# By the last message that the application has sent: those that may follow.
_MAY_FOLLOW = {
    "": (_ACCEPT, _CLOSE, _DENIAL_START),
    _ACCEPT: (_SEND, _CLOSE),
    _SEND: (_SEND, _CLOSE),
    _DENIAL_START: (_DENIAL_BODY,),
    _DENIAL_BODY: (_DENIAL_BODY,),
}


class ClientGone(OSError):
    """What `send` raises once the connection has closed. ASGI asks for an OSError."""


class WebSocketSession:
    """The `receive` and `send` of one WebSocket, with a bounded buffer behind each."""

    def __init__(self) -> None:
        self._incoming = MessageBuffer()
        self._outgoing = MessageBuffer()
        # The messages that were taken from `_incoming`, and that the application has yet to get.
        self._unreceived: deque[Message] = deque([{"type": "websocket.connect"}])
        self._disconnect = disconnect_message(CloseCode.CONNECTION_LOST)
        self._last_sent = ""

    async def run(self, app: "ASGIApp", scope: "Scope") -> AsyncGenerator[list[Message]]:
        """Call the application, and yield what it sends. This ends only when it has returned."""
        running = asyncio.create_task(self._call(app, scope))
        try:
            while messages := await self._outgoing.next_messages():
                yield messages
            await asyncio.wait([running])
        finally:
            # If the application still runs, the proxy has died or the client left in the handshake.
            self._end(self._disconnect)
            await asyncio.wait([running], timeout=_CANCEL_AFTER_S if self._last_sent else 0)
            running.cancel()
            await asyncio.wait([running])

    async def deliver(self, messages: list[Message] | None) -> None:
        """Take the client's messages, and return when there is space for more.

        None says that the client has gone, although its last messages may still be on their way.
        """
        if messages is None:
            return self._outgoing.close()
        for message in messages:
            if message["type"] == "websocket.disconnect":
                self._end(message)
            else:
                self._incoming.add(message)
        return await self._incoming.wait_for_space()

    def close_for_restart(self) -> None:
        """Tell both the client and the application that the replica is stopping."""
        self._close(CloseCode.SERVICE_RESTART, 503, "The replica is stopping.")

    async def _call(self, app: "ASGIApp", scope: "Scope") -> None:
        """Call the application, and close the connection if it has not."""
        try:
            await app(scope, self._receive, self._send)
            if not self._last_sent and not self._outgoing.closed:
                raise RuntimeError("the ASGI application returned without accepting or closing")
        except (BackPressureError, DeploymentUnavailableError):
            text = "A deployment that this one calls is full, or has failed."
            self._close(CloseCode.TRY_AGAIN_LATER, 503, text)
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if not (self._outgoing.closed and _is_disconnect(error)):
                print_failure(f"the WebSocket {scope['path']!r}", error)
            self._close(CloseCode.SERVER_ERROR, 500, "Internal Server Error")
        finally:
            self._close(CloseCode.NORMAL, 500, "")

    def _close(self, code: CloseCode, status: int, text: str) -> None:
        """Close with `code`, or refuse with `status` if the application has not accepted."""
        if self._last_sent in (_ACCEPT, _SEND):
            self._outgoing.add(close_message(code, text))
        elif self._last_sent:
            self._outgoing.add({"type": _DENIAL_BODY, "body": b""})
        else:
            self._outgoing.add({"type": _DENIAL_START, "status": status, "headers": []})
            self._outgoing.add({"type": _DENIAL_BODY, "body": text.encode()})
        self._end(disconnect_message(code, text))

    def _end(self, disconnect: Message) -> None:
        """Close both ways. The application gets `disconnect` after the messages that are here."""
        if not self._incoming.closed:
            self._disconnect = disconnect
        self._incoming.close()
        self._outgoing.close()

    async def _receive(self) -> Message:
        if not self._unreceived:
            await self._incoming.wait_for_messages()
            self._unreceived += self._incoming.take_all()
        return self._unreceived.popleft() if self._unreceived else self._disconnect

    async def _send(self, message: Message) -> None:
        """Buffer one ASGI message, and wait if too much is still unsent."""
        kind = message["type"]
        if self._outgoing.closed:
            if kind == _CLOSE:
                return
            # The yield keeps a loop that ignores this error from blocking all other requests.
            await asyncio.sleep(0)
            raise ClientGone("the WebSocket is closed")
        if kind not in _MAY_FOLLOW[self._last_sent]:
            raise RuntimeError(f"the ASGI message {kind} is out of place")
        self._outgoing.add(plain := _plain_copy(message))
        self._last_sent = kind
        if kind == _CLOSE:
            self._end(disconnect_message(plain["code"], plain["reason"]))
        elif kind == _DENIAL_BODY and not plain["more_body"]:
            self._end(self._disconnect)
        # Let the reader run, or a handler that computes between its messages would send none.
        await asyncio.sleep(0)
        await self._outgoing.wait_for_space()


def _plain_copy(message: Message) -> Message:
    """Return a message with only built-in values, as the proxy may lack the user's modules."""
    kind = str(message["type"])
    if kind == _SEND:
        if (content := message.get("bytes")) is not None:
            return {"type": kind, "bytes": bytes(memoryview(content))}
        if not isinstance(text := message.get("text"), str):
            raise TypeError(f"a WebSocket's text must be a str, not a {type(text).__name__}")
        return {"type": kind, "text": text.encode().decode()}
    if kind == _CLOSE:
        reason = str(message.get("reason") or "").encode(errors="replace")[:_MAX_REASON_BYTES]
        return close_message(message.get("code", CloseCode.NORMAL), reason.decode(errors="ignore"))
    if kind == _DENIAL_BODY:
        body, more = bytes(message.get("body", b"")), bool(message.get("more_body"))
        return {"type": kind, "body": body, "more_body": more}
    headers = [(bytes(name), bytes(value)) for name, value in message.get("headers") or ()]
    if kind == _DENIAL_START:
        return {"type": kind, "status": int(message["status"]), "headers": headers}
    subprotocol = message.get("subprotocol")
    return {"type": kind, "subprotocol": subprotocol and str(subprotocol), "headers": headers}


def _is_disconnect(error: BaseException) -> bool:
    """True for the errors by which a handler that does not catch them learns of a close."""
    from starlette.websockets import WebSocketDisconnect

    return isinstance(error, ClientGone | WebSocketDisconnect)
