"""The streams that follow the log or a job's output: how many there may be, and how slow."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from google.protobuf.message import Message

from roost.core.model.errors import RefusalCode, Refused
from roost.rpc.server import Context

# Each holds a connection to Redis.
MAX_OPEN_STREAMS = 256
STALL_S = 30.0


class StreamLimiter:
    def __init__(self, most: int = MAX_OPEN_STREAMS, stall_s: float = STALL_S) -> None:
        self._most, self._stall_s = most, stall_s
        self._open = 0

    @contextlib.contextmanager
    def open(self, context: Context) -> Iterator[Callable[[Message], Awaitable[None]]]:
        """Gives the function that sends one reply. Both raise `Refused`."""
        if self._open >= self._most:
            message = f"{self._most} streams are open already, which is the limit"
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
        self._open += 1
        try:
            yield lambda reply: self._send(context, reply)
        finally:
            self._open -= 1

    async def _send(self, context: Context, reply: Message) -> None:
        """A write waits only once the buffers on the way are full."""
        try:
            async with asyncio.timeout(self._stall_s):
                await context.write(reply)
        except TimeoutError:
            raise Refused(
                RefusalCode.ABORTED,
                f"the stream was dropped, as it was not read for {self._stall_s:g} s: call again, "
                "from after the last reply",
            ) from None
