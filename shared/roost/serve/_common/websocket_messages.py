"""The close codes and the buffer that the proxy and replicas use for a WebSocket's messages."""

import asyncio
from collections.abc import MutableMapping
from enum import IntEnum
from typing import Any

# An ASGI message.
Message = MutableMapping[str, Any]

_MAX_BYTES = 2**18
# What a message counts for besides its content, so that empty ones are bounded too.
_OVERHEAD_BYTES = 256


class CloseCode(IntEnum):
    """The codes of RFC 6455 and its registry that Serve itself gives."""

    NORMAL = 1000
    CONNECTION_LOST = 1006
    SERVER_ERROR = 1011
    SERVICE_RESTART = 1012
    TRY_AGAIN_LATER = 1013


def close_message(code: int, reason: str = "") -> Message:
    return {"type": "websocket.close", "code": int(code), "reason": reason}


def disconnect_message(code: int, reason: str = "") -> Message:
    return {"type": "websocket.disconnect", "code": int(code), "reason": reason}


class MessageBuffer:
    """The messages that travel one way, between a writer and a reader on one event loop.

    The reader takes all that there are, so a busy connection needs few calls. The writer keeps the
    buffer bounded, by waiting for space after it has added to it.
    """

    def __init__(self) -> None:
        self.closed = False
        self._messages: list[Message] = []
        self._size_bytes = 0
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    def add(self, message: Message) -> None:
        """Add a message, or drop it if the buffer is closed."""
        if not self.closed:
            content = message.get("bytes") or message.get("text") or message.get("body") or ""
            self._messages.append(message)
            self._size_bytes += len(content) + _OVERHEAD_BYTES
            self._readable.set()

    def close(self) -> None:
        """Take no more messages. The reader still gets those that are here."""
        self.closed = True
        self._readable.set()
        self._writable.set()

    async def wait_for_space(self) -> None:
        while self._size_bytes >= _MAX_BYTES and not self.closed:
            self._writable.clear()
            await self._writable.wait()

    async def wait_for_messages(self) -> None:
        while not (self._messages or self.closed):
            self._readable.clear()
            await self._readable.wait()

    def take_all(self) -> list[Message]:
        messages, self._messages, self._size_bytes = self._messages, [], 0
        self._writable.set()
        return messages

    async def next_messages(self) -> list[Message]:
        """Wait for messages, and take all. Return none once the buffer is closed and empty."""
        await self.wait_for_messages()
        return self.take_all()
