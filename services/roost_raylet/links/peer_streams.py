"""The byte stream from one raylet to another, which outlasts broken connections.

This is the I/O around `roost.protocol.resumable`: it opens a new gRPC stream whenever the last one
breaks. `peers` has one of each end for every node that it talks to.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, NoReturn

import grpc

from roost.internal.raylet_pb2 import Frame
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.protocol import AskQuestion, Message, Ping
from roost.protocol.resumable import ACKNOWLEDGE_WITHIN_S, StreamReceiver, StreamSender
from roost.protocol.wire import Unpacker
from roost.system.concurrency import backoff_delays, first_to_end, wait_for_event
from roost_raylet.links.client_links import StreamLink


class Outbound:
    """The sending end of the stream to one raylet."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.link = StreamLink()
        self._channel = channel
        self.stub: Any = RayletStub(self._channel)
        self.task: asyncio.Task[None] | None = None
        self._sender = StreamSender()
        # How many blobs are being read over its channel.
        self.transfers = 0
        self._connected = False
        self._progressed = False
        self.stalled_checks = 0

    @property
    def offset(self) -> int:
        """How many bytes have been written to a stream. At 0, the peer has seen no message."""
        return self._sender.offset

    def check_progress(self) -> int:
        """Return how many checks in a row, this one included, have found the stream stalled.

        Checks are counted in place of seconds, so that a pause of this process blames nobody.
        """
        has_work = self._sender.unacknowledged_bytes or self.link.unsent.packed
        is_idle = self._connected and not has_work
        if is_idle or self._progressed:
            self.stalled_checks = 0
        else:
            self.stalled_checks += 1
        self._progressed = False
        if is_idle and self.transfers:
            # A transfer that hangs would otherwise show only when gRPC's keep-alive gives up.
            self.link.send(AskQuestion(0, Ping()))
        return self.stalled_checks

    async def run(self, metadata: Sequence[tuple[str, str]]) -> NoReturn:
        """Keep a gRPC stream open to the peer, and reconnect whenever it breaks."""
        retry = backoff_delays()
        async with self._channel:
            while True:
                stream = self.stub.Deliver(metadata=metadata)
                try:
                    if await self._read_acknowledgement(stream):
                        self._connected = True
                        retry = backoff_delays()
                        await first_to_end(self._write(stream), self._read(stream))
                except grpc.aio.AioRpcError:
                    pass
                finally:
                    self._connected = False
                    stream.cancel()
                await asyncio.sleep(next(retry))

    async def _read_acknowledgement(self, stream: Any) -> bool:
        """Read an acknowledgement and drop the frames that it covers. False at the stream's end."""
        frame = await stream.read()
        if frame is grpc.aio.EOF:
            return False
        if self._sender.acknowledge(frame.offset):
            self._progressed = True
        return True

    async def _read(self, stream: Any) -> None:
        while await self._read_acknowledgement(stream):
            pass

    async def _write(self, stream: Any) -> None:
        """Send the unacknowledged frames again, and then whatever the link has to send."""
        # A write to a stream that has ended fails in several ways.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
            for segment in self._sender.to_resend():
                await stream.write(Frame(data=segment.data, offset=segment.offset))
            async for chunk in self.link.chunks():
                await stream.write(Frame(data=chunk, offset=self._sender.add(chunk).offset))


class Inbound:
    """The receiving end of the stream from one raylet. `deliver` returns False to end it."""

    def __init__(self, deliver: Callable[[list[Message]], bool]) -> None:
        self._deliver = deliver
        self._unpacker = Unpacker()
        self._receiver = StreamReceiver()
        # The reader of each gRPC stream that is open.
        self._readers: dict[asyncio.Future[None], None] = {}

    def close(self) -> None:
        """End the gRPC streams that are open."""
        for reading in self._readers:
            reading.cancel()

    async def serve(self, frames: AsyncIterator[Frame]) -> AsyncGenerator[Frame]:
        """Read one gRPC stream, and yield acknowledgements. An earlier stream may still be open."""
        # Set when any frame has arrived, and when enough have to be acknowledged at once.
        any_new, many_new = asyncio.Event(), asyncio.Event()

        async def read() -> None:
            async for frame in frames:
                data = self._receiver.accept(frame.offset, frame.data)
                if data and not self._deliver(self._unpacker.feed(data)):
                    return
                any_new.set()
                if self._receiver.must_acknowledge():
                    many_new.set()

        def wake(_: object) -> None:
            any_new.set()
            many_new.set()

        reading = asyncio.ensure_future(read())
        reading.add_done_callback(wake)
        self._readers[reading] = None
        try:
            while not reading.done():
                any_new.clear()
                yield Frame(offset=self._receiver.acknowledge())
                await any_new.wait()
                await wait_for_event(many_new, ACKNOWLEDGE_WITHIN_S)
            if not reading.cancelled():
                reading.result()
        finally:
            del self._readers[reading]
            reading.cancel()
