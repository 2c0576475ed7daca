"""Decides what a remote driver sends on its link, when it reconnects, and when it gives up.

`grpc_transport` does the I/O around it, under one lock. Nothing here has a thread, a socket or a
clock, so a simulator can run it as it is. The other end is the raylet's `RemoteLink`.
"""

from collections import deque

from roost.internal.raylet_pb2 import Frame, StreamEnd, StreamStart
from roost.protocol.resumable import (
    HEARTBEAT_S,
    SILENCE_TIMEOUT_S,
    LinkSender,
    Segment,
    StreamReceiver,
)

# After this much silence, a call with a timeout stops waiting for the raylet's word.
_QUIET_AFTER_S = 3 * HEARTBEAT_S
# On a slow link, heartbeats queue behind a download. A joining raylet is slow to answer too.
_SLOW_SILENCE_TIMEOUT_S = 20.0
# A longer step of the clock is a pause of this process, which says nothing about the link.
_LONGEST_TICK_S = 1.0
# While the link works, a longer queue would only delay the answers to later questions.
_MAX_UNSENT_BYTES = 2**20
_MAX_UNSENT_BYTES_WHILE_QUIET = 32 * 2**20


class LinkState:
    """The driver's end of its link: a resumable stream each way, over one connection at a time."""

    def __init__(self, start: StreamStart) -> None:
        self._start = start
        # Why the link is over, once either end has said so or the grace period has passed.
        self.end: StreamEnd | None = None
        self.was_ended_by_raylet = False
        # True from the raylet's first frame on a connection until that connection is lost.
        self.is_connected = False
        # How long the link has been lost: this time, and in all.
        self.away_s = 0.0
        self.total_away_s = 0.0
        self._silent_s = 0.0
        self._since_heartbeat_s = 0.0
        self._unsent = bytearray()
        self._sender = LinkSender()
        self._receiver = StreamReceiver()
        # What the present connection has yet to carry before anything new.
        self._to_resend: deque[Segment] = deque()
        # What has arrived and has not been read. It is not acknowledged, so the raylet's window
        # bounds it.
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        # Where in the outgoing stream the last call ends.
        self._calls_offset = 0

    @property
    def grace_s(self) -> float:
        return self._start.grace_s

    @property
    def was_answered(self) -> bool:
        """True if the raylet has answered on any connection."""
        return self._start.resumes

    @property
    def is_quiet(self) -> bool:
        """True if the link is lost, or may be."""
        return not self.is_connected or self._silent_s >= _QUIET_AFTER_S

    @property
    def is_full(self) -> bool:
        """True if a new call should wait before it is queued."""
        limit_bytes = _MAX_UNSENT_BYTES_WHILE_QUIET if self.is_quiet else _MAX_UNSENT_BYTES
        return len(self._unsent) >= limit_bytes

    @property
    def awaits_frame(self) -> bool:
        """True if no data can go out until a frame has come from the raylet."""
        return self._sender.is_full or not self.is_connected

    @property
    def has_undelivered_calls(self) -> bool:
        return self._sender.offset - self._sender.unacknowledged_bytes < self._calls_offset

    def send(self, data: bytes) -> None:
        """Queue bytes. This is one step, so a KeyboardInterrupt cannot leave half of them."""
        self._unsent += data

    def mark_call(self) -> None:
        """Note that the bytes queued so far have a call among them."""
        self._calls_offset = self._sender.offset + len(self._unsent)

    def read(self) -> bytes:
        """Return the next bytes that have arrived, or b"" if there are none."""
        if not self._unread:
            return b""
        data = self._unread.popleft()
        self._unread_bytes -= len(data)
        return data

    def close(self) -> None:
        """End the link, and have the raylet told. What is still unsent is dropped."""
        if self.end is None:
            self.end = StreamEnd()

    def connect(self) -> Frame:
        """Begin a new connection, and return its first frame."""
        self._silent_s = 0.0
        self._to_resend = deque(self._sender.to_resend())
        return Frame(start=self._start, acknowledged=self._acknowledge())

    def next_frame(self) -> Frame | None:
        """Return the next frame for the present connection, if any. One with `end` is its last."""
        if self.end is not None:
            return Frame(end=self.end)
        # Until the raylet has said how far it has read, most of what is sent again would be wasted.
        if self.was_answered and not self.is_connected:
            return None
        if self._to_resend:
            segment = self._to_resend.popleft()
        elif self._unsent and not self._sender.is_full:
            segment = self._sender.cut(self._unsent)
            del self._unsent[: len(segment.data)]
        elif self._since_heartbeat_s >= HEARTBEAT_S or self.must_acknowledge:
            return Frame(acknowledged=self._acknowledge())
        else:
            return None
        return Frame(data=segment.data, offset=segment.offset, acknowledged=self._acknowledge())

    @property
    def must_acknowledge(self) -> bool:
        """True if so much has been read that the raylet should hear of it at once."""
        return self._receiver.must_acknowledge(self._unread_bytes)

    def on_frame(self, frame: Frame) -> None:
        """Take a frame that has arrived on the present connection."""
        self._sender.acknowledge(frame.acknowledged)
        if self.was_answered and not self.is_connected:
            self._to_resend = deque(self._sender.to_resend())
        self._start.resumes = self.is_connected = True
        self.away_s = self._silent_s = 0.0
        if data := self._receiver.accept(frame.offset, frame.data):
            self._unread.append(data)
            self._unread_bytes += len(data)
        if frame.HasField("end"):
            self.was_ended_by_raylet = True
            if self.end is None:
                self.end = frame.end

    def on_download_progress(self) -> None:
        """Note that a piece of a blob has come over the present connection, which so works."""
        self._silent_s = 0.0

    def on_disconnected(self) -> None:
        self.is_connected = False

    def tick(self, elapsed_s: float) -> None:
        """Let time pass. The link ends here if it has been lost for the grace period."""
        elapsed_s = min(elapsed_s, _LONGEST_TICK_S)
        self._sender.tick(elapsed_s)
        self._silent_s += elapsed_s
        self._since_heartbeat_s += elapsed_s
        if self.was_answered and not self.is_connected:
            self.away_s += elapsed_s
            self.total_away_s += elapsed_s
            if self.away_s >= self.grace_s and self.end is None:
                self.end = StreamEnd(timed_out=True)

    def must_reconnect(self, is_downloading: bool) -> bool:
        """True if the present connection has been silent for so long that another should be tried.

        With no grace period that would end the job, so the connection is kept until it breaks.
        """
        is_slow = not self.was_answered or (is_downloading and self.is_connected)
        timeout_s = _SLOW_SILENCE_TIMEOUT_S if is_slow else SILENCE_TIMEOUT_S
        return self.grace_s > 0 and self._silent_s >= timeout_s

    def _acknowledge(self) -> int:
        self._since_heartbeat_s = 0.0
        return self._receiver.acknowledge(self._unread_bytes)
