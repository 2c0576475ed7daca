"""Limits the public streams of events, output and exports: how many are open, and how slow."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from google.protobuf.message import Message

from roost.core.model.errors import RefusalCode, Refused
from roost.rpc.server import Context

# Streams are counted, as each holds a connection to Redis.
MAX_OPEN_STREAMS = 256
STALL_TIMEOUT_S = 30.0


class StreamLimiter:
    """A count of the open streams, which drops a stream whose client stops reading."""

    def __init__(
        self, max_open: int = MAX_OPEN_STREAMS, stall_timeout_s: float = STALL_TIMEOUT_S
    ) -> None:
        self._max_open, self._stall_timeout_s = max_open, stall_timeout_s
        self._open_streams = 0

    @contextlib.contextmanager
    def open(self, context: Context) -> Iterator[Callable[[Message], Awaitable[None]]]:
        """Count one stream as open, and give the function that sends a reply on it.

        Raises `Refused` if too many are open. That function raises it if the client has stalled.
        """
        if self._open_streams >= self._max_open:
            message = f"{self._max_open} streams are open already, which is the limit"
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
        self._open_streams += 1
        try:
            yield lambda reply: self._send(context, reply)
        finally:
            self._open_streams -= 1

    async def _send(self, context: Context, reply: Message) -> None:
        """Write one reply. It waits only once the buffers on the way to the client are full."""
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                await context.write(reply)
        except TimeoutError:
            raise Refused(
                RefusalCode.ABORTED,
                f"the stream was dropped, as it was not read for {self._stall_timeout_s:g} s: "
                "call again, from after the last reply",
            ) from None
