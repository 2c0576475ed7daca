"""A raylet's end of the link to a driver on another machine, which outlasts broken connections.

To the rest of the raylet it is one `Link`, from the driver's first gRPC stream until the driver
leaves or stays away for its grace period. The other end is the SDK's `LinkState`.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from roost import protocol as p
from roost.internal.raylet_pb2 import Frame, StreamEnd, StreamStart
from roost.protocol.resumable import (
    HEARTBEAT_S,
    SILENCE_TIMEOUT_S,
    LinkSender,
    Segment,
    StreamReceiver,
)
from roost.system.concurrency import first_to_end
from roost.system.processes import process_identity, start_time_s
from roost_raylet.links.client_links import StreamLink
from roost_raylet.links.send_queue import Outgoing

_MAX_ENDS_KEPT = 10_000

Write = Callable[[Frame], Awaitable[None]]


class RemoteLink(StreamLink):
    """The link to one remote driver, over whichever of its gRPC streams came last."""

    def __init__(self, start: StreamStart) -> None:
        super().__init__()
        self.grace_s = start.grace_s
        # True if the link closed because its driver stayed away.
        self.timed_out = False
        # The detail of the Goodbye that the driver was sent, if any.
        self.goodbye = ""
        # True while the driver's connection is broken or silent, and it may yet come back.
        self.is_away = False
        self.on_away_changed: Callable[[], None] = lambda: None
        self._sender = LinkSender()
        self._receiver = StreamReceiver()
        # A driver on this machine is known to be dead when its process is, with no need to wait.
        is_local = start.process_identity and process_identity(start.pid) == start.process_identity
        self.local_pid = start.pid if is_local else 0
        # The present stream's event, which is set when it is replaced. None while there is none.
        self._replaced: asyncio.Event | None = None
        self._heard_s = self._loop.time()
        self._deadline_s: float | None = None
        self._heartbeat_is_due = False
        self._has_left = asyncio.Event()

    def send(self, message: Outgoing) -> None:
        if type(message) is p.Goodbye and not (self.closed or self.goodbye):
            self.goodbye = message.detail
        super().send(message)

    async def serve(self, first: Frame, frames: AsyncIterator[Frame], write: Write) -> None:
        """Carry the link over a new stream, until that breaks or is replaced, or the driver leaves.

        The last stream may still seem open, as when the driver's machine has slept.
        """
        if self._replaced:
            self._replaced.set()
        replaced = self._replaced = asyncio.Event()
        self._deadline_s = None
        self._on_acknowledged(first.acknowledged)
        self._check_driver()
        try:
            await first_to_end(
                self._read(frames),
                self._write_frames(write, replaced),
                replaced.wait(),
                self._has_left.wait(),
            )
        finally:
            if self._replaced is replaced and not self._has_left.is_set():
                self._on_broken()

    async def run(self) -> None:
        """Send heartbeats until the driver has left, died or stayed away, and then close."""
        while not self._has_left.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._has_left.wait()
            self._sender.tick(HEARTBEAT_S)
            self._heartbeat_is_due = True
            self._has_output.set()
            self._check_driver()

    def _check_driver(self) -> None:
        """End the link of a driver that has died or stayed away, and note whether it is away.

        Silence alone ends no link, as a driver is silent while a long call holds its GIL. gRPC
        breaks a stream whose other end is really gone, but may take half a minute.
        """
        now_s = self._loop.time()
        if self.local_pid and _has_exited(self.local_pid):
            self._leave()
        elif self._deadline_s is not None and now_s >= self._deadline_s:
            self.timed_out = not self.closed
            self._leave()
        is_away = self._deadline_s is not None or now_s - self._heard_s >= SILENCE_TIMEOUT_S
        if is_away != self.is_away and not self.closed:
            self.is_away = is_away
            self.on_away_changed()

    def _leave(self) -> None:
        self._has_left.set()
        self.close()

    def _on_broken(self) -> None:
        """Start the grace period, from the moment at which the driver starts its own.

        That is now, or earlier if the stream was silent for long. Such a driver may only have been
        busy, so it still gets a short while.
        """
        now_s = self._loop.time()
        lost_s = min(now_s, self._heard_s + SILENCE_TIMEOUT_S)
        self._deadline_s = max(lost_s + self.grace_s, now_s + min(self.grace_s, SILENCE_TIMEOUT_S))
        self._replaced = None
        self._check_driver()

    def _on_acknowledged(self, offset: int) -> None:
        self._heard_s = self._loop.time()
        was_full = self._sender.is_full
        if self._sender.acknowledge(offset) and was_full:
            self._has_output.set()

    async def _read(self, frames: AsyncIterator[Frame]) -> None:
        async for frame in frames:
            if frame.HasField("end"):
                self._leave()
                return
            self._on_acknowledged(frame.acknowledged)
            # Accepting and handling are one step, so a stream that is replaced loses nothing.
            if data := self._receiver.accept(frame.offset, frame.data):
                if self._receiver.must_acknowledge():
                    self._has_output.set()
                await self.feed(data)

    async def _write_frames(self, write: Write, replaced: asyncio.Event) -> None:
        """Write the unacknowledged segments again, and then whatever there is to send.

        A stream that is replaced may wake once more before it is cancelled. It must cut no segment
        then, as the new stream may have taken its list of those to send again.
        """
        # A write to a stream that has ended fails in several ways.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
            await write(self._frame())
            for segment in self._sender.to_resend():
                await write(self._frame(segment))
            while not replaced.is_set():
                if self.unsent.packed and not self._sender.is_full:
                    segment = self._sender.cut(self.unsent.packed)
                    self.unsent.sent(len(segment.data))
                    await write(self._frame(segment))
                elif self.closed and not self.unsent:
                    await write(Frame(end=StreamEnd()))
                    # The stream stays open until the driver says that it has had everything.
                    await replaced.wait()
                elif self._heartbeat_is_due or self._receiver.must_acknowledge():
                    await write(self._frame())
                else:
                    self._has_output.clear()
                    await self._has_output.wait()

    def _frame(self, segment: Segment | None = None) -> Frame:
        """Return a frame with the acknowledgement, and a segment if one is given."""
        self._heartbeat_is_due = False
        acknowledged = self._receiver.acknowledge()
        if segment is None:
            return Frame(acknowledged=acknowledged)
        return Frame(data=segment.data, offset=segment.offset, acknowledged=acknowledged)


class RemoteLinks:
    """A raylet's remote links by their secret keys, and why recent ones ended.

    This outlasts a node id, so a driver that was away hears why its node is gone.
    """

    def __init__(self) -> None:
        self._links: dict[str, tuple[RemoteLink, asyncio.Task[None]]] = {}
        self._ends: OrderedDict[str, StreamEnd] = OrderedDict()

    def is_new(self, start: StreamStart) -> bool:
        """True if a stream is to begin a link. The first stream may have been lost unanswered."""
        key = start.session_key
        return not (start.resumes or key in self._links or key in self._ends)

    def open(self, start: StreamStart) -> RemoteLink:
        link, key = RemoteLink(start), start.session_key
        self._links[key] = link, asyncio.ensure_future(self._run(key, link))
        return link

    async def serve(self, first: Frame, frames: AsyncIterator[Frame], write: Write) -> bool:
        """Serve a stream, or tell its driver why its link ended. False if the link is unknown."""
        key = first.start.session_key
        if key in self._links:
            await self._links[key][0].serve(first, frames, write)
        elif key in self._ends:
            await write(Frame(end=self._ends[key]))
        else:
            return False
        return True

    async def _run(self, key: str, link: RemoteLink) -> None:
        try:
            await link.run()
        finally:
            del self._links[key]
            self._ends[key] = StreamEnd(detail=link.goodbye, timed_out=link.timed_out)
            if len(self._ends) > _MAX_ENDS_KEPT:
                self._ends.popitem(last=False)


def _has_exited(pid: int) -> bool:
    try:
        return start_time_s(pid) is None
    except OSError:  # This process has no file descriptor to spare.
        return False
