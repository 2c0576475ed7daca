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


class Segment(NamedTuple):
    """A piece of the stream. It is sent again exactly as it was cut."""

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


class StreamReceiver:
    """The receiving end of a stream, which takes segments from any of its connections."""

    def __init__(self) -> None:
        # How many bytes have been accepted.
        self.offset = 0
        self._acknowledged = 0

    @property
    def unacknowledged_bytes(self) -> int:
        return self.offset - self._acknowledged

    @property
    def must_acknowledge(self) -> bool:
        """True if so much has come that the acknowledgement should not be put off."""
        return self.unacknowledged_bytes >= ACKNOWLEDGE_EVERY_BYTES

    def accept(self, offset: int, data: bytes) -> bytes:
        """Return a segment's bytes if they are the stream's next, and otherwise b"".

        A segment can arrive twice, on the broken connection and on the new one, in either order.
        """
        if offset != self.offset:
            return b""
        self.offset += len(data)
        return data

    def acknowledge(self) -> int:
        """Return the offset to tell the sender. Each new connection starts by carrying it."""
        self._acknowledged = self.offset
        return self.offset
