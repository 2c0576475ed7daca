"""Makes one stream of bytes out of connections that break: each byte arrives once and in order.

The sender numbers its bytes, and keeps them until the receiver says how far it has read. On a new
connection it sends all that it has kept again. The streams between raylets and both directions of a
remote driver's link use this. It has no I/O, clock or lock, so a simulator can run it as it is.
"""

from collections import deque
from typing import NamedTuple

# A receiver acknowledges at once when this many bytes have come since it last did.
ACKNOWLEDGE_EVERY_BYTES = 256 * 1024
# Fewer bytes are acknowledged within this time, so that a sender can tell that they got through.
ACKNOWLEDGE_WITHIN_S = 0.25
# A sender that has kept this much takes no more. It limits a link to this much for each round trip.
WINDOW_BYTES = 32 * 2**20

# Each end of a driver's link sends a frame this often, even if it has nothing to say.
HEARTBEAT_S = 0.5
# A driver that has had no frame for this long takes its connection for lost.
SILENCE_TIMEOUT_S = 5.0
# A frame of a driver's link may always have this much data, which a slow network delivers in time.
LINK_FRAME_BYTES = 2**15
_MAX_LINK_FRAME_BYTES = 2**20


class Segment(NamedTuple):
    """A piece of the stream. It is sent again whole or cut smaller, and never joined to another."""

    # How many bytes came before it, over every connection.
    offset: int
    data: bytes


class StreamSender:
    """The sending end of a stream, which keeps each segment until it is acknowledged."""

    def __init__(self) -> None:
        # How many bytes have been added. At 0, the receiver can have seen nothing.
        self.offset = 0
        self._kept: deque[Segment] = deque()

    @property
    def unacknowledged_bytes(self) -> int:
        return self.offset - self._kept[0].offset if self._kept else 0

    @property
    def is_full(self) -> bool:
        """True if nothing more should be added until an acknowledgement comes."""
        return self.unacknowledged_bytes >= WINDOW_BYTES

    def add(self, data: bytes) -> Segment:
        """Append bytes to the stream, and return the segment to send."""
        segment = Segment(self.offset, data)
        self._kept.append(segment)
        self.offset += len(data)
        return segment

    def acknowledge(self, offset: int) -> bool:
        """Drop the segments before `offset`, and return whether there were any.

        An acknowledgement that comes late or twice changes nothing.
        """
        count = len(self._kept)
        while self._kept and self._kept[0].offset < offset:
            self._kept.popleft()
        return len(self._kept) < count

    def to_resend(self) -> list[Segment]:
        """Return the segments that a new connection must carry before any other."""
        return list(self._kept)


class LinkSender(StreamSender):
    """The sending end of a driver's link, which cuts segments to suit the network's speed.

    Each frame costs both ends time, but one that is slow to arrive looks like silence. So a segment
    is no larger than what was lately acknowledged within one heartbeat.
    """

    def __init__(self) -> None:
        super().__init__()
        self._period_s = 0.0
        # How much has been acknowledged in the present period of HEARTBEAT_S, and in the last.
        self._present_bytes = self._last_bytes = 0

    def cut(self, unsent: bytearray) -> Segment:
        """Append the first of these bytes to the stream, and return the segment to send."""
        size_bytes = max(LINK_FRAME_BYTES, self._present_bytes, self._last_bytes)
        return self.add(bytes(unsent[: min(size_bytes, _MAX_LINK_FRAME_BYTES)]))

    def acknowledge(self, offset: int) -> bool:
        before_bytes = self.unacknowledged_bytes
        were_any = super().acknowledge(offset)
        self._present_bytes += before_bytes - self.unacknowledged_bytes
        return were_any

    def tick(self, elapsed_s: float) -> None:
        self._period_s += elapsed_s
        if self._period_s >= HEARTBEAT_S:
            self._last_bytes, self._present_bytes, self._period_s = self._present_bytes, 0, 0.0

    def to_resend(self) -> list[Segment]:
        """Return the kept segments cut small, as the new connection may be slower than the last."""
        self._present_bytes = self._last_bytes = 0
        self._kept = deque(
            Segment(offset + start, data[start : start + LINK_FRAME_BYTES])
            for offset, data in self._kept
            for start in range(0, len(data), LINK_FRAME_BYTES)
        )
        return super().to_resend()


class StreamReceiver:
    """The receiving end of a stream, which takes segments from any of its connections."""

    def __init__(self) -> None:
        # How many bytes have been accepted.
        self.offset = 0
        self._acknowledged = 0

    def must_acknowledge(self, unread_bytes: int = 0) -> bool:
        """True if so much has been read that the acknowledgement should not be put off."""
        return self.offset - unread_bytes - self._acknowledged >= ACKNOWLEDGE_EVERY_BYTES

    def accept(self, offset: int, data: bytes) -> bytes:
        """Return a segment's bytes if they are the stream's next, and otherwise b"".

        A segment can arrive twice, on the broken connection and on the new one, in either order.
        """
        if offset != self.offset:
            return b""
        self.offset += len(data)
        return data

    def acknowledge(self, unread_bytes: int = 0) -> int:
        """Return the offset to tell the sender. Each new connection starts by carrying it.

        A receiver that queues whole segments leaves those out, so the sender's window bounds them.
        """
        self._acknowledged = self.offset - unread_bytes
        return self._acknowledged
