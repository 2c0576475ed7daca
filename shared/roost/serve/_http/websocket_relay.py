"""Carries one WebSocket between its client and a replica, for as long as its handler runs."""

import asyncio
import contextlib
import uuid
from typing import Any

from starlette.types import Receive, Scope, Send

from roost.actor import ActorHandle
from roost.exceptions import RayError
from roost.serve._common.messages import RequestMetadata
from roost.serve._common.websocket_messages import (
    CloseCode,
    Message,
    MessageBuffer,
    close_message,
)
from roost.serve._http.relay import Relay
from roost.serve._routing.router import Router

# A replica that is this many lists of messages ahead of a slow client waits.
_MAX_UNREAD_LISTS = 4


class WebSocketRelay(Relay):
    """One WebSocket. Until its handshake is answered, it waits and fails as a request does.

    After that it is not cancelled when its client leaves: the handler is told, and ends by itself.
    """

    _replica: ActorHandle[Any]

    def __init__(
        self, router: Router, metadata: RequestMetadata, scope: Scope, request_id: bytes, send: Send
    ) -> None:
        super().__init__(router, metadata, request_id, send)
        self._scope = scope
        # A client can choose its request's id, so the replica knows the session by another.
        self._session_id = uuid.uuid4().hex
        self._from_client = MessageBuffer()
        self._first_messages: list[Message] = []
        self._client_gone = False

    async def run(self, receive: Receive, timeout_s: float | None) -> None:
        """Relay the WebSocket. `timeout_s` is for the queue and the handshake."""
        await receive()  # This is always `websocket.connect`.
        tasks = [asyncio.create_task(self._read_client(receive))]
        try:
            # Before the handshake, the only message that can come is a disconnect.
            await self._forward_until(self._from_client.wait_for_messages(), timeout_s)
            if self._first_messages:
                tasks.append(asyncio.create_task(self._write_replica()))
                await self._write_client()
        finally:
            for task in tasks:
                task.cancel()
            self._cancel_at_replica()

    async def _forward(self) -> None:
        """Send the request to a replica, and wait for its answer to the handshake."""
        self._replica, self._reply = await self._router.send(
            self._metadata, (self._session_id, self._scope), {}, _MAX_UNREAD_LISTS
        )
        if (first := await anext(self._reply, None)) is None:
            raise RayError("the replica ended the request without an answer")
        self._first_messages = await first

    async def _read_client(self, receive: Receive) -> None:
        while not self._from_client.closed:
            self._from_client.add(message := await receive())
            if message["type"] == "websocket.disconnect":
                self._from_client.close()
            await self._from_client.wait_for_space()

    async def _write_replica(self) -> None:
        """Deliver the client's messages. One call is under way at a time, so they stay in order."""
        # The reply reports the replica's death.
        with contextlib.suppress(RayError):
            while messages := await self._from_client.next_messages():
                await self._replica.deliver.remote(self._session_id, messages)

    async def _write_client(self) -> None:
        """Send the replica's messages until its handler has returned, or it has died."""
        assert self._reply is not None
        if "headers" in (answer := self._first_messages[0]):
            answer["headers"] = self._with_request_id(answer["headers"])
        try:
            await self._write(self._first_messages)
            async for ref in self._reply:
                await self._write(await ref)
            self._reply = None
        except RayError:
            await self._close_with_error("The replica was lost.")

    async def _write(self, messages: list[Message]) -> None:
        """Send messages to the client. Once it has gone, tell the replica, and drop them."""
        if self._client_gone:
            return
        try:
            for message in messages:
                await self._send(message)
        except Exception as error:
            if not isinstance(error, OSError):
                await self._close_with_error("The application sent an invalid message.")
            self._client_gone = True
            # The disconnect may be stuck behind messages that the handler never reads.
            await self._replica.deliver.remote(self._session_id, None)

    async def _close_with_error(self, reason: str) -> None:
        # Uvicorn raises errors of several kinds for a connection that has closed already.
        with contextlib.suppress(Exception):
            await self._send(close_message(CloseCode.SERVER_ERROR, reason))
